"""Lists each system's `Layout` subclass by the name of its scheme, and reads a layout from a manifest."""

from fastpart.io.manifest import Manifest
from fastpart.io.scan.snapshots import Snapshot
from fastpart.layouts.folder.guessed_types import refit_guessed_types
from fastpart.layouts.folder.hive import HiveLayout
from fastpart.layouts.folder.layout import Layout
from fastpart.layouts.folder.spark import SparkLayout

SPARK = "spark-sql"
LAYOUTS: dict[str, type[Layout]] = {SPARK: SparkLayout, "hive-v1": HiveLayout, "hive-v2": HiveLayout}


def get_layout_class(scheme: str) -> type[Layout]:
    if scheme in LAYOUTS:
        return LAYOUTS[scheme]
    known = ", ".join(map(repr, LAYOUTS))
    raise ValueError(
        f"only {known} have a file layout that is checked against a real reader; got {scheme!r}. "
        "For Iceberg, give a PyIceberg table"
    )


def parse_layout(manifest: Manifest | None) -> Layout | None:
    if manifest is None:
        return None
    return manifest.parse(lambda members: get_layout_class(members["scheme"])(**members))


def find_layout(snapshot: Snapshot) -> Layout | None:
    """Return the layout of the rows in a table's folder, or in one of its partition folders, if it has a manifest."""
    layout = parse_layout(snapshot.manifest)
    if layout is None:
        return None
    prefix = snapshot.prefix
    if layout.guessed_types:
        layout = refit_guessed_types(layout, (prefix + name for name in ["", *snapshot.files]))
    return layout.within_folders(prefix)
