"""What a write takes from the table that is there already: its layout, its types, and which files it may count on."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import pyarrow as pa

from fastpart.buckets.verify import verify_buckets
from fastpart.errors import BrokenTableError, NonKeyColumn
from fastpart.io.commit.stamps import read_stamp
from fastpart.io.partition_paths import folder_values
from fastpart.io.scan.files import Files
from fastpart.io.scan.listing import tables_above
from fastpart.io.scan.opening import is_path
from fastpart.io.scan.snapshots import retry_after_commits, take_snapshot
from fastpart.io.scan.source import Source
from fastpart.io.storage.location import Location, locate
from fastpart.io.storage.store import Stamp
from fastpart.io.text_types import find_respelled
from fastpart.keys import cast_key, logical_type
from fastpart.keys.names import Names, SortBy, as_names, find_column, has_column
from fastpart.layouts import Layout, layout_class, layout_of
from fastpart.layouts.stored import columns_beyond, described, inspected
from fastpart.layouts.targets import Target


@dataclass(frozen=True)
class Existing:
    layout: Layout  # Under the target's own folders, with the columns that other programs have added.
    verified: frozenset[str] = frozenset()  # Its files, if it has no manifest.
    files: Collection[str] = ()  # By their paths under the table; listed only if a type is guessed.

    @classmethod
    def declared(cls, target: Target, looks_for_columns: bool) -> Self:
        assert target.layout is not None
        whole, files = target.layout, []
        if whole.guessed_types:
            files = list(take_snapshot(target.table).files)
            whole = whole.with_guesses_fitted_to([target.prefix, *files])
        layout = whole.under(target.prefix)
        if looks_for_columns:
            found = retry_after_commits(lambda: inspected(take_snapshot(target.table), whole))
            layout = layout.with_columns(columns_beyond(whole, found))
        return cls(layout, files=files)

    @classmethod
    def adopted(
        cls,
        target: Target,
        mode: str,
        by: Names | None,
        num_buckets: int | None,
        sort_by: SortBy | None,
        scheme: str,
        types: Mapping[str, Any],
    ) -> Self | None:
        """Check the files of a folder that has no manifest, if there are any, against the layout that is stated."""
        try:  # What a commit has yet to add does not count.
            snapshot = take_snapshot(target.table) if target.listing().data else None
        except FileNotFoundError:
            return None
        if snapshot is None or snapshot.manifest or not (present := snapshot.files):
            return None
        kind = layout_class(scheme)
        if odd := [name for name in present if not kind.owns(name)]:
            raise target.not_a_table(mode, odd)
        if not as_names(by) or num_buckets is None or tables_above(target.table):
            remedy = ". If it is one, name its top folder, and give by=, num_buckets= and sort_by= as its DDL has them"
            raise target.not_a_table(mode, present, remedy)
        folders = list(folder_values(min(present)))
        stated = {name: own for name, own in types.items() if has_column(folders, name)}
        layout, _ = described(kind, snapshot, as_names(by), num_buckets, sort_by, scheme, stated, True)
        found = verify_buckets(target.table, layout.by, num_buckets, layout.sort_by, scheme=scheme)
        if problems := [each for each in found.problems if each.kind != "commit"]:
            raise BrokenTableError(
                f"{target.named} does not have the layout that was given:\n{replace(found, problems=problems).to_text(3)}"
            )
        guessed = [name for name in layout.partition_by if not has_column(list(stated), name)]
        return cls(replace(layout, guessed_types=guessed), frozenset(snapshot.files), snapshot.files)

    def with_folder_types(self, rows: Source, stated: Sequence[str]) -> Self:
        """Replace the guessed types by those of the rows, where these are certain and change no folder's value."""
        layout, names = self.layout, rows.schema.names
        for name, texts in layout.folder_texts_in(self.files, layout.guessed_types).items():
            own = rows.schema.field(find_column(names, name)) if has_column(names, name) else None
            if own is None or own.name in rows.inferred_types or own.type == pa.null():
                continue
            kind = logical_type(own.type)
            if pa.types.is_integer(kind) and not has_column(stated, name) and find_respelled(texts, kind):
                continue
            cast_key(texts, kind, NonKeyColumn(name))
            guessed = [other for other in layout.guessed_types if other != name]
            layout = replace(
                layout.restated(None, None, None, None, None, {name: own.type}), guessed_types=guessed
            )
        return replace(self, layout=layout)


def own_source(source: Any, path: Any, target: Target) -> Any:
    """Return the table itself, under its manifest's types, if that is what ``source`` names."""
    is_one = is_path(source) and not isinstance(source, list | tuple)
    if (
        not target.layout
        or not is_one
        or not (source == path or str(locate(source).real()) == str(target.folder))
    ):
        return source
    snapshot = take_snapshot(target.folder)
    return inspected(snapshot, layout_of(snapshot))


def files_within(source: Files, target: Target) -> dict[str, Stamp] | None:
    """Return the stamps of a source's files by their paths under the table, if all of them are in the target."""
    roots: dict[str, Location] = {}
    files, start = {}, len(target.folder.real().path) + 1
    for file in source.files:
        root = file.file.path[: -len(file.name) - 1]
        real = roots.get(root) or roots.setdefault(root, file.file.at(root).real())
        if not target.folder.holds(real):
            return None
        files[target.prefix + f"{real.path}/{file.name}"[start:]] = file
    # A file that is not open yet is read after this, so it is the one that was read if it is the same at the commit.
    stamps = target.table.each(lambda file: file.contents.stamp or read_stamp(file.file), files.values())
    return {name: stamp or Stamp(files[name].size) for name, stamp in zip(files, stamps, strict=True)}
