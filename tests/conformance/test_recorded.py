"""Every hash and hash partitioner against the answers recorded from the real systems."""

import pickle
from collections import defaultdict

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import fastpart as fp
from tests.conformance import forms
from tests.conformance.rules import (
    HAVE_UNPLACED,
    PARTITIONERS,
    Answer,
    assert_agrees,
    assert_none,
    disagreement,
)
from tests.oracle.keys import COUNTS, RECORDED_ROWS, cases, cases_for, python_values
from tests.oracle.recorded import load

CASES = cases(RECORDED_ROWS)
SYSTEMS = [
    *["spark-sql", "spark-core", "spark-core-2.12", "pyspark", "pyspark-3.10"],
    *["hive", "hive-trino", "iceberg", "kafka-clients", "kafka-java", "flink"],
]


def sql_partitions():
    """A row's partition is its hash modulo the count, as the recorded shuffles and pmod calls show."""
    hashes = {name: load("spark-sql").get(f"spark_hash/{name}") for name in CASES}
    return {f"spark-sql/{name}/200": [h % 200 for h in row] for name, row in hashes.items() if row}


def widest_answers():
    """Return, for each case, one answer of each rule: that with the most partitions."""
    found = defaultdict(dict)
    items = [*sql_partitions().items(), *(item for system in SYSTEMS for item in load(system).items())]
    for answer in sorted((Answer(*item) for item in items), key=lambda answer: answer.n or 0):
        found[answer.case][answer.rule] = answer
    return found


ANSWERS = widest_answers()
each_case = pytest.mark.parametrize("name", CASES)


@pytest.mark.parametrize("system", SYSTEMS)
def test_every_recorded_answer(system):
    assert_agrees(cases_for(None, RECORDED_ROWS), load(system))


@each_case
def test_physical_form_changes_nothing(name):
    found = {}
    for label, form in forms.FORMS.items():
        made = {}
        for answer in ANSWERS[name].values():
            if len(answer.rows) == 0:
                continue
            if (key := answer.rows.tobytes()) not in made:
                made[key] = forms.in_form(CASES[name], form, answer.rows)
            if made[key]:
                rows, columns, types = made[key]
                found[label, answer.rule] = disagreement(answer.function, columns, types, answer.values[rows])
    assert_none(found)


def frames(columns):
    table = pa.table(list(columns), names=[f"c{i}" for i in range(len(columns))])
    yield "table", pa.concat_tables([table[:7], table[7:]])
    yield "batch", table.to_batches()[0]
    yield "struct", table.to_struct_array()
    yield "stream", forms.StreamCapsule(pa.concat_tables([table[:7], table[7:]]))
    if all(forms.in_polars(column.type) for column in columns):
        yield "polars", pl.from_arrow(table)
    if not any(pa.types.is_floating(column.type) for column in columns):
        yield "pandas", table.to_pandas(types_mapper=pd.ArrowDtype).set_axis(range(len(table), 0, -1))


@pytest.mark.parametrize("name", ["int64", "string", *(name for name in CASES if "+" in name)])
def test_a_table_stands_for_its_columns(name):
    found = {}
    for answer in ANSWERS[name].values():
        for label, frame in frames(CASES[name].take(answer.rows).columns):
            # A struct is a tuple, but how Hive's version 2 hashes one is not known.
            if label != "struct" or ("+" in name and answer.rule != "hive-v2"):
                found[label, answer.rule] = disagreement(
                    answer.function, [frame], None, answer.values[answer.rows]
                )
    assert_none(found)


@pytest.mark.parametrize(
    "name", [name for name, case in CASES.items() if all(forms.python_scalar(c.type) for c in case.columns)]
)
def test_one_key_at_a_time(name):
    case = CASES[name]
    values = [python_values(column) for column in case.columns]
    keys = values[0] if len(values) == 1 else list(zip(*values, strict=True))
    exact = np.all([forms.exact_in_python(column) for column in case.columns], axis=0)
    types = [column.type for column in case.columns]
    spellings = [case.types or types]
    if case.types is None and all(map(forms.python_native, types)):
        spellings.append(None)
    found = {}
    for answer in (answer for answer in ANSWERS[name].values() if answer.n):
        rows, place = answer.rows[exact[answer.rows]], answer.partitioner.get_partition

        def one_by_one(types, rows=rows, place=place):
            return np.array([place(keys[row], types=types) for row in rows])

        for types in spellings:
            found[answer.rule, str(types)] = disagreement(one_by_one, [], types, answer.values[rows])
    assert_none(found)


