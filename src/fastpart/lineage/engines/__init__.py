"""What runs a plan: threads, a Dask cluster, or one pass over all the partitions of a small job."""
