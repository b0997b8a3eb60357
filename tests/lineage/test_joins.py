from datetime import UTC, datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastpart as fp
from fastpart._runtime.budget import Budget
from fastpart.lineage.operators import join_windows, joins
from fastpart.lineage.operators.join_schemas import FILTERING_JOINS, JOIN_TYPES

NAN, OTHER_NAN = np.array([0x7FF8 << 48, (0xFFF8 << 48) + 1], np.uint64).view(np.float64)
HASH = fp.SqlHashPartitioner(7)


def side(name, keys, kind=None, n=2):
    keys = keys if isinstance(keys, pa.Array) else pa.array(keys, kind)
    return fp.Dataset.from_table(pa.table({"k": keys, name: pa.array(range(len(keys)), pa.int64())}), n)


def pairs(joined):
    table = joined.collect()
    return list(zip(table["a"].to_pylist(), table["b"].to_pylist(), strict=True))


def shuffles(joined):
    return [isinstance(each, fp.ShuffleDependency) for each in joined.dependencies]


@given(
    st.lists(st.sampled_from([None, 0, 1, 1, 2, 3, 4, 5]), max_size=20),
    st.lists(st.sampled_from([None, 0, 1, 1, 2, 4, 6]), max_size=20),
    st.sampled_from(JOIN_TYPES),
    st.integers(1, 400),
    st.sampled_from([pa.int64(), pa.int32(), pa.uint8(), pa.float64(), pa.string(), pa.decimal128(20, 0)]),
)
def test_rows_and_their_order_are_the_same_in_any_window(left, right, how, window, kind):
    expected = []
    for key in [None, *range(7)]:
        ours, theirs = ([at for at, each in enumerate(keys) if each == key] for keys in (left, right))
        if how in FILTERING_JOINS:
            expected += [(key, a) for a in ours if (key is not None and bool(theirs)) == (how == "semi")]
        elif key is not None and ours and theirs:
            expected += [(key, a, b) for a in ours for b in theirs]
        else:
            expected += [(key, a, None) for a in ours if how in ("left", "full")]
            expected += [(key, None, b) for b in theirs if how in ("right", "full")]
    sides = [side(name, pa.array(keys, pa.int64()).cast(kind)) for name, keys in (("a", left), ("b", right))]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Budget, "join_window_bytes", window)
        table = sides[0].join(sides[1], "k", 1, how=how).collect()
    assert (
        list(zip(*(column.cast(pa.int64()).to_pylist() for column in table.columns), strict=True)) == expected
    )


