"""What a table's files mean. Each system's module subclasses `Layout`, and is listed here by its schemes."""

from fastpart._checks import is_a
from fastpart.io.manifest import Manifest
from fastpart.io.scan.snapshots import Snapshot
from fastpart.layouts.base import Layout
from fastpart.layouts.hive import HiveLayout
from fastpart.layouts.spark import SparkLayout

SPARK = "spark-sql"
LAYOUTS: dict[str, type[Layout]] = {SPARK: SparkLayout, "hive-v1": HiveLayout, "hive-v2": HiveLayout}

__all__ = ["LAYOUTS", "SPARK", "Layout", "is_iceberg", "layout_class", "layout_in", "layout_of"]


def is_iceberg(table: object) -> bool:
    return is_a(table, "pyiceberg.table", "Table")


def layout_class(scheme: str) -> type[Layout]:
    if scheme not in LAYOUTS:
        known = ", ".join(map(repr, LAYOUTS))
        raise ValueError(
            f"only {known} have a file layout that is checked against a real reader; got {scheme!r}"
            + ". For Iceberg, give a PyIceberg table" * (scheme == "iceberg")
        )
    return LAYOUTS[scheme]


def layout_in(manifest: Manifest | None) -> Layout | None:
    return (
        None
        if manifest is None
        else manifest.interpreted(lambda members: layout_class(members["scheme"])(**members))
    )


def layout_of(snapshot: Snapshot) -> Layout | None:
    """Return the layout of the rows in a table's folder, or in one of its partition folders, if it has a manifest."""
    if (whole := layout_in(snapshot.manifest)) is None:
        return None
    prefix = snapshot.prefix
    if whole.guessed_types:
        whole = whole.with_guesses_fitted_to(prefix + name for name in ["", *snapshot.files])
    return whole.under(prefix)
