import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest

import fastpart as fp
from fastpart.skewness import bucket_count
from tests.buckets.iceberg_tables import new_table

TARGET = 256 << 10


def make_rows(keys):
    random = np.random.default_rng(0)
    kinds = pa.array(["a rather long word that compresses well", "another"])
    return pa.table(
        {"k": keys, "score": random.random(len(keys)), "kind": kinds.take(random.integers(0, 2, len(keys)))}
    )


def write_and_measure(rows, folder, count, **options):
    """Return the real size of each bucket."""
    written = fp.write_buckets(rows, folder, "k", count, **options)
    sizes = [(folder / file.name).stat().st_size for file in written.files]
    return np.bincount([file.bucket for file in written.files], sizes)


@pytest.mark.parametrize("sample_bytes", [16 << 20, 1 << 20])
@pytest.mark.parametrize("scheme", ["spark-sql", "hive-v2"])
def test_real_buckets_are_near_the_target(tmp_path, monkeypatch, scheme, sample_bytes):
    monkeypatch.setattr(bucket_count, "SAMPLE_BYTES", sample_bytes)
    rows = make_rows(np.random.default_rng(1).integers(0, 20_000, 200_000))
    report = fp.skew(rows.to_reader(30_000), scheme, "k", target_size=TARGET, spill_dir=tmp_path)
    assert list(tmp_path.iterdir()) == []
    advice = report.buckets
    sizes = write_and_measure(rows, tmp_path / "t", advice.num_buckets, scheme=scheme)
    assert 0.7 * TARGET < sizes.max() < 1.1 * TARGET
    assert advice.stored_size == pytest.approx(sizes.sum(), rel=0.15)
    assert report.sizes.tolist() == np.bincount(report.partitioner.assign(rows["k"])).tolist()


def test_an_iceberg_table_is_sized_with_its_own_encoding(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = pa.table({"k": np.arange(20_000), "row": np.arange(20_000)})
    advice = fp.skew(rows, "iceberg", "k", target_size=TARGET).buckets
    written = fp.write_buckets(rows, new_table("k", rows, advice.num_buckets, "t"))
    assert advice.stored_size == pytest.approx(written.size, rel=0.1)


def test_skew_raises_the_count():
    even = np.arange(200_000)
    skewed = np.where(even % 10 == 0, -1, even)
    counts = [
        fp.skew(make_rows(keys), by="k", target_size=TARGET).buckets.num_buckets for keys in (even, skewed)
    ]
    assert counts[1] > 1.5 * counts[0]


def test_a_key_that_no_count_can_fit_is_named():
    keys = np.where(np.arange(200_000) % 2, 7, np.arange(200_000))
    advice = fp.skew(make_rows(keys), by="k", target_size=TARGET).buckets
    assert [hot.key for hot in advice.oversized_keys] == [7]
    assert advice.num_buckets < 30 and "No count can meet the target" in str(advice)


@pytest.mark.parametrize("infer_types", [False, True])
def test_csv_is_sized_with_the_types_that_a_write_gives_it(tmp_path, infer_types):
    source, options = tmp_path / "rows.csv", {"types": {"k": "bigint"}, "infer_types": infer_types}
    pyarrow.csv.write_csv(make_rows(np.arange(30_000)), source)
    advice = fp.skew(source, by="k", target_size=TARGET, **options).buckets
    sizes = write_and_measure(source, tmp_path / "t", advice.num_buckets, **options)
    assert advice.stored_size == pytest.approx(sizes.sum(), rel=0.05)


@pytest.mark.parametrize("num_rows", [0, 1])
def test_few_rows_get_one_bucket(num_rows):
    report = fp.skew(make_rows(np.arange(num_rows)), by="k", target_size="128MB")
    assert report.buckets.num_buckets == 1 and "1 bucket " in report.to_text()


@pytest.mark.parametrize(
    ("partitioner", "target_size", "message"),
    [
        ("range", "1MB", "one of spark-sql, hive-v1, hive-v2, iceberg;"),
        (fp.KafkaPartitioner(2), "1MB", "the scheme must be"),
        (None, 100, "target_size"),
        (None, "large", "target_size"),
    ],
)
def test_bad_arguments(partitioner, target_size, message):
    with pytest.raises(ValueError, match=message):
        fp.skew([1, 2], partitioner, target_size=target_size)
