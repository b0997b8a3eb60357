"""Chooses the columns that go from a Parquet reader to a Parquet writer as dictionaries or 8-byte decimals."""

import logging
from collections.abc import Mapping, Sequence

import pyarrow as pa

from fastpart.io.formats.parquet.passthrough import has_passthrough_text, is_passthrough, to_passthrough_field
from fastpart.io.scan.fragments import Fragment
from fastpart.keys.types import is_alike

logger = logging.getLogger(__name__)


def choose_passthrough_schema(
    fragments: Sequence[Fragment],
    schema: pa.Schema,
    written_types: Mapping[str, pa.DataType],
) -> pa.Schema:
    """Give passthrough forms to those columns that will be written as ``written_types`` and that gain by it.

    If no column changes, the result is ``schema`` itself.
    """
    if (
        not fragments
        or not fragments[0].file_format.takes_passthrough
        or len(set(schema.names)) < len(schema)
    ):
        return schema
    fields = {column.name: column for column in schema}
    candidates = {
        name: written for name, written in written_types.items() if is_alike(fields[name].type, written)
    }
    text_columns = [
        name
        for name, written in candidates.items()
        if has_passthrough_text(written) and has_passthrough_text(fields[name].type)
    ]
    repetitive = _find_repetitive_text(fragments, text_columns) if text_columns else {}
    changed = {}
    for name, written in candidates.items():
        if name in repetitive or pa.types.is_decimal(written):
            column = to_passthrough_field(fields[name].with_type(written), repetitive.get(name, ()))
            if is_passthrough(column):
                changed[name] = column
    if not changed:
        return schema
    logger.debug("reading the columns %s as dictionaries or decimal64", list(changed))
    return pa.schema((fields | changed).values(), schema.metadata)


def _find_repetitive_text(fragments: Sequence[Fragment], columns: list[str]) -> dict[str, Sequence[bool]]:
    """Tell for each leaf of these columns whether it repeats, going by the largest file."""
    largest = max(fragments, key=lambda fragment: fragment.size).open(keeps_footer=True)
    leaf_flags = largest.file_format.find_repetitive_text(largest.metadata)
    file_names = largest.metadata.schema.names
    return {
        name: leaf_flags.get(file_names[position], ())
        for name, position in largest.find_file_columns(columns).items()
    }
