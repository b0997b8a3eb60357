"""Checks that docs/api.md covers the public names, and that their docstrings are complete."""

import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import pytest

import fastpart as fp
import fastpart.plugins

PAGE = (Path(__file__).parent.parent / "docs/api.md").read_text(encoding="utf-8")
NAMES = re.findall(r"^#+ `(.+)`$", PAGE, re.MULTILINE)
# Users get these from fastpart or from a host library, and never call their constructors.
NOT_CONSTRUCTED = {"Dataset", "Dependency", "NarrowDependency", "Parts", "Partitioner", "Serializer"}


def find_definition(name):
    if name.startswith("plugins.pyspark"):
        pytest.importorskip("pyspark")
    if name.startswith("plugins."):
        importlib.import_module(f"fastpart.plugins.{name.split('.')[1]}")
    definition = fp
    for part in name.split("."):
        definition = getattr(definition, part)
    return definition


def list_described_names(definition, section):
    """Return the names that a section of a docstring describes. Several may share a line, as in "lo, hi: The ends"."""
    body = re.search(rf"^{section}:\n((?:    .*\n?)+)", inspect.getdoc(definition), re.MULTILINE)
    labels = re.findall(r"^    ([\w*, ]+): \S", body[1] if body else "", re.MULTILINE)
    return [name.strip("* ") for label in labels for name in label.split(",")]


def is_constructed_by_users(name, cls):
    is_result = name != "CsvOptions" and (hasattr(cls, "__dataclass_fields__") or issubclass(cls, tuple))
    return not (is_result or issubclass(cls, Exception) or name in NOT_CONSTRUCTED or "." in name)


def test_every_public_name_has_an_entry():
    plugins = [module.name for module in pkgutil.iter_modules(fastpart.plugins.__path__)]
    expected = {
        *(name for name in fp.__all__ if name != "hashes"),
        *(f"hashes.{name}" for name in fp.hashes.__all__),
        *(f"plugins.{name}" for name in plugins if not name.startswith("_")),
    }
    assert expected - set(NAMES) == set()


@pytest.mark.parametrize("name", NAMES)
def test_docstring_describes_each_parameter(name):
    definition = find_definition(name)
    assert definition.__doc__
    if inspect.isroutine(definition) or (
        inspect.isclass(definition) and is_constructed_by_users(name, definition)
    ):
        parameters = inspect.signature(definition).parameters.keys() - {"self"}
        assert sorted(list_described_names(definition, "Args")) == sorted(parameters)


def test_each_link_within_the_page_has_exactly_one_heading():
    headings = re.findall(r"^#+ (.+)$", PAGE, re.MULTILINE)
    anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
    assert len(set(anchors)) == len(anchors)
    assert set(re.findall(r"\]\(#(.+?)\)", PAGE)) <= set(anchors)
