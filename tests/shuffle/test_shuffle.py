import copy
import errno
import gc
import os
import pickle
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import polars as pl
import psutil
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastpart as fp
from fastpart.shuffle import serializers
from fastpart.shuffle.spill import external_sort, runs
from tests.shuffle.columns import every_type, sql_sorted

P = fp.SqlHashPartitioner(4)


def numbered(rows, keys=1000, seed=0):
    key = pa.array(np.random.default_rng(seed).integers(0, keys, rows))
    return pa.table({"key": key, "row": np.arange(rows), "text": key.cast(pa.string())})


def assert_same_as_split(shuffle, table, partitioner, sort_by=None):
    expected = fp.split(table, partitioner, "key", sort_by=sort_by)
    assert shuffle.sizes.tolist() == expected.sizes.tolist()
    assert all(part == wanted for part, wanted in zip(shuffle, expected, strict=True))


@given(
    rows=st.integers(0, 12_000),
    keys=st.sampled_from([1, 7, 10**6]),
    count=st.sampled_from([1, 3, 300]),
    limit=st.sampled_from([1, "200KB", "1MB", None]),
    threads=st.integers(1, 3),
    sort_by=st.sampled_from([None, "key", [("text", "descending")]]),
    serializer=st.sampled_from(["arrow", "lz4", "zstd"]),
    writes=st.lists(st.tuples(st.floats(0, 1), st.integers(0, 3)), max_size=12),
)
def test_rows_come_by_source_then_as_written(
    monkeypatch, set_threads, rows, keys, count, limit, threads, sort_by, serializer, writes
):
    monkeypatch.setattr(runs, "MAX_RUNS", 8)
    monkeypatch.setattr(runs, "MAX_REREADS", rows % 2 * 99)  # Odd counts never merge their runs.
    monkeypatch.setattr(external_sort, "FAN_IN", 3)
    set_threads(threads)
    table, partitioner = numbered(rows, keys), fp.SqlHashPartitioner(count)
    cuts = [0, *sorted(int(cut * rows) for cut, _ in writes), rows]
    pieces = [(source, table[cuts[at] : cuts[at + 1]]) for at, (_, source) in enumerate([(0, 2), *writes])]
    with fp.Shuffle(
        partitioner, "key", sort_by=sort_by, memory_limit=limit, serializer=serializer
    ) as shuffle:
        for source, piece in pieces:
            shuffle.write(piece if source % 2 else piece.to_reader(300), source=source)
        by_source = pa.concat_tables(piece for _, piece in sorted(pieces, key=lambda each: each[0]))
        assert_same_as_split(shuffle, by_source, partitioner, sort_by)
        assert shuffle.stats.rows_spilled in ({0} if limit is None else {rows} if limit == 1 else {0, rows})


@pytest.mark.parametrize("limit", ["1MB", None])
@pytest.mark.parametrize("count", [2, 100])
def test_threads_write_at_once_and_read_again(limit, count):
    table, partitioner = numbered(40_000), fp.SqlHashPartitioner(count)
    expected = fp.split(table, partitioner, "key", sort_by=[("key", "descending")])
    with (
        fp.Shuffle(partitioner, "key", key_ordering="descending", memory_limit=limit) as shuffle,
        ThreadPoolExecutor(4) as pool,
    ):
        list(
            pool.map(
                lambda at: shuffle.write(table.slice(at * 4000, 4000).to_batches(500), source=at),
                range(9, -1, -1),
            )
        )
        assert all(pool.map(lambda at: shuffle.read(at).read_all() == expected[at], [*range(count)] * 2))


