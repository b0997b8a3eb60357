"""The fork server from which tests start their processes. A process can have only one, so it does every test's imports."""

import multiprocessing

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [
        "tests.io.faulty",
        "pandas",
        "dask.dataframe",
        "distributed",
        "fastpart.buckets.write",
        "fastpart.buckets.change.upsert",
        "fastpart.layouts.iceberg.table",
        "fastpart.lineage.dataset",
    ]
)
