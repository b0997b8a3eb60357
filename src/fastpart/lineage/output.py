"""Writes a dataset as a folder with one file for each partition."""

import os
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from fastpart._checks import check_choice
from fastpart.io import (
    EXTENSIONS,
    FORMATS,
    Location,
    PathLike,
    StagedFolder,
    format_from_name,
    locate,
    open_source,
    write_file,
)
from fastpart.keys import logical_type
from fastpart.lineage.jobs import run_partitions
from fastpart.lineage.sources import input_sources
from fastpart.lineage.steps import describe

if TYPE_CHECKING:
    from fastpart.lineage.dataset import Dataset

# The middle part keeps an append from replacing the files that are there.
_OUR_NAMES = re.compile(r"part-[0-9]{5,}-[0-9a-f]{12}\.[a-z]+")


@dataclass(frozen=True)
class _Writer:
    folder: Location
    digits: int
    ending: str
    format: str

    def __call__(self, partition: int, batches: pa.RecordBatchReader) -> int:
        file = self.folder / f"part-{partition:0{self.digits}}-{self.ending}"
        return write_file(file, batches.schema, batches, format=self.format)


def write_folder(
    dataset: "Dataset", path: PathLike, format: str | None, mode: str, filesystem: Any, **running: Any
) -> int:
    target = locate(path, filesystem)
    format = format or format_from_name(target.name) or "parquet"
    check_choice(format, "format", FORMATS)
    for source in input_sources(dataset):
        source.check_apart_from(target)

    def check(folder: Location) -> None:
        names = (
            [name for name in folder.files() if not name.startswith((".", "_"))] if mode != "error" else []
        )
        for name in names:
            if not _OUR_NAMES.fullmatch(name):
                raise FileExistsError(
                    f"{folder} holds {name!r}, which no Dataset wrote; choose another folder"
                )
            if mode == "append" and format_from_name(name) != format:
                raise ValueError(f"cannot append {format} files to {folder}, which holds {name!r}")
        if names and mode == "append":
            _check_same_columns(folder / names[0], dataset.schema, format)

    with StagedFolder(target, mode, check=check) as staged:
        # Names of one width sort in the order of their partitions.
        digits = max(len(str(dataset._most_partitions - 1)), 5)
        writer = _Writer(staged, digits, f"{os.urandom(6).hex()}{EXTENSIONS[format]}", format)
        counts = run_partitions(dataset, writer, **running)
        if not counts:  # The folder must still tell its schema.
            writer(0, pa.Table.from_batches([], dataset.schema).to_reader())
    return sum(counts)


def _check_same_columns(file: Location, schema: pa.Schema, format: str) -> None:
    stored = open_source(file).schema
    is_typed = format in ("parquet", "arrow")
    if format != "text" and (
        stored.names != schema.names
        or (is_typed and list(map(logical_type, stored.types)) != list(map(logical_type, schema.types)))
    ):
        raise ValueError(f"cannot append {describe(schema)} to {file.parent}, which holds {describe(stored)}")
