"""Runs every example that a user can read: docs pages, docstrings and the scripts in examples/."""

import doctest
import importlib
import os
import re
import runpy
import shutil
import subprocess
import sys
import sysconfig
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pytest

import fastpart as fp

ROOT = Path(__file__).parent.parent
PACKAGE = Path(fp.__file__).parent
FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
BLOCK = re.compile(r"^( *)```(pycon|console)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
# A command with its continuation lines, then its output up to the next prompt.
COMMAND = re.compile(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)
FENCED_CODE = re.compile(r"```.*?```", re.DOTALL)
HEADING = re.compile(r"^ {0,3}#{1,6} +(.+?)(?: +#+)? *$", re.MULTILINE)
NEEDS_SPARK = re.compile(r"^\s*(>>> )?(from|import) (pyspark|fastpart\.plugins\.pyspark)\b", re.MULTILINE)


def having(pattern, paths):
    """Return a test case for each file that holds examples. Those that start Spark are live tests."""
    cases = []
    for path in sorted(paths):
        text = path.read_text(encoding="utf-8")
        if re.search(pattern, text):
            marks = [pytest.mark.live] if NEEDS_SPARK.search(text) else []
            cases.append(pytest.param(path, marks=marks, id="/".join(path.parts[-2:])))
    return cases


@pytest.fixture(autouse=True)
def scratch_folder(request, tmp_path, monkeypatch):
    if (ROOT / "examples").is_dir():
        shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", os.environ["PATH"] + os.pathsep + sysconfig.get_path("scripts"))
    monkeypatch.setenv("COLUMNS", "100")
    if request.node.get_closest_marker("live"):
        # An example's getOrCreate() then finds the shared session, which must outlive it.
        monkeypatch.setattr(type(request.getfixturevalue("spark")), "stop", lambda self: None)
    yield
    fp.set_num_threads(None)


def run_doctest(test):
    report = []
    failed, _ = doctest.DocTestRunner(optionflags=FLAGS).run(test, out=report.append, clear_globs=False)
    if failed:
        pytest.fail("".join(report), pytrace=False)
    return test.globs


def run_commands(block):
    commands = COMMAND.findall(block)
    assert commands, f"a console block has no '$ ' prompt:\n{block}"
    for command, expected in commands:
        done = subprocess.run(
            ["bash", "-c", command], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, encoding="utf-8"
        )
        # A failing command is shown for its message, so only a silent failure is wrong in itself.
        matches = doctest.OutputChecker().check_output(expected, done.stdout, FLAGS)
        if not matches or (done.returncode and expected.strip() in ("", "...")):
            pytest.fail(
                f"$ {command}\nExpected:\n{expected}\nGot (exit {done.returncode}):\n{done.stdout}",
                pytrace=False,
            )


# The API reference is generated, and its examples run as docstrings.
WRITTEN_PAGES = {ROOT / "README.md", *ROOT.glob("docs/**/*.md")} - {ROOT / "docs/api.md"}


@pytest.mark.parametrize("page", having(BLOCK, WRITTEN_PAGES))
def test_page(page):
    text = page.read_text(encoding="utf-8")
    namespace = {"__name__": "__main__"}
    for match in BLOCK.finditer(text):
        indent, language, body = match.groups()
        body = re.sub(f"^{indent}", "", body, flags=re.MULTILINE)
        if language == "console":
            run_commands(body)
        else:
            line = text.count("\n", 0, match.start(3))
            test = doctest.DocTestParser().get_doctest(body, namespace, page.name, str(page), line)
            assert test.examples, f"the pycon block at line {line} has no '>>> ' prompt"
            namespace = run_doctest(test)


@pytest.mark.parametrize("source", having(">>> ", PACKAGE.rglob("*.py")))
def test_docstrings(source):
    if source.stem == "pyspark" and not find_spec("pyspark"):
        pytest.skip("needs pyspark")
    parts = source.relative_to(PACKAGE.parent).with_suffix("").parts
    module = importlib.import_module(".".join(parts).removesuffix(".__init__"))
    found = doctest.DocTestFinder().find(module, extraglobs={"fp": fp, "np": np, "pa": pa})
    assert any(test.examples for test in found), "doctest cannot find this module's examples"
    for test in found:
        run_doctest(test)


@pytest.mark.parametrize("script", having("", ROOT.glob("examples/*.py")))
def test_example_script(script, monkeypatch):
    copy = f"examples/{script.name}"
    monkeypatch.setattr(sys, "argv", [copy])
    runpy.run_path(copy, run_name="__main__")


def list_anchors(markdown):
    """Return the anchors that GitHub gives a page's headings."""
    anchors = []
    for heading in HEADING.findall(FENCED_CODE.sub("", markdown)):
        # Code is shown as it is. Elsewhere, a link's target, an HTML tag and the underscores of emphasis are not shown.
        text = re.sub(r"`([^`]*)`|\]\([^)]*\)|<[^>]*>|\b_+(\w.*?)_+\b", r"\1\2", heading)
        anchor = slug = re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-")
        repeats = 0
        while anchor in anchors:
            repeats += 1
            anchor = f"{slug}-{repeats}"
        anchors.append(anchor)
    return anchors


@cache
def read_anchors(page):
    return list_anchors(page.read_text(encoding="utf-8"))


@pytest.mark.parametrize(
    ("markdown", "anchors"),
    [
        ("## Hive's layout, in Spark 4.1", ["hives-layout-in-spark-41"]),
        ("### When `types=` is required ###", ["when-types-is-required"]),
        ("# `Table.__len__` & `<id>`", ["table__len__--id"]),
        ("# _Look-up_ by [num_buckets](buckets.md#write)", ["look-up-by-num_buckets"]),
        ("# Größe", ["größe"]),
        ("# Write\n## Write\n## Write", ["write", "write-1", "write-2"]),
        ("```python\n# A comment\n```\n#tag", []),
    ],
)
def test_anchors_follow_githubs_rules(markdown, anchors):
    assert list_anchors(markdown) == anchors


@pytest.mark.parametrize(
    "page",
    sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]),
    ids=lambda page: page.relative_to(ROOT).as_posix(),
)
def test_links_lead_to_files(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCED_CODE.sub("", page.read_text(encoding="utf-8")))
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)", prose):
        path, _, anchor = unquote(link).partition("#")
        target = page.parent / path if path else page
        if not target.exists():
            broken.append(f"{link}: no such file")
        elif anchor and target.suffix == ".md" and anchor not in read_anchors(target):
            broken.append(f"{link}: no such heading")
    assert not broken, "\n".join(broken)
