"""Prints a saved run's tables, or with --write-docs writes docs/performance.md, its chart and the README's headline.

The prose comes from bench/notes.md, whose line `<!-- results -->` stands for the method, the chart and the tables.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import textwrap
from importlib.metadata import distributions
from pathlib import Path

import psutil

from bench import tables
from bench.cells import OWN_HASH
from bench.chart import draw_chart
from bench.results import read_run

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / ".benchmarks" / "results.json"
NOTES = ROOT / "bench" / "notes.md"
PAGE = ROOT / "docs" / "performance.md"
README = ROOT / "README.md"
CHART = "performance.png"
MARKER = "<!-- results -->"
HEADLINE = re.compile(r"(?<=<!-- headline -->\n).*(?=<!-- /headline -->)", re.DOTALL)
PACKAGES = [
    *["numpy", "pyarrow", "pandas", "polars", "duckdb", "dask", "numba", "pyspark"],
    *["deltalake", "pyiceberg-core", "kafka-python", "mmh3"],
]
METHOD = """\
`python -m bench --write-docs` wrote this page from one run, in which every answer was checked. Without the flag it only
prints its tables, which have many more cases. A time is the best of several rounds. A ratio is the peer's time divided by
fastpart's, so above 1x fastpart is faster. In jobs on files, fastpart syncs and commits what it writes, and checks the
buckets that it reads. Polars and DuckDB do neither, and they use their own hash functions."""
INPUTS = """\
The nightly table has 6 million made-up events in 30 day folders of 32 sorted buckets. lineitem (6 million rows) and orders
are from TPC-H at scale 1, and flights (337,000 rows) is Hadley Wickham's nycflights13. All of those are Parquet files."""
# The page shows each case that has a goal in these sections. The others are only printed.
PUBLISHED_SECTIONS = {
    "A nightly job's table": "The nightly table",
    "Queries through Polars and DuckDB": "Queries through Polars and DuckDB",
    "Deletes and upserts": "Deletes and upserts",
    "Whole jobs": "Writes, joins and look-ups",
    "Bucketed tables from JSON Lines": "Writes from JSON Lines",
    "Assigning keys": "Placing 10 million keys",
}
MANY_THREADS = """\
These jobs ran with `memory_limit="256MB"`, on 2 threads and then on 32 threads that shared the same cores. The peak is that of
the whole process, which takes about 130 MiB before the job starts."""
SHARES = """\
Work that holds Python's GIL, or that runs while the other threads wait, cannot use more cores. A job that spends a tenth of
its CPU time in that way can become at most ten times faster. Nothing was run on a machine with more cores."""
GRID_KEY = f"""\
A cell has fastpart's time, then how many times faster that is than the best peer; losses are bold. {OWN_HASH} marks a peer that
uses its own hash, so its rows do not land where Spark's would."""
COPIES = "Copies is fastpart's time divided by that of a plain copy of the same bytes, on one thread."
COPY_ROWS = 300_000  # Fewer rows are copied within the processor's cache, and fixed costs hide the rest.


def filled(text):
    return textwrap.fill(text, 120, break_on_hyphens=False)


def hardware(run):
    info = run["machine_info"]
    return f"{info['system']} with {os.cpu_count()} cores ({info['cpu'].get('brand_raw') or info['machine']})"


def machine(run):
    installed = {each.name.lower().replace("_", "-"): each.version for each in distributions()}
    used = [f"Python {run['machine_info']['python_version']}"]
    if shutil.which("java"):
        used.append(" ".join(subprocess.check_output(["java", "--version"], text=True).split()[:2]))
    used += [f"{name} {installed[name]}" for name in PACKAGES if name in installed]
    return (
        f"The run took place on {run['datetime'][:10]}, on {hardware(run)} and "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB of memory. It used {', '.join(used)}."
    )


def all_cases(sections):
    return [case for section in sections for case in section.cases]


