"""Imports point down the layers and never in a circle, so that each module can be understood without those above it."""

import ast
import re
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

import fastpart as fp

PACKAGE = Path(__file__).parent.parent / "src" / "fastpart"

# Bottom first. Packages on one line may use each other. Root modules such as _checks are below them all.
LAYERS = [
    ["errors"],
    ["_runtime"],
    ["_kernels"],
    ["keys"],
    ["_arrow"],
    ["io"],
    ["partitioners", "hashes"],
    ["shuffle", "grouping"],
    ["layouts"],
    ["lineage"],
    ["buckets", "skewness"],
    ["cli", "plugins", "bench", "__main__"],
]
HEIGHTS = {name: height for height, names in enumerate(LAYERS, start=1) for name in names}
SOURCES = {
    path.relative_to(PACKAGE).as_posix(): path.read_text(encoding="utf-8")
    for path in sorted(PACKAGE.rglob("*"))
    if path.suffix in (".py", ".pyi", ".pyx", ".pxd") and path != PACKAGE / "__init__.py"
}


def height(name):
    if name in HEIGHTS:
        return HEIGHTS[name]
    if name.startswith("_"):
        return 0
    # `from fastpart import split` reaches whichever layer defines it.
    return HEIGHTS[getattr(fp, name).__module__.split(".")[1]]


def imported_names(file, text):
    """Yield the dotted name of all that a module imports: inside functions, for type checking, or by a string."""
    if file.endswith((".pyx", ".pxd")):
        yield from re.findall(r"^\s*(?:from|c?import) (fastpart[\w.]*)", text, flags=re.MULTILINE)
        return
    package = ("fastpart", *file.split("/")[:-1])
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else ()
            yield from (".".join(filter(None, [*base, node.module, alias.name])) for alias in node.names)
        elif isinstance(node, ast.Call | ast.Subscript):
            # As in sys.modules.get("fastpart.lineage"), import_module(...) and is_a(value, ...).
            by_name = re.search(
                r"modules|import|is_a|require", ast.unparse(getattr(node, "func", None) or node.value)
            )
            for given in getattr(node, "args", None) or [getattr(node, "slice", None)] if by_name else []:
                if isinstance(given, ast.Constant) and re.fullmatch(r"fastpart(\.\w+)*", str(given.value)):
                    yield given.value


def upward_imports(file, text):
    own = height(Path(file.split("/")[0]).stem)
    return [
        name
        for name in imported_names(file, text)
        # The bare package leads to every layer.
        if (name == "fastpart" and own < len(LAYERS))
        or (name.startswith("fastpart.") and height(name.split(".")[1]) > own)
    ]


def check_no_circle(sources):
    modules = {
        "fastpart." + file.removesuffix(".py").removesuffix("/__init__").replace("/", "."): file
        for file in sources
        if file.endswith(".py")
    }

    def module_of(name):
        return name if name in modules or "." not in name else module_of(name.rpartition(".")[0])

    graph = {name: set(map(module_of, imported_names(file, sources[file]))) for name, file in modules.items()}
    TopologicalSorter(graph).prepare()


@pytest.mark.parametrize("file", SOURCES)
def test_imports_point_down(file):
    assert upward_imports(file, SOURCES[file]) == []


@pytest.mark.parametrize(
    "line",
    [
        "import fastpart.io",
        "from fastpart import io",
        "from ..io import x",
        "import fastpart as fp",
        "sys.modules.get('fastpart.lineage')",
        "sys.modules['fastpart.lineage']",
        "is_a(data, 'fastpart.lineage.dataset', 'Dataset')",
        "import_module('fastpart.io')",
    ],
)
def test_an_upward_import_is_noticed(line):
    assert upward_imports("keys/names.py", f"def late():\n    {line}\n")


def test_no_modules_import_each_other_in_a_circle():
    check_no_circle(SOURCES)
    late = "\nif TYPE_CHECKING:\n    from fastpart.lineage.dataset import Dataset\n"
    with pytest.raises(CycleError):
        check_no_circle(SOURCES | {"lineage/plan.py": SOURCES["lineage/plan.py"] + late})


def test_only_its_own_engine_and_plug_in_import_dask():
    users = {
        file
        for file, text in SOURCES.items()
        if any(name.split(".")[0] in ("dask", "distributed") for name in imported_names(file, text))
    }
    assert users == {f"lineage/engines/dask/{name}.py" for name in ("block_files", "cluster", "worker")}


@pytest.mark.parametrize(
    ("branch", "most_files"),
    [
        (r"is_table_object\(|isinstance\(\w+, (Folder|Iceberg)Table", 2),
        (r"format (==|!=|in|not in) \(?(None, )?(DEFAULT_FORMAT|\"(parquet|arrow|csv|text)\")", 4),
        (r"\.(has_latency|has_os_paths|has_folders|can_rename)\b|isinstance\([\w.]+, \w*Store", 6),
    ],
    ids=["table", "format", "storage"],
)
def test_few_files_ask_which_kind_they_have(branch, most_files):
    stores = ("store.py", "local.py", "objects.py", "fsspec.py")
    files = [
        file
        for file, text in SOURCES.items()
        if re.search(branch, text) and file.removeprefix("io/storage/") not in stores
    ]
    assert 0 < len(files) <= most_files, files