@pytest.mark.parametrize(
    ("count", "sort_by"), [(1, []), (1, [("string", "ascending")]), (9, [("int8", "ascending")])]
)
def test_any_arrow_type_survives_a_spill(count, sort_by):
    tables = [every_type(150, seed).slice(5) for seed in range(3)]
    rows, partitioner = pa.concat_tables(tables).to_pylist(), fp.SqlHashPartitioner(count)
    ids = partitioner.assign([row["int64"] for row in rows])
    with fp.Shuffle(partitioner, "int64", sort_by=sort_by, memory_limit=1) as shuffle:
        for at, part in enumerate(shuffle.write(tables)):
            part.validate(full=True)
            assert part.schema.equals(tables[0].schema, check_metadata=True)
            assert part.to_pylist() == sql_sorted([rows[row] for row in np.flatnonzero(ids == at)], sort_by)


@pytest.mark.parametrize("form", ["view", "dictionary", "list view", "struct"])
def test_slices_do_not_spill_the_data_that_they_share(form):
    text = pa.array([f"{at:050}" for at in range(10_000)])
    column = {
        "view": lambda: text.cast(pa.string_view()),
        "dictionary": text.dictionary_encode,
        "list view": lambda: pa.ListViewArray.from_arrays(range(10_000), [1] * 10_000, text),
        "struct": lambda: pa.StructArray.from_arrays([text.cast(pa.string_view())], ["a"]),
    }[form]()
    table = pa.table({"key": range(10_000), "value": column})
    with fp.Shuffle(P, "key", memory_limit="1MB") as shuffle:
        part = shuffle.write(table.to_batches(500))[2]
        assert part.to_pylist() == fp.split(table, P, "key")[2].to_pylist()
        assert 0 < shuffle.stats.bytes_spilled < 2 * text.nbytes


def test_ten_thousand_partitions_keep_one_private_file_open(tmp_path):
    table, partitioner = numbered(60_000, 10**9), fp.SqlHashPartitioner(10_000)
    before = psutil.Process().num_fds()
    with fp.Shuffle(partitioner, "key", memory_limit="2MB", spill_dir=tmp_path) as shuffle:
        assert_same_as_split(shuffle.write(table), table, partitioner)
        (folder,) = tmp_path.iterdir()
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700
        assert psutil.Process().num_fds() <= before + 1
        stats = shuffle.stats
    assert (stats.rows_in, stats.rows_shuffled, stats.rows_spilled) == (60_000,) * 3
    assert stats.spills > 3
    assert stats.bytes_shuffled == pytest.approx(table.nbytes, rel=0.01)
    assert stats.bytes_spilled > stats.bytes_shuffled
    assert not list(tmp_path.iterdir())


def test_a_stream_may_reuse_its_memory():
    def refilled():
        keys = np.empty(10, np.int64)
        for value in range(5):
            keys[:] = value
            yield pa.record_batch({"key": keys})

    parts = fp.Shuffle(fp.HashPartitioner(5), "key").write(refilled())
    assert [part["key"].to_pylist() for part in parts] == [[value] * 10 for value in range(5)]


@pytest.mark.parametrize(
    "make", [pd.DataFrame, pl.DataFrame, lambda data: pl.DataFrame(data).to_arrow().to_reader()]
)
def test_frames_and_streams(make):
    shuffle = fp.Shuffle(fp.HashPartitioner(2), "KEY").write(make({"key": [1, 2, 3], "text": list("abc")}))
    assert shuffle[-1].to_pydict() == {"key": [1, 3], "text": ["a", "c"]}


def test_a_pandas_index_is_a_column_only_if_it_has_a_name():
    frame = pd.DataFrame({"key": [1, 2, 3, 4], "value": [5, 6, 7, 8]})
    assert fp.Shuffle(P, "key").write([frame, frame.iloc[[3, 0, 1]]]).schema.names == ["key", "value"]
    assert fp.Shuffle(P, "key").write(frame.set_index("key")).schema.names == ["value", "key"]


