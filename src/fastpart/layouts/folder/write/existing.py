"""What a write takes from the table that is there already: its layout, its types, and which files it may count on."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Self

import pyarrow as pa

from fastpart.errors import NonKeyColumn
from fastpart.io.partition_paths import folder_values
from fastpart.io.scan.listing import tables_above
from fastpart.io.scan.snapshots import retry_after_commits, take_snapshot
from fastpart.io.scan.source import Source
from fastpart.io.text_types import find_respelled
from fastpart.keys import cast_key, logical_type
from fastpart.keys.names import as_names, find_column, has_column
from fastpart.keys.types import VARCHAR
from fastpart.layouts.conforming import key_types_by_name
from fastpart.layouts.description import StatedLayout
from fastpart.layouts.folder.guessed_types import read_folder_texts, refit_guessed_types
from fastpart.layouts.folder.layout import Layout
from fastpart.layouts.folder.reading import (
    find_undeclared_columns,
    infer_layout,
    open_all_files,
    refuse_unsupported_columns,
)
from fastpart.layouts.folder.registry import SPARK, get_layout_class
from fastpart.layouts.folder.target import WriteTarget
from fastpart.layouts.writing import WriteMode


@dataclass(frozen=True)
class ExistingTable:
    """A table as it was when a write to it began.

    Attributes:
        layout: That of the rows in the written folder, with any columns that other programs have added.
        files: Their paths under the table. They are listed only if the table is adopted, or has a guessed type.
        is_adopted: Whether it has no manifest, and gets one from this write. Spark's own tables have none.
    """

    layout: Layout
    files: Collection[str] = ()
    is_adopted: bool = False

    @classmethod
    def from_manifest(cls, target: WriteTarget, *, finds_added_columns: bool) -> Self:
        assert target.layout is not None
        table_layout, files = target.layout, []
        if table_layout.guessed_types:
            files = list(take_snapshot(target.table).files)
            table_layout = refit_guessed_types(table_layout, [target.prefix, *files])
        layout = table_layout.within_folders(target.prefix)
        if finds_added_columns:
            opened = retry_after_commits(lambda: open_all_files(take_snapshot(target.table), table_layout))
            layout = layout.with_columns(find_undeclared_columns(table_layout, opened))
        return cls(layout, files)

    @classmethod
    def adopt(cls, target: WriteTarget, mode: WriteMode, stated: StatedLayout) -> Self | None:
        """Take the files of a folder that has no manifest for a table of the stated layout. Return None if it has none."""
        try:  # What a commit has yet to add does not count.
            snapshot = take_snapshot(target.table) if target.list_files().data else None
        except FileNotFoundError:
            return None
        if snapshot is None or snapshot.manifest or not snapshot.files:
            return None
        layout_class = get_layout_class(stated.scheme or SPARK)
        if foreign := [name for name in snapshot.files if not layout_class.is_data_file(name)]:
            raise target.make_no_manifest_error(mode, foreign)
        if not as_names(stated.by) or stated.num_buckets is None or tables_above(target.table):
            remedy = ". If it is one, name its top folder, and give by=, num_buckets= and sort_by= as its DDL has them"
            raise target.make_no_manifest_error(mode, snapshot.files, remedy)
        # The files give their own columns' types. The stated ones count only for those that lie in folder names.
        partition_columns = list(folder_values(min(snapshot.files)))
        stated_types = key_types_by_name(stated.types, as_names(stated.by))
        if stated.scheme == "hive-v1" and any(
            isinstance(given, str) and VARCHAR.fullmatch(given) and has_column(as_names(stated.by), name)
            for name, given in stated_types.items()
        ):
            raise NotImplementedError(
                "a table in Hive's version 1 whose key is a varchar(n) can be read, but not written"
            )
        folder_types = {
            name: given for name, given in stated_types.items() if has_column(partition_columns, name)
        }
        layout, files = infer_layout(snapshot, replace(stated, types=folder_types))
        refuse_unsupported_columns(files, files.schema.names)
        guessed = [name for name in layout.partition_by if not has_column(list(folder_types), name)]
        return cls(replace(layout, guessed_types=guessed), snapshot.files, is_adopted=True)

    def with_types_from(self, rows: Source, stated_names: Sequence[str]) -> Self:
        """Replace the guessed types by those of the rows, where these are certain and change no folder's value."""
        layout, names = self.layout, rows.schema.names
        for name, texts in read_folder_texts(self.files, layout.guessed_types).items():
            if not has_column(names, name):
                continue
            column = rows.schema.field(find_column(names, name))
            if column.name in rows.inferred_types or column.type == pa.null():
                continue
            data_type = logical_type(column.type)
            if (
                pa.types.is_integer(data_type)
                and not has_column(stated_names, name)
                and find_respelled(texts, data_type)
            ):
                continue
            cast_key(
                texts, data_type, NonKeyColumn(name)
            )  # It raises for a folder whose value is not of that type.
            still_guessed = [other for other in layout.guessed_types if other != name]
            layout = replace(
                layout.with_stated(StatedLayout(types={name: column.type})), guessed_types=still_guessed
            )
        return replace(self, layout=layout)
