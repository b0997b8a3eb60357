"""What a table's files mean. Each system's module subclasses `Layout`, and is listed here by its schemes."""

from typing import Any

from fastpart.io.manifest import read_manifest
from fastpart.io.paths import Location
from fastpart.layouts.base import Layout
from fastpart.layouts.spark import SparkLayout

SPARK = "spark-sql"
LAYOUTS: dict[str, type[Layout]] = {SPARK: SparkLayout}

__all__ = ["LAYOUTS", "SPARK", "Layout", "layout_class", "read_layout"]


def layout_class(scheme: str) -> type[Layout]:
    if scheme not in LAYOUTS:
        known = ", ".join(map(repr, LAYOUTS))
        raise ValueError(
            f"only {known} has a file layout that is checked against a real reader; got {scheme!r}"
        )
    return LAYOUTS[scheme]


def read_layout(folder: Location) -> Layout | None:
    """Return the layout in a folder's manifest, or None if it has none."""

    def interpret(members: dict[str, Any]) -> Layout:
        return layout_class(members["scheme"])(**members)

    return read_manifest(folder, interpret)
