import pytest

from tests.lineage.pipelines import SCHEMA, random_pipeline, rows_of


@pytest.mark.parametrize("seed", range(40))
def test_random_pipelines_give_the_rows_of_plain_pyarrow_in_the_same_order(seed, tmp_path):
    dataset, expected = random_pipeline(seed)
    parts = dataset.partitions(memory_limit=1 if seed % 4 == 0 else None, spill_dir=tmp_path)
    assert rows_of(parts) == rows_of(expected)
    assert all(part.schema == dataset.schema == SCHEMA for part in parts)
    assert dataset.num_partitions == len(parts)
    assert not list(tmp_path.iterdir())
    if dataset.partitioner is not None:
        for at, part in enumerate(parts):
            assert set(dataset.partitioner.assign(part.select(dataset.keys))) <= {at}
