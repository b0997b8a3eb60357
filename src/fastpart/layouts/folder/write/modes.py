"""What each write mode does to the files and the manifest that a bucketed folder has already."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Self

from fastpart.errors import WriteConflictError
from fastpart.io.commit.journal import MANIFEST
from fastpart.io.commit.protocol import Change
from fastpart.io.commit.stamps import read_stamp
from fastpart.io.scan.files import Files
from fastpart.io.scan.fragments import Fragment
from fastpart.io.storage.location import Location
from fastpart.io.storage.store import Listing, Stamp
from fastpart.layouts.folder.guessed_types import check_new_folders
from fastpart.layouts.folder.layout import Layout
from fastpart.layouts.folder.registry import parse_layout
from fastpart.layouts.folder.target import WriteTarget, add_checksum_files
from fastpart.layouts.writing import TableAfterWrite, WriteMode, WrittenFile


@dataclass(frozen=True, kw_only=True)
class ModeRules:
    """Decides what a commit removes and which manifest it leaves. Another writer may have changed the table meanwhile.

    Attributes:
        layout: That of the written rows.
        old_layout: The whole table's when the write began: its manifest's, or what an adopted table's files show.
        may_add_columns: Whether the table may gain the columns and struct fields of the written rows.
        new_columns, new_fields: Those that it gains, as far as was known at the start. A field is a dotted path.
        adopted_files: The files that may be there without a manifest, since they are verified before the write.
        own_inputs: The table's files that the rows come from, if it is rewritten from itself.
        folders_read: The folders that were listed to find those.
    """

    target: WriteTarget
    mode: WriteMode
    layout: Layout
    old_layout: Layout | None
    may_add_columns: bool
    new_columns: list[str]
    new_fields: list[str]
    adopted_files: frozenset[str]
    own_inputs: Mapping[str, Stamp] | None = None
    folders_read: tuple[Location, ...] = ()

    @property
    def keeps_old_files(self) -> bool:
        return self.mode in ("append", "overwrite_partitions") and self.old_layout is not None

    @property
    def _replaces_layout(self) -> bool:
        return self.mode == "replace" and not self.target.prefix

    def with_inputs(self, inputs: Sequence[Files]) -> Self:
        """Only "replace" and "overwrite_partitions" may read the folder that they write."""
        own_inputs, whole_folders = self.own_inputs, list(self.folders_read)
        for files in inputs:
            stamps = (
                stamp_files_within(files, self.target)
                if self.mode in ("replace", "overwrite_partitions")
                else None
            )
            if stamps is None:
                files.check_apart_from(self.target.named)
            else:
                own_inputs = {**stamps, **(own_inputs or {})}
                whole_folders += [folder.resolve_links() for folder in files.folders]
        return replace(self, own_inputs=own_inputs, folders_read=tuple(whole_folders))

    def describe_table(self) -> TableAfterWrite:
        target = self.target
        folder = target.table if target.prefix else target.named
        # In that mode a table that is there already is refused later, for being there.
        is_new_table = self.mode == "error" and not target.prefix
        warning = None
        if self._invalidates_ddl():
            warning = f"{folder} has a new layout, so register the table again with its new DDL; under the old one, joins lose rows"
        elif self.new_fields:
            warning = f"{folder} has the new field {self.new_fields[0]!r}, which no ALTER TABLE can add; register the table again to see it"
        return TableAfterWrite(
            path=folder.uri,
            location=folder.spark_uri,
            layout=self.layout if is_new_table else self._merge_layouts(self.old_layout),
            needs_registering=warning is not None,
            added_columns=self.new_columns + self.new_fields,
            warning=warning,
        )

    def _invalidates_ddl(self) -> bool:
        if not self._replaces_layout:
            return False
        if self.target.layout:
            return bool(self.target.layout.list_differences(self.layout))
        return self.own_inputs is not None  # Its old layout is not known.

    def decide(self, files: Sequence[WrittenFile]) -> Change:
        """See `FolderWriter.decide_change`."""
        change, old, new = self._decide_manifest()
        if self.mode in ("error", "append"):
            return change
        target = self.target
        listing = target.list_own_files(
            self.mode, (old or new).is_data_file, target.list_other_spellings(new)
        )
        if self.mode == "overwrite_partitions":
            removed = _list_files_in_same_partitions(new, files, listing.data)
            self._check_partitions_are_as_read(removed, listing)
        elif self.own_inputs is None:
            removed = list(listing.data)
        else:  # What a rival has added since the rows were read stays.
            removed = list(self.own_inputs)
            target.check_still_has(removed, listing)
            if change.new_manifest:
                self._refuse_unread_files(listing.data.keys() - removed)
        own_inputs = self.own_inputs or {}
        read = {name: own_inputs[name] for name in removed if name in own_inputs}
        return replace(
            change,
            remove=add_checksum_files(removed, listing),
            read=read,
            hidden=listing.hidden,
        )

    def _decide_manifest(self) -> tuple[Change, Layout | None, Layout]:
        """Return a change that removes nothing, with the table's layouts before and after it."""
        target = self.target
        if self.mode == "error":
            listing, manifest = target.table.run_together(target.check_is_empty, target.read_manifest)
        else:
            listing, manifest = Listing(), target.read_manifest()
        old = parse_layout(manifest)
        if old is None and target.prefix:
            raise ValueError(f"{target.table} has lost its {MANIFEST} since the write began")
        if old is None and self.mode != "error":
            listing = target.list_files()
            if unknown := listing.data.keys() - self.adopted_files - set(self.own_inputs or ()):
                raise target.make_no_manifest_error(self.mode, unknown)
        new = self._merge_layouts(old)
        is_unchanged = (
            old is not None and not old.list_differences(new) and old.guessed_types == new.guessed_types
        )
        change = Change(
            old_manifest=manifest.data if manifest else None,
            new_manifest=None if is_unchanged else new.to_manifest(),
            hidden=listing.hidden,
        )
        return change, old, new

    def _merge_layouts(self, old: Layout | None) -> Layout:
        """Return the whole table's layout after the write, or refuse a table that these rows cannot join."""
        if old is None or self._replaces_layout:
            return self.layout
        new = old.with_columns(self.layout.columns) if self.may_add_columns else old
        # The written rows may have made a guessed type certain.
        written_guesses = [name for name in old.guessed_types if name in self.layout.columns]
        if written_guesses:
            still_guessed = [
                name
                for name in old.guessed_types
                if name not in written_guesses or name in self.layout.guessed_types
            ]
            columns = new.columns | {name: self.layout.columns[name] for name in written_guesses}
            new = replace(new, columns=columns, guessed_types=still_guessed)
        self._check_rows_fit(new.within_folders(self.target.prefix))
        return new

    def _check_rows_fit(self, expected: Layout) -> None:
        differences = expected.list_differences(self.layout)
        if not differences:
            return
        remedy = ""
        if (
            expected.with_columns(self.layout.columns) != expected
            or self.layout.with_columns(expected.columns) != self.layout
        ):
            remedy = ". To add new columns or struct fields to the table, and store null in those that are missing, give add_columns=True"
        elif self.mode == "overwrite" and not self.target.prefix:
            remedy = ". To change it, give mode='replace' and register the table again"
        elif expected.columns != self.layout.columns:
            remedy = (
                ". Either cast the source with types=, or change the table's type by writing the table to itself "
                "with mode='replace' and types="
            )
        raise ValueError(
            f"cannot write to {self.target.named}, whose layout differs: {'; '.join(differences)}{remedy}"
        )

    def _check_partitions_are_as_read(self, removed: list[str], listing: Listing) -> None:
        """If the rows come from the table itself, a rival's change to what was read must not be lost or undone."""
        if self.own_inputs is None or not removed:
            return
        table = self.target.table
        if gone := self.own_inputs.keys() - listing.data.keys():
            raise WriteConflictError(
                f"another writer has rewritten or removed {table / min(gone)} since it was read; run this again"
            )
        unread = [name for name in removed if name not in self.own_inputs]
        for name, stamp in table.stamp_files(unread).items():
            if stamp.size and any(folder.contains(table / name) for folder in self.folders_read):
                raise WriteConflictError(
                    f"another writer has added {table / name} since the table was read; run this again"
                )

    def _refuse_unread_files(self, names: Collection[str]) -> None:
        stamps = self.target.table.stamp_files(names)
        if nonempty := [name for name, stamp in stamps.items() if stamp.size]:
            raise FileExistsError(
                f"cannot replace {self.target.named}: {min(nonempty)!r} was not read, and would be left under the old layout. "
                "If another writer has just added it, run this again"
            )


