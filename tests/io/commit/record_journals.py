"""Records the tables in `journals/`: what a writer leaves when it is killed just before its commit point, or just after.

Run it with the fastpart on the path that writes the version wanted: commit be8fc91 for 1, 1c808ed for 2, today's for 3.

    python tests/io/commit/record_journals.py VERSION

The write replaces the ids 0 to 3, in one bucket, by 10 to 13, in two.
"""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pyarrow as pa
from pyarrow import fs

import fastpart as fp


def write(start, count, mode):
    rows = pa.table({"id": range(start, start + 4), "day": [0, 1, 0, 1]})
    fp.write_buckets(rows, ".", "id", count, partition_by="day", mode=mode)


def write_and_die(version, moment):
    """Version 1 commits when its last file arrives, and the others when the journal is replaced."""
    fp.set_num_threads(1)
    write(0, 1, "error")
    Path("_SUCCESS").touch()
    moves = []

    def before_move(source, target):
        moves.append(Path(target).name)
        data_files = sum(name.endswith(".parquet") for name in moves)
        is_commit_point = data_files == 2 if version == 1 else moves.count(".fastpart-commit.json") == 2
        if is_commit_point if moment == "before" else moves[-1] == "_fastpart.json":
            os.kill(os.getpid(), signal.SIGKILL)

    class Watched(fs.LocalFileSystem):
        def move(self, source, target):
            before_move(source, target)
            super().move(source, target)

    if version == 1:
        fs.LocalFileSystem = Watched
    sys.addaudithook(lambda event, given: event == "os.rename" and before_move(*given[:2]))
    write(10, 2, "overwrite" if version == 1 else "replace")


if __name__ == "__main__":
    if len(sys.argv) == 3:
        write_and_die(int(sys.argv[1]), sys.argv[2])
        sys.exit("the writer was not killed")
    for moment in ("before", "after"):
        with tempfile.TemporaryDirectory() as folder:
            killed = subprocess.run([sys.executable, __file__, sys.argv[1], moment], cwd=folder, check=False)
            assert killed.returncode == -signal.SIGKILL
            Path(folder, ".fastpart-lock").unlink(missing_ok=True)  # It names the machine.
            recorded = Path(__file__).parent / "journals" / f"version-{sys.argv[1]}-{moment}"
            shutil.rmtree(recorded, ignore_errors=True)
            shutil.copytree(folder, recorded)
