"""Imports point down the layers only, so that each layer can be understood without those above it."""

import ast
import re
from pathlib import Path

import pytest

import fastpart as fp

PACKAGE = Path(__file__).parent.parent / "src" / "fastpart"

# Bottom first. Packages on one line may use each other. Root modules such as _checks are below them all.
LAYERS = [
    ["_kernels"],
    ["keys"],
    ["partitioners", "hashes"],
    ["io"],
    ["shuffle", "grouping"],
    ["lineage"],
    ["buckets", "skewness"],
    ["cli", "plugins", "__main__"],
]
HEIGHTS = {name: height for height, names in enumerate(LAYERS, start=1) for name in names}
SOURCES = sorted(
    path
    for path in PACKAGE.rglob("*")
    if path.suffix in (".py", ".pyi", ".pyx", ".pxd") and path != PACKAGE / "__init__.py"
)


def height(name):
    if name in HEIGHTS:
        return HEIGHTS[name]
    if name.startswith("_"):
        return 0
    # `from fastpart import split` reaches whichever layer defines it.
    return HEIGHTS[getattr(fp, name).__module__.split(".")[1]]


def imported_names(text, package):
    """Yield the dotted name of all that a module imports, inside functions too."""
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else ()
            yield from (".".join(filter(None, [*base, node.module, alias.name])) for alias in node.names)


def upward_imports(text, parts):
    if parts[-1].endswith((".pyx", ".pxd")):
        names = re.findall(r"^\s*(?:from|c?import) (fastpart[\w.]*)", text, flags=re.MULTILINE)
    else:
        names = imported_names(text, ("fastpart", *parts[:-1]))
    own = height(Path(parts[0]).stem)
    return [
        name
        for name in names
        # The bare package leads to every layer.
        if (name == "fastpart" and own < len(LAYERS))
        or (name.startswith("fastpart.") and height(name.split(".")[1]) > own)
    ]


@pytest.mark.parametrize("path", SOURCES, ids=lambda path: path.relative_to(PACKAGE).as_posix())
def test_imports_point_down(path):
    assert upward_imports(path.read_text(encoding="utf-8"), path.relative_to(PACKAGE).parts) == []


@pytest.mark.parametrize(
    "line", ["import fastpart.io", "from fastpart import io", "from ..io import x", "import fastpart as fp"]
)
def test_an_upward_import_is_noticed(line):
    assert upward_imports(f"def late():\n    {line}\n", ("keys", "names.py"))
