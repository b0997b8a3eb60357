"""An option has one meaning, and is taken wherever it makes sense."""

import inspect
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import fastpart as fp

ROWS = pa.table({"k": range(100)})
DATASET = fp.Dataset.from_table(ROWS, 3)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("whole", [False, True])
def test_csv_options_come_whole_or_by_member(whole):
    Path("a.csv").write_bytes("Title\nk:v\né:1\n".encode("cp1252"))
    options = {"delimiter": ":", "encoding": "cp1252", "skip_rows": 1}
    options = {"csv": fp.CsvOptions(**options)} if whole else options
    assert fp.Dataset.read("a.csv", **options).collect().to_pydict() == {"k": ["é"], "v": ["1"]}
    assert fp.skew("a.csv", 2, "k", **options).sizes.sum() == 1
    assert fp.write_buckets("a.csv", "t", "k", 2, **options).num_rows == 1
    with pytest.raises(TypeError, match="'skip'"):
        fp.write_buckets(ROWS, "u", "k", 2, skip=1)


def test_a_count_stands_for_spark_sqls_partitioner():
    parts = list(fp.split(ROWS, fp.SqlHashPartitioner(5), "k"))
    assert list(fp.split(ROWS, 5, "k")) == list(fp.Shuffle(5, "k").write(ROWS)) == parts
    assert DATASET.partition_by(np.int64(5), "k").partitions() == parts
    assert fp.skew(ROWS, 5, "k").sizes.tolist() == list(map(len, parts))
    assert fp.ShuffleDependency(DATASET, 5, "k").partitioner == fp.SqlHashPartitioner(5)


@pytest.mark.parametrize(
    ("format", "codec", "ending"),
    [
        ("parquet", "zstd", ".parquet"),
        ("arrow", "lz4", ".arrow"),
        ("csv", "gzip", ".csv.gz"),
        ("csv", "bz2", ".csv.bz2"),
    ],
)
def test_a_dataset_writes_with_a_codec(format, codec, ending):
    for mode in ("error", "append"):
        DATASET.write("out", format=format, compression=codec, mode=mode)
    assert all(file.name.endswith(ending) for file in Path("out").iterdir())
    assert sorted(fp.Dataset.read("out", types={"k": "bigint"}).collect()["k"].to_pylist())[::2] == list(
        range(100)
    )
    with pytest.raises(ValueError, match="compression of csv"):
        DATASET.write("other", format="csv", compression="snappy")


def test_compact_takes_a_codec():
    DATASET.write("out")
    (merge,) = fp.compact("out", "merged", compression="gzip").merges
    assert pq.read_metadata(f"merged/{merge.output}").row_group(0).column(0).compression == "GZIP"


CALLS = {
    "collect": lambda **options: DATASET.repartition(2).collect(**options),
    "write": lambda **options: DATASET.write("out", **options),
    "write_buckets": lambda **options: fp.write_buckets(ROWS.to_reader(), "t", "k", 4, **options),
    "skew": lambda **options: fp.skew(DATASET.repartition(2), 4, "k", **options),
    "compact": lambda **options: DATASET.write("small") and fp.compact("small", "merged", **options),
}


@pytest.mark.parametrize("call", CALLS)
def test_every_step_of_progress_rises_to_one(call, tmp_path):
    steps = {}
    CALLS[call](
        memory_limit="1MB",
        spill_dir=tmp_path,
        progress=lambda step, share: steps.setdefault(step, []).append(share),
    )
    assert steps and all(
        shares == sorted(shares) and shares[-1] == pytest.approx(1) for shares in steps.values()
    )


@pytest.mark.parametrize("call", CALLS)
def test_a_missing_spill_folder_is_refused(call):
    with pytest.raises(ValueError, match="spill_dir 'nowhere' is not a folder"):
        CALLS[call](spill_dir="nowhere")


def test_the_default_partitions_do_not_depend_on_the_threads(set_threads):
    table = pa.table({"k": np.arange(600_000)})
    for threads in (1, 5):
        set_threads(threads)
        assert [fp.Dataset.from_table(rows).num_partitions for rows in (table, ROWS, ROWS[:0])] == [3, 1, 1]


def test_results_and_errors_have_public_types():
    done = fp.write_buckets(ROWS, "t", "k", 2)
    found = fp.verify_buckets("t", num_buckets=3)
    values = [
        done,
        done.files[0],
        found,
        found.problems[0],
        fp.compact("t", "u"),
        fp.skew(ROWS, 2),
        fp.split(ROWS, 2, "k"),
    ]
    assert all(getattr(fp, type(value).__name__) is type(value) for value in [*values, DATASET.stages()[0]])
    assert isinstance(done.layout, fp.Layout) and fp.io.CsvOptions is fp.CsvOptions


@pytest.mark.parametrize(
    "function",
    [
        fp.split,
        fp.skew,
        fp.write_buckets,
        fp.verify_buckets,
        fp.compact,
        fp.Shuffle,
        fp.Dataset.read,
        fp.Dataset.write,
    ],
)
def test_each_parameter_and_the_errors_are_documented(function):
    arguments, _, errors = function.__doc__.partition("Args:")[2].partition("Raises:")
    assert errors and not [
        name for name in inspect.signature(function).parameters if name not in f"self {arguments}"
    ]