KEY_COLUMNS = {
    "integer": lambda keys: {"k": pa.array(keys)},
    "string": lambda keys: {"k": pa.array(keys).cast(pa.string())},
    "two columns": lambda keys: {"j": pa.array(keys // 3), "k": pa.array(keys % 3).cast(pa.string())},
}


def keyed(name, kind, keys):
    columns = KEY_COLUMNS[kind](keys)
    return fp.Dataset.from_table(pa.table({**columns, name: np.arange(len(keys))}), 2), list(columns)


@pytest.mark.parametrize("how", JOIN_TYPES)
@pytest.mark.parametrize("window", [2000, 1 << 20])
def test_integers_are_paired_as_their_text_is(monkeypatch, how, window):
    """Only numbers take the kernel's loop for foreign keys. Keys that are missing or repeated interrupt it."""
    monkeypatch.setattr(Budget, "join_window_bytes", window)
    random, keys = np.random.default_rng(0), np.arange(-200, 200)
    left = keys.repeat(random.choice([0, 1, 2, 5], len(keys), p=[0.1, 0.3, 0.3, 0.3]))
    right = keys.repeat(random.choice([0, 1, 2], len(keys), p=[0.1, 0.8, 0.1]))
    by_number, by_text = (
        keyed("a", kind, left + shift)[0].join(keyed("b", kind, right + shift)[0], "k", 1, how=how).collect()
        for kind, shift in (("integer", 0), ("string", 500))
    )
    assert by_number.num_rows and by_number.drop_columns("k") == by_text.drop_columns("k")


@pytest.mark.parametrize("kind", KEY_COLUMNS)
@pytest.mark.parametrize("how", JOIN_TYPES)
@pytest.mark.parametrize(
    ("hot_left", "hot_right"), [(5000, 1), (1, 5000), (5, 5000), (5000, 5), (5000, 0), (0, 5000)]
)
def test_the_work_for_a_hot_key_grows_with_its_input_and_output(monkeypatch, kind, how, hot_left, hot_right):
    """The work is the rows whose keys are encoded, and the rows that are given to a take, which may copy them all."""
    work = []
    window, take = join_windows.Window, joins.take_table
    monkeypatch.setattr(Budget, "join_window_bytes", 16_000)
    monkeypatch.setattr(
        join_windows,
        "Window",
        lambda rows, *rest, **more: work.append(len(rows)) or window(rows, *rest, **more),
    )
    monkeypatch.setattr(joins, "take_table", lambda table, rows: work.append(len(table)) or take(table, rows))
    left, by = keyed("a", kind, np.r_[:500, [500] * hot_left, 501:1000].astype(np.int64))
    right, _ = keyed("b", kind, np.r_[250:500, [500] * hot_right, 501:1250].astype(np.int64))
    num_rows = left.join(right, by, 1, how=how).collect().num_rows

    left_only, right_only = 250 + (0 if hot_right else hot_left), 250 + (0 if hot_left else hot_right)
    matches = 749 + hot_left * hot_right
    assert (
        num_rows
        == {
            "inner": matches,
            "left": matches + left_only,
            "right": matches + right_only,
            "full": matches + left_only + right_only,
            "semi": 999 + hot_left - left_only,
            "anti": left_only,
        }[how]
    )
    assert sum(work) <= 6 * (2000 + hot_left + hot_right + num_rows)


@pytest.mark.parametrize("kind", KEY_COLUMNS)
@pytest.mark.parametrize("how", FILTERING_JOINS)
def test_a_filtering_join_holds_no_hot_key(monkeypatch, kind, how):
    held, window = [], join_windows.Window
    monkeypatch.setattr(Budget, "join_window_bytes", 16_000)
    monkeypatch.setattr(
        join_windows,
        "Window",
        lambda rows, *rest, **more: held.append(len(rows)) or window(rows, *rest, **more),
    )
    left, by = keyed("a", kind, np.r_[[7] * 5000, 8])
    right, _ = keyed("b", kind, np.full(5000, 7))
    assert left.join(right, by, 1, how=how).collect().num_rows == (5000 if how == "semi" else 1)
    assert max(held) < 500 and sum(held) == 10_001


@pytest.mark.parametrize(
    "placed_by", [None, HASH, fp.HashPartitioner(7), fp.RangePartitioner([-0.0], order="sql")]
)
def test_null_matches_nothing_while_nans_match_and_zeros_do(placed_by):
    left, right = side("a", [None, NAN, -0.0, 1.5]), side("b", [0.0, OTHER_NAN, None, 2.5])
    if placed_by:
        left, right = left.partition_by(placed_by, "k"), right.partition_by(placed_by, "k")
    assert sorted(pairs(left.join(right, "k"))) == [(1, 1), (2, 0)]


def test_a_partitioner_that_would_part_the_zeros_is_refused():
    with pytest.raises(ValueError, match=r"-0\.0"):
        side("a", [0.0]).join(side("b", [-0.0]), "k", fp.HashPartitioner(7))


def test_only_a_side_that_is_not_placed_is_shuffled():
    left, right = side("a", range(50)), side("b", range(50))
    placed, alike = left.partition_by(HASH, "k"), right.partition_by(HASH, "k")
    cases = [
        (placed.join(alike, "k"), [False, False]),
        (placed.join(right, "k"), [False, True]),
        (left.join(alike, "k"), [True, False]),
        (left.partition_by(HASH, "a").join(alike, "k"), [True, False]),
        (placed.join(right.partition_by(HASH, "k", types="int"), "k"), [False, True]),
        (left.partition_by(HASH, "k", types="int").join(alike, "k"), [False, True]),
        (left.sort_by_key("k", 3).join(right, "k"), [False, True]),
    ]
    for joined, expected in cases:
        assert shuffles(joined) == expected
        assert sorted(pairs(joined)) == [(at, at) for at in range(50)]
    assert cases[0][0].partitioner == HASH and cases[0][0].keys == ["k"]


MOMENT = datetime(2024, 2, 29, tzinfo=UTC)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (pa.array([5, -1], pa.int32()), pa.array([2**32 + 5, -1])),
        (pa.array([255, 7], pa.uint8()), pa.array([-1, 7], pa.int8())),
        (pa.array([2**64 - 1, 7], pa.uint64()), pa.array([-1, 7])),
        (pa.array([0.1, 0.5], pa.float32()), pa.array([0.1, 0.5])),
        (pa.array([Decimal("1.5"), Decimal("70.0")]), pa.array([Decimal("1.501"), Decimal("70.000")])),
        (pa.array([2**62, 7]), pa.array([Decimal("1.5"), Decimal("7.0")])),
        (
            pa.array([None, "b"]).dictionary_encode(null_encoding="encode"),
            pa.array([None, "b"], pa.string_view()),
        ),
        (pa.array(["a", "b"], pa.string_view()), pa.array(["c", "b"], pa.string_view())),
        (
            pa.array([None, MOMENT], pa.timestamp("s", "Asia/Tokyo")),
            pa.array([None, MOMENT], pa.timestamp("ns", "UTC")),
        ),
        (pa.array([None, {"x": None}], pa.struct([("x", pa.int8())])),) * 2,
        (pa.array([None, bytes(16)], pa.uuid()),) * 2,
    ],
    ids=lambda keys: str(keys.type),
)
def test_unlike_key_types_are_aligned_even_when_both_sides_are_placed(ours, theirs):
    left, right = (side(*each).combine_by_key("k", "min", 7) for each in (("a", ours), ("b", theirs)))
    assert pairs(left.join(right, "k")) == pairs(right.join(left, "k")) == [(1, 1)]
    assert len(pairs(left.join(right, "k", how="full"))) == 3


@pytest.mark.parametrize("theirs", [["1"], [1.0], [True], [MOMENT]])
def test_keys_that_cannot_be_aligned_are_refused(theirs):
    with pytest.raises(TypeError, match="cannot join key 'k' of type int64"):
        side("a", [1]).join(side("b", theirs), "k")


def test_names_of_keys_and_of_clashing_columns():
    left = side("a", [1, 0])
    joined = left.join(left, "k", 1, right_by="a")
    assert joined.collect().to_pydict() == {"k": [0, 1], "a": [1, 0], "k_right": [1, 0]}
    with pytest.raises(ValueError, match="two columns named 'k_right'"):
        joined.join(left, "a")


@pytest.mark.parametrize("unit", ["s", "ns"])
def test_durations_of_any_unit_join_and_combine(unit):
    dataset = fp.Dataset.from_table(pa.table({"k": pa.array([1000, 2000, 1000], pa.duration(unit))}), 2)
    counts = dataset.join(dataset, "k").combine_by_key("k", {"n": ("*", "count")}).collect()["n"]
    assert sorted(counts.to_pylist()) == [1, 4]
