"""The benchmarks that ``fastpart bench`` runs.

`cases` lists what is timed, `peers` and `nightly_jobs` hold each library's way to do it, and `runner` times each library
in a `worker` process. The larger suite in the repository's bench/ folder runs the same code under pytest-benchmark.
"""
