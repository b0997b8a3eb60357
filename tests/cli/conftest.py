import shlex
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

from fastpart.cli import cli


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    shutil.copy(Path(__file__).parents[2] / "examples" / "orders.csv", tmp_path)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run():
    def run(command, status=0):
        result = CliRunner().invoke(cli, shlex.split(command), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run
