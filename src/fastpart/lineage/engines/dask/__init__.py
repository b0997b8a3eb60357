"""The engine for a Dask cluster: `cluster` builds the task graph, and `worker` runs its tasks."""
