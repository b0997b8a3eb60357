"""Runs every benchmark once, prints its tables, and writes docs/performance.md and the README's headline.

It needs the `oracles` extra and Java 17. Other arguments go to pytest, as in `python -m bench -k split` or
`python -m bench bench/test_sizes.py`; the tables of such a run are printed, and no page is written.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from bench import report

PARTIAL = report.RESULTS.with_name("partial.json")


def run_pytest(*arguments):
    """Return one pytest run's results, with whatever failed listed under "failed"."""
    with TemporaryDirectory() as folder:
        saved = Path(folder, "results.json")
        options = ["-q", "-p", "bench.failures", "-o", "testpaths=bench", "--continue-on-collection-errors"]
        options += ["--benchmark-quiet", f"--benchmark-json={saved}"]
        status = subprocess.call([sys.executable, "-m", "pytest", *options, *arguments], cwd=report.ROOT)
        run = report.load(saved) if saved.exists() and saved.stat().st_size else {"benchmarks": []}
    if status and not run.get("failed"):
        run["failed"] = [f"pytest {' '.join(arguments)} (exit status {status})"]
    return {"failed": []} | run


def save(run, path):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(run), encoding="utf-8")


def run_everything():
    """Give each file its own process, so that a crash loses one file's times, and no file inherits a full heap."""
    run = {"benchmarks": [], "failed": []}
    for file in sorted(report.ROOT.glob("bench/test_*.py")):
        print(name := f"bench/{file.name}", flush=True)
        part = run_pytest(name)
        run = part | run | {key: run[key] + part[key] for key in ("benchmarks", "failed")}
        save(run, report.RESULTS)
    return run


def main():
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__, allow_abbrev=False)
    parser.add_argument("--quick", action="store_true", help="only check the answers, on small inputs")
    options, for_pytest = parser.parse_known_args()
    if options.quick:
        run = run_pytest("--quick", *for_pytest)
    else:
        run = run_pytest(*for_pytest) if for_pytest else run_everything()
    if for_pytest and not options.quick:
        save(run, PARTIAL)
        print(f"Saved {PARTIAL}")
        return report.print_tables(run)
    if for_pytest or not run["benchmarks"]:
        return run["failed"]
    if options.quick:
        # The pages are thrown away. Writing them shows a case that cannot be reported before a long run does.
        with TemporaryDirectory() as folder:
            return report.write_pages(run, Path(folder, "page.md"), Path(folder, "README.md"))
    report.print_tables(run)
    print(f"Writing {report.PAGE} and {report.README}")
    return report.write_pages(run)


if __name__ == "__main__":
    report.finish(main())
