"""GridPartitioner and PartitionIdPassthrough against Spark's classes."""

import numpy as np
import pyarrow as pa
import pytest

import fastpart as fp
from tests.conformance import forms
from tests.conformance.rules import assert_none, disagreement
from tests.oracle.keys import Case
from tests.oracle.recorded import load
from tests.oracle.spark_core import GRIDS, PASSED_IDS, ask_grids, grid_cells


@pytest.fixture(scope="module", params=["recorded", pytest.param("live", marks=pytest.mark.live)])
def answers(request):
    return ask_grids(request.getfixturevalue("jvm")) if request.param == "live" else load("spark-grids")


@pytest.mark.parametrize("grid", GRIDS, ids=str)
def test_grid(answers, grid):
    constructor, *sizes = grid
    partitioner = (fp.GridPartitioner if constructor == "grid" else fp.GridPartitioner.suggest)(*sizes)
    count, *ids = answers[str(grid)]
    i, j = grid_cells(*sizes[:2]).columns
    assert partitioner.num_partitions == count
    assert partitioner.assign(i, j).tolist() == ids
    assert partitioner.assign(i, j, np.arange(len(i))).tolist() == ids
    assert partitioner.assign(ids).tolist() == ids
    assert list(map(partitioner.get_partition, zip(i.to_pylist(), j.to_pylist(), strict=True))) == ids


def test_passthrough(answers):
    assert fp.PartitionIdPassthrough(200).assign(*PASSED_IDS.columns).tolist() == answers["passthrough"]


@pytest.mark.parametrize("type", [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)])
def test_every_integer_type_and_physical_form(type):
    ids = np.array(load("spark-grids")[str(("grid", 10, 7, 3, 2))][1:])
    cells = Case(tuple(column.cast(type) for column in grid_cells(10, 7).columns))
    subjects = [
        (fp.GridPartitioner(10, 7, 3, 2), cells),
        (fp.PartitionIdPassthrough(16), Case((pa.array(ids, type),))),
    ]
    found = {}
    for partitioner, case in subjects:
        for label, form in forms.FORMS.items():
            if made := forms.in_form(case, form, np.arange(len(ids))):
                rows, columns, types = made
                found[partitioner, label] = disagreement(partitioner.assign, columns, types, ids[rows])
    assert_none(found)
