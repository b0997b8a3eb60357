import shlex
from pathlib import Path

import pytest

import fastpart as fp

KINDS = ["view", "buy", "it's", "a AND b=c", "", "New York"]


@pytest.fixture(autouse=True)
def table(folder):
    fp.write_buckets({"id": range(len(KINDS)), "kind": KINDS}, "t", "id", 2)


def read_kinds():
    return fp.Dataset.read("t").collect().sort_by("id")["kind"].to_pylist()


@pytest.mark.parametrize(
    ("condition", "kept"),
    [
        ("kind!=view", "view"),
        ("kind != 'view'", "view"),
        ('kind<>"buy"', "buy"),
        ("kind!='it''s'", "it's"),
        ("kind!='a AND b=c'", "a AND b=c"),
        ("kind!=''", ""),
        ("kind!=New York", "New York"),
        ("id > '0'", "view"),
    ],
)
def test_a_value_may_be_quoted_as_in_sql(run, condition, kept):
    run(f"delete t --where {shlex.quote(condition)}")
    assert read_kinds() == [kept]


@pytest.mark.parametrize(
    "condition",
    [
        "kind!=view AND id=1",
        "kind!='view' or kind!='buy'",
        "kind!=view and id",
        "kind!=view,buy",
        "kind!=(view)",
        "kind!==view",
        "kind!='view",
        "kind!=’view’",
        "kind!=",
        "kind!=NULL",
        "kind IS NULL",
    ],
)
def test_other_sql_is_refused_and_deletes_nothing(run, condition):
    assert "--where takes" in run(f"delete t --where {shlex.quote(condition)}", 2).stderr
    assert read_kinds() == KINDS


@pytest.mark.parametrize("marker", ["op=D", "op='D'", 'op == "D"'])
def test_a_feeds_delete_marker_may_be_quoted(run, marker):
    Path("feed.csv").write_text("op,id,kind\nD,0,\n")
    run(f"upsert feed.csv t --on id --delete-where {shlex.quote(marker)}")
    assert read_kinds() == KINDS[1:]
