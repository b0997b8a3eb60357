import datetime as dt
import uuid
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastpart as fp
from fastpart.errors import RefusedKeyError
from fastpart.keys import cast_key, parse_type

SQL = fp.SqlHashPartitioner(2**31 - 1)
ID = uuid.UUID("123e4567-e89b-12d3-a456-426614174000")
NOON = dt.datetime(2020, 1, 2, 12)
INTEGER_TYPES = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]


@pytest.mark.parametrize(
    ("value", "name", "expected"),
    [
        (2.0, "int", 2),
        (2**60, "double", 2.0**60),
        (-(2.0**63), "bigint", -(2**63)),
        (0.5, "float", 0.5),
        (0.1, "decimal(3,2)", Decimal("0.10")),
        (Decimal("0.10"), "double", 0.1),
        (Decimal("7.00"), "tinyint", 7),
        (7, "decimal(3,2)", Decimal("7.00")),
        (7, "string", "7"),
        (True, "int", 1),
        (" 007 ", "bigint", 7),
        ("1.50", "decimal(5,1)", Decimal("1.5")),
        ("1e2", "decimal(5,1)", Decimal("100.0")),
        ("TRUE", "boolean", True),
        ("2020-01-02", "date", NOON.date()),
        ("2020-01-02 12:00:00", "timestamp_ntz", NOON),
        ("2020-01-02T13:00:00+01:00", "timestamp", NOON.replace(tzinfo=dt.UTC)),
        ("12:00:00.5", "time", dt.time(12, 0, 0, 500_000)),
        (str(ID).upper(), "uuid", ID),
        (ID, "string", str(ID)),
        (ID, "binary", ID.bytes),
        (b"\xc3\xa9", "string", "é"),
        (dt.datetime(2020, 1, 2), "date", NOON.date()),
        ([1.0, None], "array<int>", [1, None]),
    ],
)
def test_lossless_casts(value, name, expected):
    values = pa.array([None, value, None, value], pa.uuid() if value == ID else None)[1:]
    cast = cast_key(values, name)
    assert (cast.type, cast.to_pylist()) == (parse_type(name), [expected, None, expected])
    if name != "uuid":
        assert SQL.assign([value, None, value], types=name).tolist() == SQL.assign(cast).tolist()


@pytest.mark.parametrize(
    ("good", "bad", "name"),
    [
        (1, 2**31, "int"),
        (1, -1, "uint32"),
        (1, 2**53 + 1, "double"),
        (1, 2**63 - 1, "double"),
        (1, 2**24 + 1, "float"),
        (1, 2, "boolean"),
        (1, 1000, "decimal(4,2)"),
        (1.0, 1.5, "bigint"),
        (1.0, 2.0**63, "bigint"),
        (1.0, float("nan"), "bigint"),
        (1.0, float("inf"), "decimal(9,2)"),
        (1.0, 1e300, "decimal(38,0)"),
        (1.0, 1e-300, "decimal(38,30)"),
        (1.0, 0.1, "float"),
        (Decimal(1), Decimal("1.005"), "decimal(9,2)"),
        (Decimal(1), Decimal("1.5"), "int"),
        (Decimal(1), Decimal("1.00000000000000000001"), "double"),
        ("1", "0x1F", "int"),
        ("1", "1.5", "int"),
        ("1", "", "int"),
        ("1", "--1", "int"),
        ("1", "1e99", "decimal(38,0)"),
        ("1", "1e-99", "decimal(38,0)"),
        ("1", "1." + "0" * 90 + "1", "decimal(38,0)"),
        ("1", str(2**256 + 1), "decimal(38,0)"),
        ("1", "1e50", "float"),
        ("2020-01-02", "02/01/2020", "date"),
        ("2020-01-02 00:00:00Z", "2020-01-02 00:00:00", "timestamp"),
        ("2020-01-02 00:00:00", "2020-01-02 00:00:00.0000001", "timestamp_ntz"),
        (b"a", b"\xff", "string"),
        (dt.datetime(2020, 1, 2), NOON, "date"),
        ([1], [1, 2**40], "array<int>"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_lossy_cast_names_its_first_row(good, bad, name):
    values = [good, None, good, good, bad, good, bad]
    arrow = pa.array(values)
    for column in (values, arrow, pa.chunked_array([arrow[:3], arrow[3:]])):
        with pytest.raises(RefusedKeyError, match=r"row 4: .*without loss"):
            SQL.assign(column, types=name)


@pytest.mark.parametrize(
    ("value", "name"),
    [(1.5, "string"), (20200102, "date"), (NOON.date(), "timestamp"), (1, "binary"), ([1], "int")],
)
def test_a_cast_that_would_be_a_guess(value, name):
    with pytest.raises(TypeError, match="cannot be read as"):
        SQL.assign([value], types=name)


@given(
    st.sampled_from(INTEGER_TYPES),
    st.sampled_from(INTEGER_TYPES),
    st.integers(0, 64),
    st.integers(-1, 0),
    st.booleans(),
)
def test_an_integer_is_read_as_any_type_that_holds_it(stored, wanted, bits, offset, is_negative):
    value = np.iinfo(stored).max if bits == 64 else (-1) ** is_negative * 2**bits + offset
    value = min(max(value, np.iinfo(stored).min), np.iinfo(stored).max)
    keys, type_ = np.array([0, value], stored), pa.from_numpy_dtype(wanted)
    if np.iinfo(wanted).min <= value <= np.iinfo(wanted).max:
        assert SQL.assign(keys, types=type_).tolist() == SQL.assign(np.array([0, value], wanted)).tolist()
    else:
        with pytest.raises(RefusedKeyError, match="row 1"):
            SQL.assign(keys, types=type_)
