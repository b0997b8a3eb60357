import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastpart.keys import logical_type, parse_type, spark_type_name
from fastpart.keys.names import find_column
from fastpart.keys.types import type_name

leaves = st.sampled_from(["boolean", "int", "uint64", "decimal(20,3)", "string", "timestamp", "time", "uuid"])
key_types = st.recursive(
    leaves.map(parse_type),
    lambda inner: (
        inner.map(pa.list_) | st.lists(st.tuples(st.text(max_size=4), inner), max_size=3).map(pa.struct)
    ),
)
pieces = [
    "array",
    "struct",
    "decimal",
    "int",
    "time",
    "interval day",
    "<",
    ">",
    "(",
    ")",
    ",",
    ":",
    "`",
    " ",
    "9",
    "é",
]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (" Long ", pa.int64()),
        ("decimal", pa.decimal128(10, 0)),
        ("NUMERIC( 5 )", pa.decimal128(5, 0)),
        ("varchar(10)", pa.string()),
        ("INTERVAL DAY  TO SECOND", pa.duration("us")),
        (
            "struct<a decimal(3,1), `b``,c`: array<date>>",
            pa.struct({"a": pa.decimal128(3, 1), "b`,c": pa.list_(pa.date32())}),
        ),
    ],
)
def test_spark_spellings(name, expected):
    assert parse_type(name) == expected


@pytest.mark.parametrize(
    "name",
    [
        "",
        "int8",
        "map<int,int>",
        "char(3)",
        "decimal(39,0)",
        "decimal(3,4)",
        "array<int",
        "int>",
        "struct<:int>",
        "array<" * 40 + "int" + ">" * 40,
        "x" * 10**6,
    ],
    ids=lambda name: name[:20],
)
def test_other_names_are_refused(name):
    with pytest.raises(ValueError, match="type"):
        parse_type(name)


@given(key_types)
def test_a_name_parses_back(type_):
    assert parse_type(type_name(type_)) == type_


@given(st.lists(st.sampled_from(pieces) | st.text(max_size=2), max_size=12).map("".join))
def test_any_text_parses_or_is_refused(text):
    try:
        parsed = parse_type(text)
    except ValueError as error:
        assert "is not a key type" in str(error)
    else:
        assert parse_type(type_name(parsed)) == parsed


def test_the_physical_form_has_no_say_in_the_logical_type():
    stored = pa.large_list(
        pa.struct({"a": pa.dictionary(pa.int8(), pa.string_view()), "b": pa.timestamp("ns", "CET")})
    )
    assert logical_type(stored) == pa.list_(pa.struct({"a": pa.string(), "b": pa.timestamp("us", "UTC")}))
    assert spark_type_name(stored) == "array<struct<a:string,b:timestamp>>"


def test_column_names():
    assert find_column(["ID", "id"], "id") == 1
    with pytest.raises(ValueError, match="ambiguous"):
        find_column(["ID", "id"], "Id")
    with pytest.raises(ValueError, match="the columns are 'a'"):
        find_column(["a"], "b")
