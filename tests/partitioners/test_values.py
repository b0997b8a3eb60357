"""Partitioners as values: arguments, equality, repr, pickling and JSON."""

import datetime as dt
import json
import pickle
import re
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastpart as fp
from fastpart.partitioners import SCHEMES

PARTITIONERS = [
    *(make(7) for make in SCHEMES.values()),
    fp.SqlHashPartitioner(8),
    fp.HashPartitioner(7, "2.12"),
    fp.HashPartitioner(7, time_api="java.time"),
    fp.PySparkPartitioner(7, "3.10"),
    fp.PythonPartitioner(7),
    fp.PartitionIdPassthrough(7),
    fp.KafkaPartitioner(7, unplaced=-1),
    fp.FlinkPartitioner(7, 256),
    fp.GridPartitioner(10, 7, 3, 2),
    fp.RangePartitioner([]),
    fp.RangePartitioner([1, 2**63 - 1]),
    fp.RangePartitioner([1, 2**63 - 1], ascending=False),
    fp.RangePartitioner([1, 2**63 - 1], order="sql"),
    fp.RangePartitioner([-np.inf, -0.0, 0.0, 0.1, np.nan]),
    fp.RangePartitioner([None, "é😀"], order="sql"),
    fp.RangePartitioner([b"\xff"]),
    fp.RangePartitioner([Decimal("1.50")]),
    fp.RangePartitioner([dt.date(1970, 1, 2)]),
    fp.RangePartitioner([dt.datetime(1970, 1, 1, 0, 0, 0, 1, dt.UTC)]),
    fp.RangePartitioner([(1, "a", dt.date(2020, 1, 1)), (2, None, None)], order="sql"),
]
# One line for each of the above, as written when that format was released. Add lines; never change one.
RELEASED = Path(__file__).with_name("format_1.jsonl").read_text().splitlines()
REPR_NAMES = vars(fp.partitioners) | {
    "datetime": dt,
    "Decimal": Decimal,
    "inf": np.inf,
    "nan": np.nan,
}
each_partitioner = pytest.mark.parametrize("partitioner", PARTITIONERS, ids=repr)
json_values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=5)
    | st.sampled_from(["int", "sql"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=5,
)


@each_partitioner
def test_copies_are_equal_and_others_are_not(partitioner):
    copies = [
        pickle.loads(pickle.dumps(partitioner)),
        fp.Partitioner.from_json(partitioner.to_json()),
        eval(re.sub(r"tzinfo=(<UTC>|.*?\))", "tzinfo=datetime.UTC", repr(partitioner)), REPR_NAMES),
    ]
    for copy in copies:
        assert (copy, hash(copy), copy.num_partitions) == (
            partitioner,
            hash(partitioner),
            partitioner.num_partitions,
        )
    assert PARTITIONERS.count(partitioner) == 1
    with pytest.raises(AttributeError):
        partitioner.num_partitions = 3


def test_released_json_still_opens():
    assert [fp.Partitioner.from_json(line) for line in RELEASED] == PARTITIONERS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "Expecting value"),
        ("[]", "no format_version"),
        ("[" * 10**5, "(recursion|overflow)"),
        ('{"format_version": 3}', "later release"),
        ('{"format_version": 1, "class": "os.system"}', "not a Partitioner"),
        ('{"format_version": 1, "class": "CustomPartitioner", "n": 1, "func": "print"}', "no JSON form"),
        ('{"format_version": 1, "class": "HashPartitioner", "n": 0}', "between 1 and"),
        ('{"format_version": 1, "class": "HashPartitioner", "n": 1, "salt": 1}', "salt"),
        ('{"format_version": 1, "class": "RangePartitioner", "type": "int", "bounds": [2, 1]}', "ascend"),
    ],
    ids=lambda text: text[:30],
)
def test_bad_json(text, message):
    with pytest.raises(ValueError, match=f"partitioner JSON: .*{message}"):
        fp.Partitioner.from_json(text)


