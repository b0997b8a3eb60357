import json

import numpy as np
import pyarrow as pa
import pytest

import fastpart as fp


def test_moved_is_the_share_of_rows_that_the_first_partitioner_places_elsewhere():
    keys = np.random.default_rng(0).zipf(1.3, 700_000) % 100_000
    rules = [
        fp.KafkaPartitioner(12),
        fp.KafkaPartitioner(24),
        fp.SqlHashPartitioner(12),
        fp.KafkaPartitioner(12),
    ]
    stream = pa.table({"k": keys}).to_reader(50_000)  # It can be read only once.
    reports = fp.skew(stream, rules, "k")
    assert [report.partitioner for report in reports] == rules
    for report, rule in zip(reports, rules, strict=True):
        ids = rule.assign(keys)
        assert report.moved == pytest.approx(np.mean(ids != rules[0].assign(keys)), abs=1e-12)
        assert report.sizes.tolist() == np.bincount(ids, minlength=rule.num_partitions).tolist()
        assert json.loads(json.dumps(report.to_dict()))["moved"] == report.moved


def test_a_row_that_only_one_partitioner_places_has_moved():
    rules = [fp.KafkaPartitioner(1, unplaced=-1)] * 2 + [1]
    reports = fp.skew(["a", None, None, "b"], rules)
    assert [(report.moved, report.unplaced) for report in reports] == [(0, 2), (0, 2), (0.5, 0)]


@pytest.mark.parametrize("order", [1, -1])
def test_each_partitioner_reads_a_stated_type_in_its_own_way(order):
    rows = pa.table({"k": ["é", "oak", "fir", "ash"]})
    rules = [fp.HivePartitioner(64, version=1), fp.SqlHashPartitioner(64)][::order]
    for report, rule in zip(fp.skew(rows, rules, "k", types="varchar(9)"), rules, strict=True):
        ids = rule.assign(rows["k"], types="varchar(9)")
        assert report.sizes.tolist() == np.bincount(ids, minlength=64).tolist()


def test_no_rows_move_when_there_are_none():
    assert [report.moved for report in fp.skew(pa.array([], pa.int64()), [2, 3])] == [0, 0]