def _list_files_in_same_partitions(
    layout: Layout, files: Sequence[WrittenFile], paths: Collection[str]
) -> list[str]:
    written_folders = {file.name[: file.name.rfind("/") + 1] for file in files if file.num_rows}
    check_new_folders(layout, paths, written_folders)
    parse_partition = cache(layout.parse_partition)
    written_partitions = set(map(parse_partition, written_folders))
    return [name for name in paths if parse_partition(name[: name.rfind("/") + 1]) in written_partitions]


def stamp_files_within(source: Files, target: WriteTarget) -> dict[str, Stamp] | None:
    """Return the stamps of a source's files by their paths under the table, if all of them are in the target."""
    real_roots: dict[str, Location] = {}
    fragments: dict[str, Fragment] = {}
    folder_length = len(target.folder.resolve_links().path) + 1
    for fragment in source.files:
        root = fragment.file.path[: -len(fragment.name) - 1]
        if root not in real_roots:
            real_roots[root] = fragment.file.with_path(root).resolve_links()
        if not target.folder.contains(real_roots[root]):
            return None
        real_path = f"{real_roots[root].path}/{fragment.name}"
        fragments[target.prefix + real_path[folder_length:]] = fragment
    # A file that is not open yet is read after this, so it is the one that was read if it is the same at the commit.
    stamps = target.table.run_requests(
        lambda fragment: fragment.metadata.stamp or read_stamp(fragment.file), fragments.values()
    )
    return {name: stamp or Stamp(fragments[name].size) for name, stamp in zip(fragments, stamps, strict=True)}
