"""Small files that are read by one plan, and joined, give what each gives when it is read batch by batch."""

import datetime as dt
import os
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import fastpart as fp
from fastpart._runtime.budget import Budget
from fastpart.errors import FileChangedError
from fastpart.io.formats.parquet.format import ParquetFormat
from fastpart.io.formats.parquet.reader import SmallParquetReader
from fastpart.io.options import ReadOptions
from fastpart.io.scan.files import open_files
from fastpart.io.scan.reading import FragmentReader
from tests.io.scan.watching import watch_reads

DAYS, COUNT = 20, 2000
NUMBERS = np.arange(COUNT)
EVENTS = pa.table(
    {
        "user": pa.array(NUMBERS * 7 % 150, mask=NUMBERS % 97 == 0),
        "n": NUMBERS,
        "seen": pa.array(NUMBERS * 10**9, pa.timestamp("us", "UTC")),
        "kind": [f"k{number % 5}" for number in range(COUNT)],
        "tags": [[number] * (number % 3) for number in range(COUNT)],
        "price": [Decimal(number) / 100 for number in range(COUNT)],
        "day": [dt.date(2024, 1, 1 + number % DAYS) if number % DAYS else None for number in range(COUNT)],
    }
)
JOBS = {
    "all": lambda table: table.dataset().collect(),
    "some columns": lambda table: table.dataset().select(["kind", "day", "n", "seen"]).collect(),
    "folders only": lambda table: table.dataset().select("day").collect(),
    "filter": lambda table: table.dataset().filter(pc.field("n") > 1500).collect(),
    "sum": lambda table: table.dataset().combine_by_key("user", {"n": "sum", "seen": "max"}).collect(),
    "tight": lambda table: table.dataset().collect(memory_limit="64KB"),
    "lookup": lambda table: table.lookup([7, 14, None, 999]),
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def files():
    fp.write_buckets(EVENTS, "t", "user", 2, "user", partition_by="day")
    return sorted(Path("t").glob("*/*_00000.*.parquet"))


def rewrite(file, change=lambda rows: rows, **options):
    pq.write_table(change(pq.ParquetFile(file).read()), file, **options)


def give_files_other_forms(files):
    rewrite(files[2], lambda rows: rows.select(rows.column_names[::-1]))
    rewrite(files[4], lambda rows: rows.drop_columns("kind"))
    rewrite(files[6], lambda rows: rows.slice(0, 0))
    rewrite(files[7], row_group_size=9)
    for file in files[9:12]:
        rewrite(file, lambda rows: rows.set_column(1, "n", rows["n"].cast(pa.int32())))
    for file in files[13:16]:
        rewrite(file, use_deprecated_int96_timestamps=True, store_schema=False)


@pytest.mark.parametrize("are_alike", [True, False])
def test_every_job_gives_what_plain_reading_gives(files, monkeypatch, are_alike):
    if not are_alike:
        give_files_other_forms(files)
    reads = watch_reads(monkeypatch)
    joined = {name: job(fp.open_table("t")) for name, job in JOBS.items()}
    assert len(reads.small_files) > len(JOBS) * DAYS
    assert joined["all"].sort_by("n")["day"] == EVENTS["day"] or not are_alike
    monkeypatch.setattr(ParquetFormat, "make_small_file_reader", lambda *_: None)
    for name, job in JOBS.items():
        assert job(fp.open_table("t")).equals(joined[name], check_metadata=True), name


@pytest.mark.parametrize("job", ["sum", "lookup"])
def test_each_file_is_opened_once(files, monkeypatch, job):
    reads = watch_reads(monkeypatch)
    JOBS[job](fp.open_table("t"))
    assert len(reads.opened) == len(set(reads.opened)) >= DAYS


def test_a_sum_does_not_merge_and_gives_its_keys_in_order(files, caplog):
    caplog.set_level("DEBUG", "fastpart")
    rows = fp.Dataset.read("t").filter(pc.field("n") >= 0)
    parts = rows.combine_by_key("user", {"n": "sum"}).partitions()
    assert "are not merged" in caplog.text
    assert all(part == part.sort_by([("user", "ascending", "at_start")]) for part in parts)
    expected = EVENTS.group_by("user").aggregate([("n", "sum")]).rename_columns(["user", "n"])
    assert pa.concat_tables(parts).sort_by("user").to_pydict() == expected.sort_by("user").to_pydict()


@pytest.mark.parametrize("job", ["all", "sum"])
@pytest.mark.parametrize("position", [0, 5, -1])
@pytest.mark.parametrize("fault", ["holds a key", "is not sorted"])
def test_a_bad_row_names_its_file(files, job, position, fault):
    stranger = next(key for key in range(1000, 1100) if fp.SqlHashPartitioner(2).get_partition(key) == 1)

    def spoil(rows):
        keys = rows["user"].to_pylist()
        keys[-1] = stranger if fault == "holds a key" else None
        return rows.set_column(0, "user", pa.array(keys, pa.int64()))

    for file in files:  # All are written alike, so that the bad one is read with the others.
        rewrite(file, spoil if file == files[position] else lambda rows: rows)
    with pytest.raises(fp.BrokenTableError, match=f"{files[position]}.* {fault}"):
        JOBS[job](fp.open_table("t"))


def test_a_damaged_or_missing_file_is_named(files):
    table = fp.open_table("t")
    files[5].write_bytes(files[5].read_bytes()[:-9])
    with pytest.raises(ValueError, match=f"cannot read .*{files[5]} as Parquet"):
        JOBS["sum"](table)
    files[5].unlink()
    with pytest.raises(FileChangedError, match=str(files[5])):
        JOBS["sum"](table)


@pytest.mark.parametrize("position", [0, 3])
def test_a_file_that_is_rewritten_while_it_is_read_is_noticed(files, monkeypatch, position):
    read = SmallParquetReader.read

    def read_and_touch(self, stream, *arguments):
        if os.path.samestat(os.fstat(stream.fileno()), files[position].stat()):
            os.utime(files[position], ns=(0, 0))
        return read(self, stream, *arguments)

    monkeypatch.setattr(SmallParquetReader, "read", read_and_touch)
    with pytest.raises(FileChangedError, match=str(files[position])):
        JOBS["sum"](fp.open_table("t"))


def test_a_file_that_has_changed_since_it_was_opened_is_noticed(files):
    rows = fp.Dataset.read([str(file) for file in files], 1)
    os.utime(files[3], ns=(0, 0))
    with pytest.raises(FileChangedError, match=str(files[3])):
        rows.collect()


def test_a_refused_value_names_its_file_and_row():
    for index in range(4):
        pq.write_table(pa.table({"n": [1, 2, 2**40 if index == 2 else 3]}), f"{index}.parquet")
    with pytest.raises(ValueError, match=r"2\.parquet.*row 2"):
        fp.Dataset.read("*.parquet", 1, types={"n": "int"}).collect()


def test_small_files_that_decode_to_much_come_in_small_batches():
    text = np.random.default_rng(0).bytes(10_000).hex()
    for index in range(3):
        pq.write_table(pa.table({"text": [text] * 500}), f"{index}.parquet")
    budget = Budget(limit=2 << 20, threads=1)
    reader = FragmentReader(None, (), budget, None)
    parts = reader.read_files([[file] for file in open_files("*.parquet", ReadOptions()).files])
    sizes = [batch.nbytes for part in parts for batch in part.batches]
    assert sum(sizes) > 1500 * len(text) and max(sizes) < 5 * budget.batch_bytes
