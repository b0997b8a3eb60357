"""``progress=True`` draws a bar where someone can see it, and always takes it away."""

import io
import sys
from types import SimpleNamespace

import pyarrow as pa
import pytest

import fastpart as fp

ROWS = pa.table({"id": range(20)})
HIDE_CURSOR, SHOW_CURSOR = "\x1b[?25l", "\x1b[?25h"
CALLS = {
    "write_buckets": lambda **options: fp.write_buckets(ROWS, "t", mode="append", **options),
    "upsert": lambda **options: fp.upsert(ROWS, "t", "id", **options),
    "delete": lambda **options: fp.delete("t", [1], **options),
    "compact": lambda **options: fp.compact("t", **options),
    "verify_buckets": lambda **options: fp.verify_buckets("t", **options),
    "skew": lambda **options: fp.skew("t", 2, "id", **options),
    "partitions": lambda **options: fp.Dataset.read("t").partitions(**options),
    "collect": lambda **options: fp.Dataset.read("t").collect(**options),
    "count": lambda **options: fp.Dataset.read("t").count(**options),
    "head": lambda **options: fp.Dataset.read("t").head(**options),
    "to_reader": lambda **options: fp.Dataset.read("t").to_reader(**options).read_all(),
    "write": lambda **options: fp.Dataset.read("t").write("out", mode="append", **options),
}


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("FORCE_COLOR", "1")  # rich would then draw into a pipe too.
    for _ in range(2):
        fp.write_buckets(ROWS, "t", "id", 2, mode="append")


def capture_stderr(monkeypatch, is_terminal):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    return stream


def is_closed(terminal):
    shown = terminal.getvalue()
    return sys.stderr is terminal and shown.count(HIDE_CURSOR) == shown.count(SHOW_CURSOR) == 1


def fail(batches):
    raise ZeroDivisionError


@pytest.mark.parametrize("name", CALLS)
def test_only_a_terminal_gets_a_bar_and_only_if_asked(name, monkeypatch):
    terminal = capture_stderr(monkeypatch, is_terminal=True)
    CALLS[name](progress=True)
    assert "%" in terminal.getvalue() and is_closed(terminal)
    for progress, is_terminal in [(False, True), (True, False)]:
        stream = capture_stderr(monkeypatch, is_terminal)
        CALLS[name](progress=progress)
        assert not stream.getvalue()


def test_the_bar_is_closed_after_an_error(monkeypatch):
    terminal = capture_stderr(monkeypatch, is_terminal=True)
    with pytest.raises(ZeroDivisionError):
        fp.Dataset.read("t").map_partitions(fail, schema=ROWS.schema).collect(progress=True)
    assert is_closed(terminal)


def test_the_bar_is_closed_when_a_reader_is_dropped(monkeypatch):
    terminal = capture_stderr(monkeypatch, is_terminal=True)
    fp.Dataset.read("t").to_reader(progress=True).read_next_batch()
    assert is_closed(terminal)


def test_a_notebook_has_one_output_that_is_redrawn_and_then_cleared(monkeypatch):
    shown = []

    def show(value, raw=False, **_):
        shown.append((value if raw else value._repr_mimebundle_((), ()))["text/plain"])
        return SimpleNamespace(update=show)

    shell = SimpleNamespace(kernel=object())
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: shell))
    monkeypatch.setitem(sys.modules, "IPython.display", SimpleNamespace(display=show))
    fp.verify_buckets("t", progress=True)
    assert "Checking" in shown[-2] and "100%" in shown[-2] and shown[-1] == ""


def test_another_value_is_refused():
    with pytest.raises(TypeError, match="progress must be True, False or a function"):
        fp.delete("t", [1], progress="yes")