@each_case
def test_long_columns_on_threads(name, set_threads):
    """Blocks, chunks and threads all start at rows that the recorded keys alone would not reach."""
    set_threads(3)
    lengths = np.resize([1, 1, 3, 2], 90_001 if name in ("int64", "string", "int32+int32") else 1501)
    found, made = {}, {}
    for answer in (answer for answer in ANSWERS[name].values() if len(answer.rows)):
        if (key := answer.rows.tobytes()) not in made:
            heads = np.random.default_rng(0).choice(answer.rows, len(lengths))
            rows = np.repeat(heads, lengths)
            runs = [
                pa.RunEndEncodedArray.from_arrays(lengths.cumsum(), c)
                for c in CASES[name].take(heads).columns
            ]
            case = CASES[name].take(rows)
            # A short dictionary under a long column is hashed once for each entry.
            shared = [pa.DictionaryArray.from_arrays(rows, column) for column in CASES[name].columns]
            cut = [pa.chunked_array([c[: 1030 + i], c[1030 + i :]]) for i, c in enumerate(case.columns)]
            made[key] = rows, {"plain": case.columns, "dictionary": shared, "chunked": cut, "runs": runs}
        rows, layouts = made[key]
        for label, columns in layouts.items():
            found[label, answer.rule] = disagreement(
                answer.function, columns, CASES[name].types, answer.values[rows]
            )
    assert_none(found)


UNPLACED = [
    answer for by_rule in ANSWERS.values() for answer in by_rule.values() if len(answer.unplaced_rows)
]


@pytest.mark.parametrize("answer", UNPLACED, ids=lambda answer: answer.question)
def test_a_key_with_no_fixed_place_is_refused(answer):
    case = cases_for(None, RECORDED_ROWS)[answer.case]
    for row in answer.unplaced_rows:
        with pytest.raises(ValueError, match=r"row 3\b" if len(answer.rows) else "row 0"):
            answer.function(*case.take([*answer.rows[:3], row]).columns, types=case.types)
    if answer.rule in HAVE_UNPLACED:
        rows = np.union1d(answer.rows, np.flatnonzero(case.columns[0].is_null()))
        ids = PARTITIONERS[answer.rule](answer.n, unplaced=-1).assign(
            *case.take(rows).columns, types=case.types
        )
        np.testing.assert_array_equal(ids, answer.values[rows])


@pytest.mark.parametrize("rule", [rule for rule in PARTITIONERS if rule[-4:] not in ("2.12", ".sql", "-720")])
def test_a_type_with_no_recorded_answer_is_refused(rule):
    partitioner = PARTITIONERS[rule](200)
    found = {}
    for name, case in CASES.items():
        if rule not in ANSWERS[name] and case.types is None:
            present = np.all([forms.valid(c) | pa.types.is_null(c.type) for c in case.columns], axis=0)
            keys = case.take(np.flatnonzero(present))
            try:
                partitioner.assign(*keys.columns)
            except (TypeError, ValueError):
                found[name] = None
            else:
                found[name] = "placed, though no real system has confirmed it"
    assert_none(found)


@pytest.mark.parametrize("rule", PARTITIONERS)
def test_a_stored_partitioner_gives_the_same_ids(rule):
    answer = (
        ANSWERS["timestamp" if rule.endswith(".sql") else "int64+string"].get(rule) or ANSWERS["string"][rule]
    )
    columns = CASES[answer.case].take(answer.rows).columns
    original = answer.partitioner
    for copy in (fp.Partitioner.from_json(original.to_json()), pickle.loads(pickle.dumps(original))):
        np.testing.assert_array_equal(copy.assign(*columns), answer.values[answer.rows])


@pytest.mark.parametrize("rule", ["pyspark", "pyspark-3.10"])
def test_python_ints_past_64_bits(rule):
    """Python hashes equal numbers alike, so these ints land with the recorded decimals."""
    answer = ANSWERS["decimal_38_0"][rule]
    keys = [None if key is None else int(key) for key in python_values(CASES["decimal_38_0"].columns[0])]
    assert answer.partitioner.assign(keys).tolist() == answer.values.tolist()
    assert list(map(answer.partitioner.get_partition, keys)) == answer.values.tolist()


@pytest.mark.parametrize("n", COUNTS)
def test_non_negative_mod(n):
    for system, hash, rule in [
        ("spark-core", "java_hash_code", "spark-rdd"),
        ("pyspark", "portable_hash", "pyspark"),
    ]:
        hashes = np.array(load(system)[f"{hash}/string"], np.int32 if rule == "spark-rdd" else np.int64)
        assert fp.hashes.non_negative_mod(hashes, n).tolist() == load(system)[f"{rule}/string/{n}"]


@pytest.mark.parametrize("function", ["spark_hash", "spark_xxhash64"])
def test_a_seed_is_the_hash_of_the_columns_before(function):
    first, second = CASES["int64+string"].columns
    hash = getattr(fp.hashes, function)
    found = [hash(second[row : row + 1], seed=int(seed))[0] for row, seed in enumerate(hash(first))]
    assert found == load("spark-sql")[f"{function}/int64+string"]