@given(st.sampled_from(RELEASED), st.data(), json_values)
def test_changed_json_opens_whole_or_is_refused(line, data, value):
    fields = json.loads(line)
    fields[data.draw(st.sampled_from(sorted(fields)))] = value
    try:
        opened = fp.Partitioner.from_json(json.dumps(fields))
    except ValueError as error:
        assert "cannot read this partitioner JSON" in str(error)
    else:
        assert fp.Partitioner.from_json(opened.to_json()) == opened


@pytest.mark.parametrize("make", [*SCHEMES.values(), fp.PythonPartitioner, fp.PartitionIdPassthrough])
@pytest.mark.parametrize("count", [0, -1, 2**31, 2.0, "2", True, None])
def test_bad_counts(make, count):
    with pytest.raises((TypeError, ValueError), match="must be"):
        make(count)


@pytest.mark.parametrize(
    "make",
    [
        lambda: fp.HashPartitioner(2, 2.13),
        lambda: fp.PySparkPartitioner(2, "3.9"),
        lambda: fp.KafkaPartitioner(2, "md5"),
        lambda: fp.IcebergPartitioner(2, unplaced=0),
        lambda: fp.HivePartitioner(2, True),
        lambda: fp.FlinkPartitioner(200, 128),
        lambda: fp.RangePartitioner([1], order="SQL"),
        lambda: fp.hashes.spark_hash([1], seed=2**31),
    ],
)
def test_bad_options(make):
    with pytest.raises(ValueError, match="must be"):
        make()


@pytest.mark.parametrize(
    "partitioner",
    [fp.SqlHashPartitioner(9), fp.RangePartitioner([2]), fp.CustomPartitioner(9, abs, jit=False)],
)
def test_out(partitioner):
    keys, out = np.arange(4, dtype=np.int32), np.empty(4, np.int32)
    assert partitioner.assign(keys, out=out) is out
    assert out.tolist() == partitioner.assign(keys).tolist()
    frozen = np.frombuffer(bytes(16), np.int32)
    for bad in (
        [0] * 4,
        out[:3],
        out.astype(np.int64),
        out.astype(">i4"),
        out[::-1],
        out.reshape(2, 2),
        frozen,
        keys,
    ):
        for column in (keys, pa.array(keys)):
            with pytest.raises((TypeError, ValueError), match=r"^out must"):
                partitioner.assign(column, out=bad)
    with pytest.raises(ValueError, match="at least one column"):
        partitioner.assign()


def test_rules_of_one_column_refuse_two():
    for partitioner in (fp.KafkaPartitioner(2), fp.IcebergPartitioner(2), fp.PartitionIdPassthrough(2)):
        assert partitioner.get_partition((1,)) == partitioner.get_partition(1)
        with pytest.raises(ValueError, match="cannot take 2 key columns"):
            partitioner.get_partition((1, 1))


def test_a_descending_sql_order_of_format_1_keeps_its_ids():
    text = '{"format_version": 1, "class": "RangePartitioner", "ascending": false, "order": "sql", "type": "bigint", "bounds": [10, 20]}'
    rebuild, (kind, arguments) = fp.RangePartitioner([10, 20], False, "sql").__reduce__()
    old_pickle = {name: value for name, value in arguments.items() if name != "ties"}
    for old in fp.Partitioner.from_json(text), rebuild(kind, old_pickle):
        assert old.assign([10, 20]).tolist() == [2, 1] and old.to_json() == text
        assert (
            pickle.loads(pickle.dumps(old))
            == old
            == fp.RangePartitioner([10, 20], False, "sql", ties="lower")
        )
    new = fp.Partitioner.from_json(
        text.replace('"format_version": 1', '"format_version": 2, "ties": "higher"')
    )
    assert new == fp.RangePartitioner([10, 20], False, "sql") != old and new.assign([10, 20]).tolist() == [
        1,
        0,
    ]
    assert '"format_version": 2' in new.to_json()
