"""Object stores and commits

moto's S3 on this machine, with 50 ms added to each request, and a table of 32 files. fastpart's write includes its
commit, and pyarrow's has none.
"""

import itertools
import os
import time

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

import fastpart as fp
from tests.io.stores import s3_server

FILES = 32
SIZES = [3200, 1_600_000]


@pytest.fixture(scope="module")
def s3(quick):
    with s3_server() as store:
        store.gate = lambda request, carry_out: time.sleep(0 if quick else 0.05) or carry_out()
        yield store


def table_of(rows):
    return pa.table({"id": np.arange(rows), "v": np.random.default_rng(0).random(rows)})


@pytest.mark.parametrize("rows", SIZES)
@pytest.mark.parametrize("contender", ["fastpart", "pyarrow"])
def test_write(race, s3, scaled, contender, rows):
    table, share = table_of(scaled(rows)), scaled(rows) // FILES

    def write():
        path = s3.new_folder()
        if contender == "fastpart":
            fp.write_buckets(table, path, "id", FILES, filesystem=s3.filesystem)
        else:
            ds.write_dataset(
                table,
                path,
                format="parquet",
                filesystem=s3.filesystem,
                max_rows_per_file=share,
                max_rows_per_group=share,
            )
        return path

    path = race(
        f"write {rows:,} rows to S3",
        contender,
        write,
        goal=None if contender == "fastpart" else 0.5,
        rounds=3,
    )
    written = ds.dataset(path, filesystem=s3.filesystem)
    assert len(written.files) == FILES and written.to_table().sort_by("id") == table


@pytest.mark.parametrize("rows", SIZES)
@pytest.mark.parametrize("job", ["read", "verify"])
@pytest.mark.parametrize("contender", ["fastpart", "pyarrow"])
def test_read(race, s3, scaled, contender, job, rows):
    path, filesystem = s3.new_folder(), s3.filesystem
    fp.write_buckets(table_of(scaled(rows)), path, "id", FILES, filesystem=filesystem)
    work = {
        "read": lambda: fp.Dataset.read(path, filesystem=filesystem).collect(),
        "verify": lambda: fp.verify_buckets(path, filesystem=filesystem),
        "pyarrow": lambda: pq.read_table(path, filesystem=filesystem),
    }[job if contender == "fastpart" else contender]
    found = race(
        f"{job} {rows:,} rows on S3", contender, work, goal=None if contender == "fastpart" else 1, rounds=3
    )
    assert found and found.num_rows == scaled(rows)


@pytest.mark.parametrize("folders", [0, 1000])
def test_append_to_many_files(race, tmp_path, quick, folders):
    options = {"by": "id", "num_buckets": 1, "partition_by": "day" if folders else None, "mode": "append"}
    (first,) = fp.write_buckets({"id": [1], "day": [0]}, tmp_path / "t", **options).files
    data, count = (tmp_path / "t" / first.name).read_bytes(), 200 if quick else 100_000
    for at, day in zip(range(1, count), itertools.cycle(range(folders or 1))):
        folder = tmp_path / "t" / (f"day={day}" if folders else "")
        folder.mkdir(exist_ok=True)
        (folder / f"part-{at}_00000.parquet").write_bytes(data)
    os.sync()
    case = f"append one row to 100,000 local files in {f'{folders:,} folders' if folders else 'one folder'}"
    done = race(
        case,
        "fastpart",
        lambda: fp.write_buckets({"id": [2], "day": [0]}, tmp_path / "t", **options),
        rounds=3,
    )
    race.note("the goal is under a second")
    assert pq.ParquetFile(tmp_path / "t" / done.files[0].name).read()["id"].to_pylist() == [2]
