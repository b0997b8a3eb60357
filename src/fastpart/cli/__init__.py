"""The ``fastpart`` command: arguments in, results out.

Each command imports its layer when it runs, so that ``--help`` and usage errors come at once.
"""

import atexit
import gc
import os
import signal
import sys
import warnings

import click

from fastpart import __version__
from fastpart.cli.assign import assign
from fastpart.cli.bench import bench
from fastpart.cli.bucket import bucket
from fastpart.cli.changes import delete, upsert
from fastpart.cli.skew import skew
from fastpart.cli.tables import compact, info, lookup, verify
from fastpart.cli.terminal import Commands, printable, set_up_logging

_OBJECTS_BETWEEN_COLLECTIONS = 10_000  # At Python's 700, the imports alone cause a hundred.

# It is taken both before and after the command's name.
verbose_option = click.option(
    "-v",
    "--verbose",
    is_flag=True,
    expose_value=False,
    callback=set_up_logging,
    help="Log the plan, spills, skipped files, retries and locks on standard error.",
)


@click.group(
    cls=Commands,
    commands=[
        verbose_option(command)
        for command in (assign, bucket, lookup, delete, upsert, info, verify, skew, compact, bench)
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(__version__, prog_name="fastpart")
@verbose_option
def cli() -> None:
    """Put the rows of Parquet, Arrow, CSV and JSON Lines files in the partitions that Apache Spark would.

    \b
    Example:
      fastpart assign orders.csv --by customer -n 200
    """


class _WithoutPandas:
    """pyarrow imports pandas, if it can, to look at the first Python value it gets: that outlasts most commands."""

    def find_spec(self, name: str, *_: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError("the fastpart command does not load pandas", name=name)


def main() -> None:
    sys.meta_path.insert(0, _WithoutPandas())
    # NumPy's threads would spin on every core as it loads.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)  # Or else Python searches all modules for garbage as it exits.
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Clean up as after Ctrl-C.
    if signal.getsignal(signal.SIGHUP) is signal.SIG_DFL:  # Under nohup it stays ignored.
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {printable(str(message))}\n"
    cli(prog_name="fastpart")
