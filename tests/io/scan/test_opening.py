"""Every form of source gives the same columns and rows through every entry point."""

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

import fastpart as fp
from fastpart._runtime.budget import Budget
from fastpart.io.options import ReadOptions
from fastpart.io.scan.files import open_files
from fastpart.io.scan.opening import open_source

ROWS = pa.table({"v": [None, *range(599)], "s": [f"é{at % 7}" for at in range(600)], "k": range(600)})
RULE = fp.SqlHashPartitioner(4)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def frame(table):
    return table.to_pandas(types_mapper={pa.int64(): pd.Int64Dtype()}.get)


def saved(table):
    pq.write_table(table, "in.parquet", row_group_size=100)
    return "in.parquet"


class OnlyAStream:
    def __init__(self, table):
        self.__arrow_c_stream__ = table.__arrow_c_stream__


FORMS = {
    "table": lambda table: table,
    "batch": lambda table: table.to_batches()[0],
    "reader": lambda table: table.to_reader(70),
    "capsule": OnlyAStream,
    "batches": lambda table: table.to_batches(70),
    "iterator": lambda table: iter(table.to_batches(70)),
    "dict": pa.Table.to_pydict,
    "dict of series": lambda table: pl.from_arrow(table).to_dict(),
    "pandas": frame,
    "pandas with a named index": lambda table: frame(table).set_index("k"),
    "pandas with a named range": lambda table: frame(table).drop(columns="k").rename_axis("k"),
    "pandas with half a named index": lambda table: frame(table).set_index("k", append=True),
    "pandas with its index as a column too": lambda table: frame(table).set_index("k", drop=False),
    "Polars": pl.from_arrow,
    "a list of all sorts": lambda table: [
        frame(table[:100]),
        pl.from_arrow(table[100:200]).lazy(),
        table[200:300].to_pydict(),
        table[300:].to_reader(70),
    ],
    "LazyFrame": lambda table: pl.scan_parquet(saved(table)),
    "pyarrow dataset": lambda table: ds.dataset(saved(table)),
    "pyarrow scanner": lambda table: ds.dataset(saved(table)).scanner(),
    "DuckDB": lambda table: duckdb.read_parquet(saved(table)),
    "Dataset": lambda table: fp.Dataset.from_table(table, 7),
}


def shuffled(source):
    with fp.Shuffle(4, "K") as shuffle:
        return pa.concat_tables(shuffle.write(source))


def bucketed(source):
    fp.write_buckets(source, "t", "K", 4)
    return pq.read_table("t")


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "enter", [shuffled, bucketed, lambda source: fp.Dataset.from_table(source, 3).collect()]
)
def test_the_rows_come_through(form, enter):
    found = enter(FORMS[form](ROWS))
    assert found.column_names == ROWS.column_names
    assert found.sort_by("k").to_pydict() == ROWS.to_pydict()


@pytest.mark.parametrize("form", FORMS)
def test_skew_and_fit_see_the_same_keys(form):
    sizes = np.bincount(RULE.assign(ROWS["s"], ROWS["k"]))
    assert fp.skew(FORMS[form](ROWS), 4, ["s", "K"]).sizes.tolist() == sizes.tolist()
    assert fp.RangePartitioner.fit(FORMS[form](ROWS), 3, by="K").bounds.to_pylist() == [199, 399]


@pytest.mark.parametrize("form", [name for name in FORMS if "pandas with" not in name])
def test_without_by_all_the_columns_are_the_key(form):
    keys = ROWS.select(["s", "k"])
    assert fp.skew(FORMS[form](keys), RULE).sizes.tolist() == np.bincount(RULE.assign(keys)).tolist()
    assert fp.RangePartitioner.fit(FORMS[form](keys), 3) == fp.RangePartitioner.fit(keys, 3)


def test_a_lazy_query_is_not_read_ahead_of_its_use():
    seen = []
    query = pl.LazyFrame({"k": np.arange(8_000_000)}).select(
        pl.col("k").map_batches(lambda keys: seen.append(len(keys)) or keys, pl.Int64, is_elementwise=True)
    )
    source = open_source(query, "k")
    assert not seen
    next(source.batches())
    assert sum(seen) < 4_000_000


def test_doubt_stays_with_its_column_through_a_join(tmp_path):
    (tmp_path / "codes.csv").write_text("name,code\noak,007\n")
    text, csv = fp.Dataset.from_table({"name": ["oak"], "code": ["007"]}), fp.Dataset.read("codes.csv")
    for joined, sure, doubted in [
        (text.join(csv, "name"), "code", "code_right"),
        (csv.join(text, "name"), "code_right", "code"),
    ]:
        assert joined.partition_by(RULE, sure).collect().num_rows == 1
        for later in (
            joined,
            joined.select(doubted).repartition(2),
            joined.map_partitions(lambda rows: rows),
        ):
            with pytest.raises(fp.AmbiguousKeyError, match=f"key '{doubted}'.*types={{'code'"):
                later.partition_by(RULE, doubted)
            with pytest.raises(fp.AmbiguousKeyError):
                fp.write_buckets(later, "t", doubted, 4)
    for mixed in (text.union(csv), csv.union(text)):
        with pytest.raises(fp.AmbiguousKeyError, match=r"give that to Dataset\.read"):
            mixed.sort_by_key("code")


def test_the_least_of_a_doubted_column_is_doubted_and_its_count_is_not():
    rows = fp.Dataset.from_table(pd.DataFrame({"k": [1, 2], "v": [1, None]}))
    combined = rows.combine_by_key("k", {"least": ("v", "min"), "v": "count"})
    assert combined.partition_by(RULE, "v").collect().num_rows == 2
    with pytest.raises(fp.RefusedKeyError, match="types="):
        combined.partition_by(RULE, "least")
    stated = fp.Dataset.from_table(pd.DataFrame({"k": [1, 2], "v": [1, None]}), types={"v": "int"})
    assert stated.sort_by_key("v").collect()["v"].to_pylist() == [None, 1]


def test_tuples_in_a_pandas_key_are_a_struct_as_in_assign():
    keys = pd.DataFrame({"k": [(1, 2), (3, 4), (5, 6)]})
    assert (
        fp.Shuffle(RULE, "k").write(keys).sizes.tolist()
        == np.bincount(RULE.assign(keys), minlength=4).tolist()
    )


def test_batches_stay_small_with_no_limit_when_a_long_value_repeats_late(tmp_path):
    codes = (np.arange(50_000) >= 1000).astype(np.int32)
    rows = pa.table({"s": pa.DictionaryArray.from_arrays(codes, ["", "x" * 4000])})
    pq.write_table(rows, tmp_path / "in.parquet", store_schema=False)
    sizes = [batch.nbytes for batch in open_files(tmp_path, ReadOptions()).batches(budget=Budget(1 << 34, 2))]
    assert sum(sizes) > 190e6 and max(sizes) < 40e6
