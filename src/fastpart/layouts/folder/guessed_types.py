"""Partition columns whose types are only guessed from the names of their folders. A guess must never change a value.

A table gets such a column when fastpart adopts it without being told the DDL's types.
"""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

import pyarrow as pa

from fastpart.io.partition_paths import folder_values
from fastpart.io.text_types import find_respelled, folder_type
from fastpart.keys import parse_type
from fastpart.keys.casts import decode
from fastpart.keys.types import plain_type
from fastpart.layouts.folder.layout import Layout

_FRACTION = re.compile(r"-?[0-9]+\.[0-9]+(E-?[0-9]+)?")
_REMEDY = "say which type the table's DDL gives it, with types="


def read_folder_texts(paths: Iterable[str], names: Sequence[str]) -> dict[str, pa.Array]:
    """Return the texts that the folders of some paths give each of these partition columns."""
    if not names:
        return {}
    folders = {path[: path.rfind("/") + 1] for path in paths}
    partitions = [{name.lower(): text for name, text in folder_values(folder).items()} for folder in folders]
    return {
        name: pa.array([values.get(name.lower()) for values in partitions], pa.string()) for name in names
    }


def refit_guessed_types(layout: Layout, paths: Iterable[str]) -> Layout:
    """Guess a type again if it would change a value in these paths under the table, as int would that of ``month=01/``."""
    columns = dict(layout.columns)
    for name, texts in read_folder_texts(paths, layout.guessed_types).items():
        if find_respelled(texts, parse_type(columns[name])) is not None:
            columns[name] = layout.format_type(folder_type(texts))
    return replace(layout, columns=columns)


def check_new_folders(layout: Layout, old_paths: Iterable[str], new_paths: Iterable[str]) -> None:
    """Refuse a new folder, such as ``p=0.0001``, that is an old one, ``p=1.0E-4``, if the true type is double."""
    old_texts = read_folder_texts(old_paths, layout.guessed_types)
    new_texts = read_folder_texts(new_paths, layout.guessed_types)
    for name in layout.guessed_types:
        old = set(old_texts[name].drop_null().to_pylist())
        new = set(new_texts[name].drop_null().to_pylist())
        old_by_value = {float(text): text for text in old if _FRACTION.fullmatch(text)}
        for text in sorted(new - old):
            with suppress(ValueError, KeyError):  # It is no number, or a new one.
                other_spelling = old_by_value[float(text)]
                raise TypeError(
                    f"{text!r} and {other_spelling!r} may be one partition of column {name!r}, whose type is only guessed "
                    f"from its folders' names; {_REMEDY}"
                )


def check_new_values(layout: Layout, column: pa.Field, values: pa.Array) -> None:
    """Refuse text that a cast to the column's guessed type would change, as a cast to int would ``01``."""
    if plain_type(values.type) != pa.string():
        return
    if text := find_respelled(decode(values), plain_type(column.type)):
        raise ValueError(
            f"the type of partition column {column.name!r} is only guessed from its folders' names, and {text!r} would not "
            f"stay as it is in {layout.columns[column.name]}; {_REMEDY}"
        )
