import dask.dataframe as dd
import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

import fastpart.plugins.pandas
import fastpart.plugins.polars  # noqa: F401
from fastpart.plugins.dask import assign
from fastpart.plugins.duckdb import register
from tests.plugins.cases import SPARK

ROWS = st.lists(st.tuples(st.none() | st.integers(-(2**63), 2**63 - 1), st.none() | st.text()), min_size=1)


def test_every_host_gives_a_key_the_same_id():
    with duckdb.connect() as db:
        register(db, "place", SPARK)

        @given(ROWS)
        def check(rows):
            ids, names = zip(*rows, strict=True)
            table = pa.table({"id": pa.array(ids, pa.int64()), "name": pa.array(names, pa.string())})
            frame = pd.DataFrame({"id": pd.array(ids, "Int64"), "name": pd.Series(names, dtype=object)})
            expected, by = [SPARK.get_partition(row) for row in rows], ["id", "name"]
            assert frame.fastpart.assign(SPARK, by).tolist() == expected
            assert assign(dd.from_pandas(frame, 3), SPARK, by).compute(scheduler="sync").tolist() == expected
            assert (
                pl.from_arrow(table).select(pl.all().fastpart.assign(SPARK))["partition"].to_list()
                == expected
            )
            assert [id for (id,) in db.from_arrow(table).select("place(id, name)").fetchall()] == expected

        check()
