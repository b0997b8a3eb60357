import pytest

from tests.buckets.table_kinds import KINDS, Tables


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=KINDS)
def tables(request):
    return Tables(request.param)
