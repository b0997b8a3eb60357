"""What a write takes from the table that is there already: its layout, its types, and which files it may count on."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import pyarrow as pa

from fastpart.buckets.verify import verify_buckets
from fastpart.io.base import Source
from fastpart.io.files import Files
from fastpart.io.listing import tables_above, take_snapshot
from fastpart.io.paths import Location, folder_values, locate
from fastpart.io.sources import is_path
from fastpart.keys.names import Names, SortBy, as_names, find_column, has_column
from fastpart.layouts import Layout, layout_class
from fastpart.layouts.checks import BrokenTableError
from fastpart.layouts.stored import columns_beyond, described, inspected
from fastpart.layouts.targets import Target


@dataclass(frozen=True)
class Existing:
    layout: Layout  # Under the target's own folders, with the columns that other programs have added.
    verified: frozenset[str] = frozenset()  # Its files, if it has no manifest.
    guessed: tuple[
        str, ...
    ] = ()  # Partition columns whose types are then known only from their folders' names.

    @classmethod
    def declared(cls, target: Target, looks_for_columns: bool) -> Self:
        assert target.layout is not None
        layout = target.layout.under(target.prefix)
        if looks_for_columns:
            found = inspected(take_snapshot(target.table), target.layout)
            layout = layout.with_columns(columns_beyond(target.layout, found))
        return cls(layout)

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
        return cls(
            layout,
            frozenset(snapshot.files),
            tuple(name for name in layout.partition_by if not has_column(list(stated), name)),
        )

    def with_folder_types(self, rows: Source) -> Self:
        """Take the guessed types from the rows instead, if the folders' names fit those."""
        names = rows.schema.names
        theirs = {
            name: rows.schema.field(find_column(names, name))
            for name in self.guessed
            if has_column(names, name)
        }
        layout = self.layout.restated(
            None,
            None,
            None,
            None,
            None,
            {name: each.type for name, each in theirs.items() if each.type != pa.null()},
        )
        for folder in {name[: name.rfind("/") + 1] for name in self.verified}:
            layout.under(folder)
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
    return inspected(take_snapshot(target.folder), target.layout.under(target.prefix))


def files_within(source: Files, target: Target) -> set[str] | None:
    """Return a source's files by their paths under the table, if all of them are in the target."""
    roots: dict[str, Location] = {}
    names = set()
    for file in source.files:
        root = file.file.path[: -len(file.name) - 1]
        real = roots.get(root) or roots.setdefault(root, file.file.at(root).real())
        if not target.folder.holds(real):
            return None
        names.add(f"{real.path}/{file.name}"[len(target.table.path) + 1 :])
    return names