def ranking(cases, count=tables.RANKED):
    bulk, small = ([case for case in cases if case.is_bulk == wanted] for wanted in (True, False))
    large = [case for case in bulk if (case.rows or 0) >= COPY_ROWS]
    ranked = {
        "Furthest behind the best peer, in bulk:": tables.behind_peers(bulk, count),
        "Furthest behind the best peer, on small calls:": tables.behind_peers(small, count // 2),
        f"Furthest from memory speed. {COPIES}": tables.behind_copy(large, count),
    }
    return [part for caption, table in ranked.items() if table for part in (filled(caption), table)]


def section_parts(section):
    table = tables.section_table(section)
    key = GRID_KEY + f" At the largest size, {COPIES}" * ("| Copies |" in table)
    return [f"## {section.title}", section.prose, section.cases[0].cell and filled(key), table]


def published_sections(sections):
    cases_by_title = {section.title: section.cases for section in sections}
    for title, heading in PUBLISHED_SECTIONS.items():
        raced = [case for case in cases_by_title.get(title, []) if case.goal_peer and case.best_peer]
        if table := tables.beside_best_peers(case for case in raced if case.name not in tables.HEADLINE):
            yield f"## {heading}\n\n{table}"


def results(run, sections, left_out):
    cases = all_cases(sections)
    goals = [[peer.met for peer in case.peers if peer.goal] for case in cases if case.goal_peer]
    score = f"Of the {len(goals)} cases that have a speed target, {sum(map(all, goals))} met it. Many targets are under 2x."
    parts = [
        "## Headline figures",
        tables.headline(cases),
        filled(INPUTS),
        f"![The headline ratios, and each case beside its best peer]({CHART})",
        "## Method",
        filled(f"{METHOD} {machine(run)} {score}"),
        left_out and "These failed, and are left out:\n\n" + "\n".join(f"- `{name}`" for name in left_out),
        *published_sections(sections),
        "## Memory",
        filled(MANY_THREADS),
        tables.many_threads(cases),
        "These jobs ran on a Dask cluster, or in a process of their own:",
        tables.remarks(cases, " on Dask workers", " under 128 MB", "bucketed tables of 10 million rows"),
        "## More cores",
        filled(SHARES),
        tables.remarks(cases, ", by its shares"),
        "## Where fastpart is slower",
        filled(
            "These are the large cases in which fastpart is furthest behind a peer. "
            f"A {OWN_HASH} marks a peer that places keys by its own hash function."
        ),
        tables.losses(sections, tables.RANKED),
    ]
    return "\n\n".join(filter(None, parts))


def headline(run, cases):
    line = f"{INPUTS} The figures are from one run on {hardware(run)}. [Performance](docs/performance.md) has the method, and the jobs at which fastpart is slower. `fastpart bench` measures your own machine."
    return f"\n{tables.headline(cases)}\n\n{filled(line)}\n\n"


def write_pages(run, page=PAGE, readme=README):
    """Write the page and the README, and return what had to be left out of them."""
    sections, left_out = read_run(run)
    before, after = NOTES.read_text(encoding="utf-8").split(MARKER)
    page.write_text(before + results(run, sections, left_out) + after, encoding="utf-8")
    draw_chart(sections, page.with_name(CHART))
    cases = all_cases(sections)
    shown = tables.headline_cases(cases)
    if shown:
        text = HEADLINE.sub(lambda _: headline(run, cases), README.read_text(encoding="utf-8"))
        readme.write_text(text, encoding="utf-8")
    return left_out + [f"the headline {label!r}" for label in tables.HEADLINE.values() if label not in shown]


def print_tables(run):
    sections, left_out = read_run(run)
    print(
        *filter(None, (part for each in sections for part in section_parts(each))),
        *ranking(all_cases(sections)),
        sep="\n\n",
    )
    return left_out


def load(path):
    return json.loads(path.read_text(encoding="utf-8"))


def finish(left_out):
    if left_out:
        raise SystemExit("\n  ".join(["Left out:", *left_out]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench.report", description=__doc__)
    parser.add_argument("results", nargs="?", type=Path, default=RESULTS, help="a saved run")
    parser.add_argument("--write-docs", action="store_true", help="rewrite the pages")
    options = parser.parse_args()
    finish((write_pages if options.write_docs else print_tables)(load(options.results)))
