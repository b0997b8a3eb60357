"""Runs every benchmark once and writes docs/performance.md. It needs the `oracles` extra and Java 17."""

import argparse
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from bench import report


def run_benchmarks(results, *options):
    command = ["pytest", "bench", "-q", "--benchmark-quiet", f"--benchmark-json={results}", *options]
    if status := subprocess.call([sys.executable, "-m", *command], cwd=report.ROOT):
        sys.exit(status)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        prog="python -m bench", description=__doc__, epilog="To time one part, run `pytest bench -k NAME`."
    )
    parser.add_argument("--quick", action="store_true", help="only check the answers, on small inputs")
    if parser.parse_args().quick:
        # The page is thrown away. Writing it shows a case that cannot be reported before a long run does.
        with TemporaryDirectory() as folder:
            run_benchmarks(Path(folder, "results.json"), "--quick")
            report.write_page(Path(folder, "results.json"), Path(folder, report.PAGE.name))
    else:
        report.RESULTS.parent.mkdir(exist_ok=True)
        run_benchmarks(report.RESULTS)
        report.write_page(report.RESULTS, report.PAGE)
        print(f"Wrote {report.PAGE}")
