"""The forms that locations and sizes come in, bad input, and the plan as a value."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastpart as fp
from tests.grouping.layouts import Layout, named
from tests.oracle.spark_grouping import flatten

MATRIX = Layout(hosts=9, unlocated=0.2).matrix(60)
MATRIX[::7, 1] = -1
NAMES = named(MATRIX)
WITH_NULLS = [[None, *hosts] if hosts else None for hosts in NAMES]
FORMS = {
    "tuples": lambda: tuple(map(tuple, NAMES)),
    "generators": lambda: (iter(hosts) for hosts in NAMES),
    "nulls": lambda: WITH_NULLS,
    "arrays of names": lambda: [np.array(hosts) for hosts in NAMES],
    "lists of numbers": MATRIX.tolist,
    "matrix": lambda: MATRIX,
    "int8": lambda: MATRIX.astype(np.int8),
    "big-endian columns": lambda: np.asfortranarray(MATRIX, ">i8"),
    "masked": lambda: np.ma.masked_equal(MATRIX.astype(np.uint8), 255),
    "arrow": lambda: pa.array(NAMES),
    "arrow nulls": lambda: pa.array(WITH_NULLS),
    "arrow sliced": lambda: pa.array([["x1", "y2"], *NAMES])[1:],
    "arrow chunked": lambda: pa.chunked_array([NAMES[:7], [], NAMES[7:]], pa.list_(pa.string())),
    "arrow large": lambda: pa.array(NAMES, pa.large_list(pa.large_string())),
    "arrow view": lambda: pa.array(NAMES, pa.list_view(pa.string_view())),
    "arrow dictionary": lambda: pa.array(WITH_NULLS, pa.list_(pa.dictionary(pa.int8(), pa.string()))),
    "arrow numbers": lambda: pa.array(MATRIX.tolist(), pa.list_(pa.int16(), 3)),
    "pandas": lambda: pd.Series(NAMES),
    "polars": lambda: pl.Series(NAMES),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_locations_gives_the_same_plan(form):
    assert flatten(fp.coalesce(FORMS[form](), 12)) == flatten(fp.coalesce(NAMES, 12))
    assert flatten(fp.balance(range(60), 12, FORMS[form]())) == flatten(fp.balance(range(60), 12, NAMES))


@given(st.lists(st.lists(st.text("ab\0é", max_size=20), max_size=3), max_size=30))
def test_arrow_tells_names_apart_as_python_does(locations):
    assert fp.coalesce(pa.array(locations, pa.list_(pa.string())), 30) == fp.coalesce(locations, 30)


def test_very_many_names():
    locations = [[f"host-{parent % 9000}"] for parent in range(20_000)]
    assert fp.coalesce(pa.array(locations), 9000) == fp.coalesce(locations, 9000)


def test_hosts_keep_their_numbers():
    assert fp.coalesce(np.array([[2**63], [7]], np.uint64), 2).hosts == [2**63, 7]
    assert fp.coalesce(np.array([[-(2**40), 3], [7, 3]]), 2).hosts == [3, 7]


@pytest.mark.parametrize("column", [list, np.array, pa.array, pd.Series])
def test_a_bare_name_is_one_host(column):
    assert fp.coalesce(column(["left", "right", "left"]), 2).hosts == ["left", "right"]


@pytest.mark.parametrize("column", [tuple, iter, np.array, np.float32, pa.array, pd.Series, pl.Series])
def test_forms_of_sizes(column):
    assert fp.balance(column([5, 1, 4, 2]), 2).groups == [[0, 1], [2, 3]]


def test_no_parents_give_an_empty_plan():
    plans = [
        fp.coalesce(0, 3),
        fp.coalesce([], 3),
        fp.coalesce(np.empty((0, 3), int), 3),
        fp.coalesce(pa.chunked_array([], pa.list_(pa.string())), 3),
        fp.coalesce_adaptive([]),
        fp.balance([], 3, []),
        fp.balance([], target_size=1, keep_order=True),
    ]
    for plan in plans:
        assert (plan.groups, plan.hosts, plan.assignment.tolist(), plan.sizes.tolist()) == ([], [], [], [])
        assert (plan.imbalance, plan.locality, repr(plan)) == (1.0, 1.0, "<Plan: no parents>")


def damaged(list_offsets, text_offsets):
    def buffer(offsets):
        return pa.py_buffer(np.array(offsets, np.int32))

    texts = pa.Array.from_buffers(pa.string(), 2, [None, buffer(text_offsets), pa.py_buffer(b"ab")])
    return pa.Array.from_buffers(pa.list_(pa.string()), 2, [None, buffer(list_offsets)], children=[texts])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: fp.coalesce(5, 0), ValueError, "number of groups must be between 1"),
        (lambda: fp.coalesce(-1, 2), ValueError, "number of parents"),
        (lambda: fp.coalesce(2**40, 2), ValueError, "number of parents"),
        (lambda: fp.coalesce(5.0, 2), TypeError, "number of parents must be an integer"),
        (lambda: fp.coalesce(5, 2, balance_slack=1.1), ValueError, "balance_slack must be between 0 and 1"),
        (lambda: fp.coalesce(5, 2, balance_slack=-0.1), ValueError, "balance_slack"),
        (lambda: fp.coalesce(5, 2, balance_slack=np.nan), ValueError, "balance_slack"),
        (lambda: fp.coalesce(5, 2, balance_slack="0.1"), TypeError, "balance_slack must be a number"),
        (lambda: fp.coalesce("abc", 2), TypeError, "lists of host names"),
        (lambda: fp.coalesce({0: ["a"]}, 2), TypeError, "got dict"),
        (lambda: fp.coalesce(pa.table({"a": [1]}), 2), TypeError, "got a table"),
        (lambda: fp.coalesce([10, 20], 2), TypeError, "parent 0 has 10"),
        (lambda: fp.coalesce([["a"], {"a", "b"}], 2), TypeError, "in order, but parent 1"),
        (lambda: fp.coalesce([[["a"]]], 2), TypeError, "parent 0 has"),
        (lambda: fp.coalesce(pa.array([[["a"]]]), 2), TypeError, "type list"),
        (lambda: fp.coalesce(np.ones((2, 2)), 2), TypeError, "whole number, got 1.0"),
        (lambda: fp.coalesce([["executor_a"]], 2), ValueError, "has no id"),
        (lambda: fp.coalesce(damaged([0, 9, 2], [0, 1, 2]), 2), ValueError, "damaged"),
        (lambda: fp.coalesce(damaged([0, 1, 2], [0, 9, 2]), 2), ValueError, "[Oo]ffset"),
        (lambda: fp.balance([1], 0), ValueError, "number of groups"),
        (lambda: fp.balance([1]), ValueError, "either the number of groups or target_size"),
        (lambda: fp.balance([1], 1, target_size=1), ValueError, "not both"),
        (lambda: fp.balance([1], target_size=0), ValueError, "target_size"),
        (lambda: fp.balance([1], target_size=np.nan), ValueError, "target_size"),
        (lambda: fp.balance([1], 1, tolerance=-1), ValueError, "tolerance"),
        (lambda: fp.balance([1, -2], 1), ValueError, "parent 1 has -2"),
        (lambda: fp.balance([1, np.nan], 1), ValueError, "parent 1 has nan"),
        (lambda: fp.balance([1, None], 1), ValueError, "parent 1 has nan"),
        (lambda: fp.balance(pa.array([1, None]), 1), ValueError, "parent 1 has nan"),
        (lambda: fp.balance(np.ma.masked_equal([1, 2], 2), 1), ValueError, "parent 1 has nan"),
        (lambda: fp.balance([np.inf], 1), ValueError, "parent 0 has inf"),
        (lambda: fp.balance([2**61] * 4, 1), ValueError, "add up to less than"),
        (lambda: fp.balance(["1"], 1), TypeError, "sizes must be numbers"),
        (lambda: fp.balance(7, 1), TypeError, "one number for each parent, got int"),
        (lambda: fp.balance([[1, 2]], 1), TypeError, "shape"),
        (lambda: fp.balance([1, 2], 1, [["a"]]), ValueError, "2 sizes, 1 locations"),
        (lambda: fp.coalesce(3, 1).weigh([1]), ValueError, "1 sizes, but the plan has 3 parents"),
        (lambda: fp.coalesce_adaptive([[1, 2], [3, -4]]), ValueError, "parent 1 has -4"),
        (lambda: fp.coalesce_adaptive([[1, 2], [3]]), ValueError, "one number for each parent"),
        (lambda: fp.coalesce_adaptive([1.5]), ValueError, "whole bytes"),
        (lambda: fp.coalesce_adaptive([1], advisory_size=0), ValueError, "advisory_size"),
        (lambda: fp.coalesce_adaptive([1], min_size=-1), ValueError, "min_size"),
        (lambda: fp.coalesce_adaptive([1], min_partitions=0), ValueError, "min_partitions"),
        (lambda: fp.round_robin(-1, 2), ValueError, "num_rows"),
        (lambda: fp.round_robin(1, 0), ValueError, "number of partitions"),
        (lambda: fp.round_robin(1, 2, source=-1), ValueError, "source"),
        (lambda: fp.round_robin(1, 2, batch=0), ValueError, "batch"),
        (lambda: fp.round_robin(1, 2, spark="2.4"), ValueError, "spark must be one of"),
    ],
)
def test_bad_input_names_its_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_plan_is_a_frozen_value():
    sizes = np.array([4, 1, 3, 2])
    plan = fp.balance(sizes, 2, [["a"], ["b"], ["b"], []])
    sizes[:] = 0
    copy = pickle.loads(pickle.dumps(plan))
    assert copy == plan != fp.balance([4, 1, 3, 2], 2)
    assert hash(copy) == hash(plan)
    assert repr(copy) == "<Plan: 4 parents in 2 groups of size 5, imbalance 1.000, 87.5% local>"
    with pytest.raises(AttributeError):
        plan.groups = []
    with pytest.raises(ValueError, match="read-only"):
        plan.assignment[0] = 1


def test_weighing_changes_the_measures_only():
    plan = fp.coalesce([["a"], ["b"], ["a"], []], 1)
    assert repr(plan) == "<Plan: 4 parents in 1 group of 4 parents, imbalance 1.000, 66.7% local>"
    weighed = plan.weigh([1, 8, 1, 90])
    assert (weighed, weighed.sizes.tolist(), weighed.locality) == (plan, [100], 0.2)
