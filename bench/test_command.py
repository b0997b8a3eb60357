"""The cases of `fastpart bench`

These are the cases that an installed fastpart runs, on 2 million made-up rows. In assign, split and the bucket write, the
peers use their own hashes.
"""

import shutil

import pytest

from fastpart.bench.cases import FASTPART, KEY_CASES, NIGHTLY_CASES
from fastpart.bench.inputs import write_made_up

TRIALS = [
    pytest.param(case, contender, id=f"{case.name}-{contender}")
    for case in KEY_CASES + NIGHTLY_CASES
    for contender in (FASTPART, *case.peers)
]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory, scaled):
    folder = tmp_path_factory.mktemp("command")
    yield write_made_up(folder, scaled(2_000_000))
    shutil.rmtree(folder)


@pytest.mark.parametrize(("case", "contender"), TRIALS)
def test_case(race, inputs, case, contender):
    trial = case.prepare(inputs, contender)
    trial.check(race(f"`fastpart bench`, {case.name}", contender, trial.work, rounds=3, setup=trial.setup))
