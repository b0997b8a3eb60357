from pathlib import Path

import pytest

from fastpart.io.storage.local import LOCAL


@pytest.fixture
def opened_by(monkeypatch):
    """Return a function that runs some work, and returns the data files that it opened."""
    opened, open_file = set(), type(LOCAL).open

    def record(store, path):
        opened.add(Path(path))
        return open_file(store, path)

    def run(work):
        opened.clear()
        work()
        return {path for path in opened if path.suffix == ".parquet"}

    monkeypatch.setattr(type(LOCAL), "open", record)
    return run
