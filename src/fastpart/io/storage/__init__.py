"""Where files are kept: a local disk, an object store, or any other pyarrow or fsspec filesystem."""
