"""Makes a file or a folder appear whole or not at all.

Output is written under a hidden name. On a local disk one rename then puts it in place. Where a folder cannot
be renamed (an object store, a mount point), finished files move in one by one under a journal, from which
the next writer undoes or completes a commit that was cut short.
"""

import ctypes
import json
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import TracebackType
from typing import Any

import pyarrow as pa

from fastpart._checks import check_choice
from fastpart._kernels.threads import run_each
from fastpart.io.paths import Location, PathLike, locate

MODES = ("error", "append", "overwrite")
_STAGED = ".fastpart-staged-"
_JOURNAL = ".fastpart-commit.json"
_JOURNAL_VERSION = 1
_ID = re.compile("[0-9a-f]{16}")


def _prefix_beside(target: Location) -> str:
    return f".{target.name[:50]}{_STAGED}"  # Cut to leave room within a name's 255 bytes.


def _new_id() -> str:
    return os.urandom(8).hex()


@contextmanager
def _locked(place: Location, *, wait: bool = True) -> Iterator[bool]:
    """Hold a lock that dies with the process, where there are locks. Yield False if another holds it."""
    with ExitStack() as stack:
        is_ours = True
        if place.is_local and sys.platform != "win32":
            import fcntl

            try:
                handle = os.open(place.path, os.O_RDONLY)
                stack.callback(os.close, handle)
                fcntl.flock(handle, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            except OSError:
                is_ours = False
        yield is_ours


def _delete(place: Location) -> None:
    with suppress(OSError):
        (place.filesystem.delete_dir if place.is_folder() else place.filesystem.delete_file)(place.path)


def _sweep(folder: Location, prefix: str) -> None:
    """Delete what killed writers left behind. A live local writer holds a lock on its own."""
    for name in os.listdir(folder.path) if folder.is_local else folder.entries():
        if name.startswith(prefix) and _ID.fullmatch(name.removeprefix(prefix)):
            with _locked(folder / name, wait=False) as abandoned:
                if abandoned:
                    _delete(folder / name)


@contextmanager
def whole_file(path: PathLike | Location, filesystem: Any = None) -> Iterator[pa.NativeFile]:
    """Yield a stream whose bytes replace the file only if the block ends well."""
    target = locate(path, filesystem)
    if target.is_folder():
        raise IsADirectoryError(f"{target} is a folder; name a file")
    if target.is_local and os.path.exists(target.path) and not target.is_file():
        with open(target.path, "wb") as device:  # A pipe or /dev/null must not be replaced.
            yield pa.PythonFile(device, "w")
        return
    target = target.real()
    staged = target.parent / (_prefix_beside(target) + _new_id())
    if target.is_local and not target.parent.is_folder():
        raise FileNotFoundError(f"cannot write {target}: there is no folder {target.parent}")
    try:
        with ExitStack() as stack:
            with _locked(target.parent):
                if target.is_local:
                    _sweep(target.parent, _prefix_beside(target))
                stream = target.filesystem.open_output_stream(staged.path, compression=None)
                stack.enter_context(_locked(staged))
            with stream:
                if target.is_local and target.is_file():
                    shutil.copymode(target.path, staged.path)
                yield stream
            target.filesystem.move(staged.path, target.path)
    finally:
        _delete(staged)


class StagedFolder:
    """A ``with`` block that yields a hidden folder, whose files reach ``path`` together if the block ends well.

    ``mode`` says what becomes of files already there: "error" refuses them, "append" keeps them (but for those
    of the same name), and "overwrite" drops them. ``check(target)`` may refuse too. It runs at the start, and
    again just before the commit, since another writer may have come in between.
    """

    def __init__(
        self,
        path: PathLike | Location,
        mode: str = "error",
        *,
        filesystem: Any = None,
        check: Callable[[Location], None] | None = None,
    ) -> None:
        check_choice(mode, "mode", MODES)
        self.target = locate(path, filesystem).real()
        self._mode, self._extra_check = mode, check
        self._cleanup = ExitStack()

    def __enter__(self) -> Location:
        target = self.target
        if target.is_file():
            raise FileExistsError(f"{target} is a file; name a folder")
        self._beside = target.is_local and _can_rename(target)
        home, prefix = (target.parent, _prefix_beside(target)) if self._beside else (target, _STAGED)
        self._staged = home / (prefix + _new_id())
        target.filesystem.create_dir(home.path)
        with ExitStack() as cleanup, _locked(home):
            _recover(target)
            _sweep(home, prefix)
            self._check()
            cleanup.callback(self._discard)
            target.filesystem.create_dir(self._staged.path)
            cleanup.enter_context(_locked(self._staged))
            self._cleanup = cleanup.pop_all()
        return self._staged

    def __exit__(self, kind: type[BaseException] | None, error: object, trace: TracebackType | None) -> None:
        with self._cleanup:
            if kind is None:
                with _locked(self._staged.parent):
                    self._check()
                    if not (self._beside and self._swap()):
                        self._move_files()

    def _discard(self) -> None:
        if not is_mid_commit(self.target):  # Else the next writer needs what is staged.
            _delete(self._staged)

    def _old_files(self) -> list[str]:
        return [name for name in self.target.files() if not name.startswith(_STAGED)]

    def _check(self) -> None:
        if self._mode == "error" and self._old_files():
            raise FileExistsError(f"{self.target} already holds files; choose another folder or another mode")
        if self._extra_check:
            self._extra_check(self.target)

    def _swap(self) -> bool:
        """Commit by one rename, or return False with the target untouched."""
        staged, target = self._staged.path, self.target.path
        if not os.path.exists(target):
            os.rename(staged, target)
            return True
        shutil.copymode(target, staged)
        with suppress(OSError):  # It works on an empty folder.
            os.rename(staged, target)
            return True
        with ExitStack() as undo:
            for name in set(self._old_files()) - set(self._staged.files()) if self._mode == "append" else ():
                try:
                    os.makedirs(os.path.dirname(f"{staged}/{name}"), exist_ok=True)
                    os.link(os.path.realpath(f"{target}/{name}"), f"{staged}/{name}")
                except OSError:
                    return False
                undo.callback(os.unlink, f"{staged}/{name}")
            if not _exchange(staged, target):
                return False
            undo.pop_all()
        return True

    def _move_files(self) -> None:
        new, old = set(self._staged.files()), set(self._old_files())
        journal = {
            "version": _JOURNAL_VERSION,
            "staged": self._staged.name,
            "beside": self._beside,
            "add": sorted(new - old),
            "replace": sorted(new & old),
            "remove": sorted(old - new) if self._mode == "overwrite" else [],
        }
        try:
            (self._staged / _JOURNAL).write_bytes(json.dumps(journal).encode())
            _move(self._staged / _JOURNAL, self.target / _JOURNAL)
            run_each(lambda name: _move(self._staged / name, self.target / name), sorted(new - old))
        finally:
            _recover(self.target)


def _can_rename(folder: Location) -> bool:
    if not os.path.exists(folder.path):
        return True
    in_use = folder.holds(locate(os.getcwd()))
    return not in_use and not os.path.ismount(folder.path) and os.access(folder.parent.path, os.W_OK)


def _exchange(one: str, other: str) -> bool:
    """Swap two folders in one step, if the system can."""
    if sys.platform == "win32":
        return False
    libc, first, second = ctypes.CDLL(None), os.fsencode(one), os.fsencode(other)
    at_working_folder, swap = -100, 2  # AT_FDCWD; RENAME_EXCHANGE on Linux and RENAME_SWAP on macOS.
    if hasattr(libc, "renameat2"):
        return libc.renameat2(at_working_folder, first, at_working_folder, second, swap) == 0
    return hasattr(libc, "renamex_np") and libc.renamex_np(first, second, swap) == 0


def _move(file: Location, to: Location) -> None:
    to.filesystem.create_dir(to.parent.path)
    file.filesystem.move(file.path, to.path)


def is_mid_commit(folder: Location) -> bool:
    """Tell whether files are moving into a folder, or were when their writer died."""
    return (folder / _JOURNAL).is_file()


def _recover(target: Location) -> None:
    """Complete a journalled commit if all its new files arrived, and undo it otherwise."""
    if not is_mid_commit(target):
        return
    try:
        journal = json.loads((target / _JOURNAL).read_bytes())
        add, replace, remove = journal["add"], journal["replace"], journal["remove"]
        staged = (target.parent if journal["beside"] else target) / journal["staged"]
        names = [journal["staged"], *add, *replace, *remove]
        if journal["version"] != _JOURNAL_VERSION or any(".." in name.split("/") for name in names):
            raise ValueError("unknown version or path")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{target / _JOURNAL} is not a commit journal that this version can read") from error
    present = target.files()
    arrived = all(name in present for name in add)
    for name in replace if arrived else ():
        if (staged / name).is_file():
            _move(staged / name, target / name)
    dropped = [name for name in (remove if arrived else add) if name in present]
    run_each(lambda name: target.filesystem.delete_file((target / name).path), dropped)
    for folder in sorted({name.rpartition("/")[0] for name in dropped} - {""}, reverse=True):
        if not (target / folder).files():
            _delete(target / folder)
    target.filesystem.delete_file((target / _JOURNAL).path)
