"""What runs stages: this process's threads, or a Dask cluster."""
