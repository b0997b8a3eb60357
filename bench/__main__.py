"""Runs every benchmark once, and prints its tables. It needs the `oracles` extra and Java 17.

Other arguments go to pytest, as in `python -m bench -k split` or `python -m bench bench/test_sizes.py`.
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
    parser.add_argument(
        "--write-docs", action="store_true", help="also rewrite docs/performance.md and the README's headline"
    )
    options, for_pytest = parser.parse_known_args()
    if options.write_docs and (options.quick or for_pytest):
        parser.error("--write-docs needs a whole run, so it takes no other argument")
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
    left_out = report.print_tables(run)
    if not options.write_docs:
        return left_out
    print(f"Writing {report.PAGE} and {report.README}")
    return report.write_pages(run)


if __name__ == "__main__":
    report.finish(main())
