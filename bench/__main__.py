"""Runs every benchmark once and writes docs/performance.md. It needs the `oracles` extra and Java 17."""

import argparse
import subprocess
import sys

from bench import report

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        prog="python -m bench", description=__doc__, epilog="To time one part, run `pytest bench -k NAME`."
    )
    parser.add_argument("--quick", action="store_true", help="only check the answers, on small inputs")
    if parser.parse_args().quick:
        options = ["--quick", "--benchmark-disable"]
    else:
        report.RESULTS.parent.mkdir(exist_ok=True)
        options = [f"--benchmark-json={report.RESULTS}", "--benchmark-quiet"]
    status = subprocess.call([sys.executable, "-m", "pytest", "bench", "-q", *options], cwd=report.ROOT)
    if status == 0 and "--quick" not in options:
        report.write_page()
    sys.exit(status)
