import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from click.testing import CliRunner

import fastpart as fp
from fastpart.cli import cli

KEYS = np.r_[np.zeros(500_000, np.int64), np.arange(1, 50_000)]


def test_a_salt_stays_near_the_count():
    report = fp.skew(KEYS, 200)
    assert report.advice.salt <= 256 and report.advice.imbalance < report.imbalance / 10


def test_null_keys_are_set_aside():
    advice = fp.skew(pa.array(KEYS, mask=KEYS == 0), 16).advice
    assert advice.without_nulls and advice.salt is None and "null key" in str(advice)
    assert advice.sizes.tolist() == fp.skew(KEYS[KEYS > 0], 16).sizes.tolist()


def test_one_pass_compares_counts(tmp_path):
    reports = fp.skew(iter([pa.table({"k": KEYS})]), [4, fp.HashPartitioner(7), 64], "k")
    alone = [fp.skew(pa.table({"k": KEYS}), rule, "k") for rule in (4, fp.HashPartitioner(7), 64)]
    assert [each.to_dict() | {"moved": 0} for each in reports] == [each.to_dict() for each in alone]
    pq.write_table(pa.table({"k": KEYS}), tmp_path / "in.parquet")
    printed = CliRunner().invoke(
        cli, ["skew", str(tmp_path / "in.parquet"), "--by", "k", "-n", "4,64", "--json"]
    )
    assert [each["sizes"] for each in json.loads(printed.stdout)] == [
        each.sizes.tolist() for each in alone[::2]
    ]
