"""What a table's files mean. Each system's module subclasses `Layout`, and is listed here by its schemes."""

from fastpart.io.manifest import Manifest
from fastpart.layouts.base import Layout
from fastpart.layouts.spark import SparkLayout

SPARK = "spark-sql"
LAYOUTS: dict[str, type[Layout]] = {SPARK: SparkLayout}

__all__ = ["LAYOUTS", "SPARK", "Layout", "layout_class", "layout_in"]


def layout_class(scheme: str) -> type[Layout]:
    if scheme not in LAYOUTS:
        known = ", ".join(map(repr, LAYOUTS))
        raise ValueError(
            f"only {known} has a file layout that is checked against a real reader; got {scheme!r}"
        )
    return LAYOUTS[scheme]


def layout_in(manifest: Manifest | None) -> Layout | None:
    return (
        None
        if manifest is None
        else manifest.interpreted(lambda members: layout_class(members["scheme"])(**members))
    )
