"""Replaces one file, whole or not at all."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

import pyarrow as pa
from pyarrow import fs

from fastpart.errors import CommitUnknownError
from fastpart.io.commit.protocol import warn_after_commit
from fastpart.io.commit.staging import list_abandoned, prefix_beside
from fastpart.io.commit.writer_ids import new_writer_id
from fastpart.io.storage.location import Location, PathLike, locate


@contextmanager
def replace_atomically(path: PathLike | Location) -> Iterator[pa.NativeFile]:
    """Yield a stream whose bytes replace the file only if the block ends well."""
    target = locate(path)
    _, before = target.run_together(partial(target.store.check_exists, target.path), target.info)
    if before.type == fs.FileType.Directory:
        raise IsADirectoryError(f"{target} is a folder; name a file")
    if target.store.is_pipe_or_device(before):
        with open(target.path, "wb") as device:  # A pipe or /dev/null must not be replaced.
            yield pa.PythonFile(device, "w")
        return
    target = target.resolve_links()
    target.store.check_parent_exists(target.path)
    with suppress(OSError):
        for abandoned in list_abandoned(target.parent, target.parent.names(), prefix_beside(target)):
            abandoned.delete()
    with new_writer_id() as writer:
        staged = target.parent / (prefix_beside(target) + writer)
        try:
            with target.store.create_replacement(
                staged.path, target.path if before.is_file else None
            ) as stream:
                yield stream
            staged.sync()
            _replace(target, staged)
        except BaseException:
            with suppress(OSError):
                staged.delete()
            raise
        try:
            target.parent.sync()
            staged.delete()
        except (OSError, KeyboardInterrupt) as error:
            warn_after_commit(f"{target} has been written, but the write could not clean up ({error!r})")


def _replace(target: Location, staged: Location) -> None:
    """Return or raise only on proof about this very file: a rival may have replaced the target too."""
    store = target.store
    ours, before = store.run_requests(store.identify_file, [staged.path, target.path])
    try:
        staged.place_at(target)
    except BaseException as error:
        unknown = CommitUnknownError(
            f"it is unknown whether {target} was replaced ({error!r}); it is whole either way, and its time tells which"
        )
        try:
            store.cancel_place(staged.path)
        except OSError:
            raise unknown from error
        try:
            after = store.identify_file(target.path)
        except OSError as later_error:
            raise unknown from later_error
        if after == before:
            raise
        if after != ours:
            raise unknown from error