@pytest.mark.parametrize(("count", "merges"), [(1, False), (300, True)])
def test_many_spills_are_merged_only_where_that_saves_reading(monkeypatch, count, merges):
    merged, calls = runs.Runs._merge, []
    monkeypatch.setattr(runs.Runs, "_merge", lambda *given: calls.append(1) or merged(*given))
    table, partitioner = numbered(24_000), fp.SqlHashPartitioner(count)
    table = table.set_column(0, "key", [np.where(np.arange(24_000) % 3, table["key"], 0)])
    with fp.Shuffle(partitioner, "key", memory_limit=1) as shuffle:
        for source in reversed(range(80)):
            shuffle.write(table.slice(300 * source, 300), source=source)
        assert_same_as_split(shuffle, table, partitioner)
    assert bool(calls) == merges


def test_sources_that_take_turns_cost_no_extra_reads(monkeypatch):
    table, loads, reads = numbered(12_000, keys=1), serializers.ArrowSerializer.loads, []
    monkeypatch.setattr(serializers.ArrowSerializer, "loads", lambda *given: reads.append(1) or loads(*given))
    with fp.Shuffle(fp.HashPartitioner(1), "key", memory_limit="1MB") as shuffle:
        for at, batch in enumerate(table.to_batches(20)):
            shuffle.write(batch, source=at % 60)
        part = shuffle[0]
    assert part["row"].to_pylist() == sorted(range(12_000), key=lambda row: row // 20 % 60)
    assert 0 < len(reads) < 100
    assert part.get_total_buffer_size() < 2 * table.nbytes


def test_pandas_floats_that_were_integers_are_refused():
    with pytest.raises((TypeError, ValueError), match="types="):
        fp.Shuffle(P, "key").write(pd.DataFrame({"key": [1, None]}))


def test_no_rows():
    table = numbered(0)
    assert list(fp.Shuffle(P, "key", schema=table.schema)) == [table] * 4
    assert list(fp.Shuffle(P, "key").write(table.to_reader())) == [table] * 4
    assert [part.num_rows for part in fp.Shuffle(P, "key").write([])] == [0] * 4


def test_ready_ids_and_rows_with_no_place():
    table = pa.table({"key": [34, None, 34]})
    shuffle = fp.Shuffle(fp.IcebergPartitioner(16, unplaced=-1), "key")
    shuffle.write(table).write(table, ids=[0, -1, 1]).write(table.to_reader(), ids=2)
    assert shuffle.sizes.tolist() == [1, 1, 3, 2] + [0] * 12 + [2]
    for ids, message in [(4, "outside 0..3"), (-1, "outside"), ([0, 1], "2 ids for 3"), (0.5, "integers")]:
        with pytest.raises((TypeError, ValueError), match=message):
            fp.Shuffle(P).write(table, ids=ids)


class Pickling:
    def dumps(self, batch):
        return pickle.dumps(batch.to_pydict())

    def loads(self, data, schema):
        return pa.RecordBatch.from_pydict(pickle.loads(data), schema)


def test_the_users_serializer():
    table = numbered(3000)
    assert_same_as_split(fp.Shuffle(P, "key", serializer=Pickling(), memory_limit=1).write(table), table, P)

    class Lossy(Pickling):
        def dumps(self, batch):
            return super().dumps(batch[1:])

    with pytest.raises(ValueError, match="the serializer was given"):
        fp.Shuffle(P, "key", serializer=Lossy(), memory_limit=1).write(table)[0]


def test_compression_shrinks_the_spill():
    table = numbered(20_000, keys=3)
    plain, *packed = (
        fp.Shuffle(P, "key", serializer=name, memory_limit="1MB").write(table).finish().stats.bytes_spilled
        for name in ("arrow", "lz4", "zstd")
    )
    assert all(0 < size < 0.6 * plain for size in packed)


@pytest.mark.parametrize("combine", [False, True])
def test_the_two_sides_can_run_apart(combine):
    table = numbered(5000, 50)
    options = {"schema": table.schema, "aggregator": {"row": "mean"}, "map_side_combine": combine}
    whole = fp.Shuffle(P, "key", **options).write(table)
    reducers = [copy.copy(whole) for _ in range(4)]
    for source, batch in enumerate(table.to_batches(999)):
        mapper = pickle.loads(pickle.dumps(whole))
        block, ids = mapper.map_side(batch)
        for at, part in enumerate(fp.split(block, fp.PartitionIdPassthrough(4), [ids])):
            for sent in map(mapper.serializer.dumps, part.to_batches()):
                reducers[at].write_block(mapper.serializer.loads(sent, whole.block_schema), at, source=source)
    assert [reducer[at] for at, reducer in enumerate(reducers)] == list(whole)


@pytest.mark.parametrize("kind", [pa.int32(), pa.float64()])
def test_batches_of_unlike_schemas_are_an_error(kind):
    shuffle = fp.Shuffle(P, "key").write(pa.table({"key": [1]}))
    with pytest.raises(TypeError, match=f"'key' is int64 .* but {kind}"):
        shuffle.write(pa.table({"key": pa.array([1], kind)}))
    with pytest.raises(TypeError, match="'key' is int64"):
        shuffle[0]


@pytest.mark.parametrize("options", [{}, {"aggregator": {}, "map_side_combine": True}])
def test_a_refused_key_is_numbered_within_its_write(options):
    table = pa.table({"key": [1] * 30_000 + [None]})
    with pytest.raises(ValueError, match="'key', row 30000"):
        fp.Shuffle(fp.IcebergPartitioner(4), "key", memory_limit="1MB", **options).write(table.to_reader(700))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"map_side_combine": True}, "needs an aggregator"),
        ({"key_ordering": "up"}, "key_ordering must be"),
        ({"key_ordering": "ascending", "sort_by": "row"}, "not both"),
        ({"key_ordering": "ascending", "by": None}, "need key columns"),
        ({"by": "nope"}, "no column 'nope'"),
        ({"sort_by": "nope"}, "no column 'nope'"),
        ({"serializer": "snappy"}, "serializer must be"),
        ({"serializer": pickle.dumps}, "serializer must be"),
        ({"memory_limit": "lots"}, "memory_limit must be"),
        ({"spill_dir": "no/such/folder"}, "not a folder"),
        ({"aggregator": {"row": "median"}}, "must be one of 'sum'"),
        ({"aggregator": {"text": "sum"}}, "cannot take the sum of column 'text'"),
        ({"aggregator": {"key": "max"}}, "two columns named 'key'"),
    ],
)
def test_bad_settings_fail_before_any_row(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fp.Shuffle(P, **{"by": "key", "schema": numbered(0).schema} | options)


def test_use_out_of_turn():
    shuffle = fp.Shuffle(P, "key").write(numbered(50))
    part = shuffle[0]
    with pytest.raises(ValueError, match="takes no more rows"):
        shuffle.write(numbered(1))
    with pytest.raises(IndexError, match="no partition 4"):
        shuffle.read(4)
    shuffle.close()
    with pytest.raises(ValueError, match="closed"):
        shuffle[0]
    assert part == fp.split(numbered(50), P, "key")[0]


@pytest.fixture
def leaves_nothing(tmp_path):
    """Return a spill folder, and check afterwards that no file, descriptor or thread is left."""
    gc.collect()
    descriptors = psutil.Process().num_fds()
    threads = set(threading.enumerate())
    yield tmp_path
    assert not list(tmp_path.iterdir())
    assert psutil.Process().num_fds() <= descriptors
    assert all(thread.name.startswith("fastpart-") for thread in set(threading.enumerate()) - threads)


@pytest.mark.parametrize("failure", [KeyboardInterrupt, ZeroDivisionError])
def test_a_failing_stream_leaves_nothing(leaves_nothing, failure):
    def stream():
        yield numbered(20_000)
        assert list(leaves_nothing.iterdir())
        raise failure

    shuffle = fp.Shuffle(P, "key", memory_limit=1, spill_dir=leaves_nothing)
    with pytest.raises(failure):
        shuffle.write(stream())
    assert not list(leaves_nothing.iterdir())


@pytest.mark.parametrize("step", ["writing", "sorting"])
def test_a_full_disk_leaves_nothing(leaves_nothing, monkeypatch, step):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    shuffle = fp.Shuffle(P, "key", sort_by="row", memory_limit=1, spill_dir=leaves_nothing).write(
        numbered(20_000)
    )
    monkeypatch.setattr(os, "pwrite", full)
    with pytest.raises(OSError, match=r"cannot spill to .*No space left") as caught:
        shuffle.write(numbered(10)) if step == "writing" else shuffle.read(0).read_all()
    assert caught.value.errno == errno.ENOSPC
    assert not list(leaves_nothing.iterdir())


def test_the_users_exception_leaves_nothing(leaves_nothing):
    dividing = fp.Aggregator(lambda v: v, lambda c, v: c // (v - v), lambda a, b: a)
    shuffle = fp.Shuffle(P, "key", aggregator={"row": dividing}, memory_limit=1, spill_dir=leaves_nothing)
    with pytest.raises(ZeroDivisionError):
        shuffle.write(numbered(5000, 3)).finish().read(int(shuffle.sizes.argmax())).read_all()
    assert not list(leaves_nothing.iterdir())


def test_an_abandoned_shuffle_leaves_nothing(leaves_nothing):
    reader = (
        fp.Shuffle(P, "key", sort_by="row", memory_limit=1, spill_dir=leaves_nothing)
        .write(numbered(20_000))
        .read(0)
    )
    assert reader.read_next_batch().num_rows
    del reader
    gc.collect()


@pytest.mark.parametrize("form", ["views", "views in a struct", "dictionary"])
@pytest.mark.parametrize("rows", [10, 200_000])
def test_a_stream_may_reuse_the_memory_that_its_rows_point_to(monkeypatch, form, rows):
    monkeypatch.setenv("FASTPART_NUM_THREADS", "2")
    text, views = bytearray(20), np.tile(np.array([20, 0, 0, 0], np.int32), (rows, 1))

    def refilled(_):
        for letter in b"ab":
            text[:], views[:, 1] = [letter] * 20, letter * 0x01010101
            column = pa.Array.from_buffers(pa.string_view(), rows, [None, *map(pa.py_buffer, (views, text))])
            if form == "dictionary":
                entries = pa.Array.from_buffers(
                    pa.string(), 1, [None, *map(pa.py_buffer, (np.int32([0, 20]), text))]
                )
                column = pa.DictionaryArray.from_arrays(np.zeros(rows, np.int64), entries)
            column = pa.StructArray.from_arrays([column], ["a"]) if "struct" in form else column
            yield pa.record_batch({"key": np.arange(rows), "other": np.arange(rows), "text": column})

    source = fp.Dataset.from_table(pa.table({"a": [1]}), 1).map_partitions(refilled)
    found = source.partition_by(fp.SqlHashPartitioner(8), "key").collect().flatten()[2].cast(pa.string())
    assert found.value_counts().to_pylist() == [{"values": each * 20, "counts": rows} for each in "ab"]


@pytest.mark.parametrize("kind", [np.int64, np.float64])
def test_a_large_ordered_dictionary_is_copied_once_for_each_of_its_states(kind):
    entries, states = np.zeros(200_000, kind), [0] * 20 + [1] * 20

    def refilled():
        for state in states:
            entries[:] = np.arange(len(entries)) + state
            column = pa.DictionaryArray.from_arrays([5], pa.array(entries), ordered=True)
            yield pa.record_batch({"key": [state], "grade": column})

    before = pa.total_allocated_bytes()
    with fp.Shuffle(fp.HashPartitioner(2), "key") as shuffle:
        shuffle.write(refilled())
        assert pa.total_allocated_bytes() - before < 6 * entries.nbytes
        assert [part["grade"].to_pylist() for part in shuffle] == [[5] * 20, [6] * 20]
