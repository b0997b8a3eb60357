"""Writes docs/performance.md, its chart and the README's headline from a saved run, without running anything.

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
    *["pyiceberg-core", "kafka-python", "mmh3"],
]
FIRST_SECTIONS = ["Every operation, by size", "Other keys", "Assigning keys", "Splitting a table"]
METHOD = """\
`python -m bench` wrote this page from one run, in which every answer was checked. A time is the best of several
rounds, or the only one for some slow cases, and uses every core unless it says otherwise. A ratio is the peer's time
divided by fastpart's: above 1, fastpart is faster, and a goal of 0.5x allows it to take twice as long."""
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


def link_to(title):
    anchor = re.sub(r"[^\w -]", "", title).lower().replace(" ", "-")
    return f"[{title}](#{anchor})"


def results(run, sections, left_out):
    cases = all_cases(sections)
    goals = [peer for case in cases for peer in case.peers if peer.goal]
    score = f"It met {sum(peer.met for peer in goals)} of the {len(goals)} goals."
    links = [link_to(section.title) for section in sections]
    parts = [
        f"![The headline ratios, and each case beside its best peer]({CHART})",
        " ·\n".join([*links, link_to("Ranking")]),
        "## Method",
        filled(METHOD),
        filled(f"{machine(run)} {score}"),
    ]
    if left_out:
        parts += ["These failed, and are left out:", "\n".join(f"- `{name}`" for name in left_out)]
    for section in sections:
        parts += section_parts(section)
    parts += ["## Ranking", "Only the worst cell of each row of a grid is listed.", *ranking(cases)]
    return "\n\n".join(filter(None, parts))


def headline(run, cases):
    line = (
        f"One run on {hardware(run)}. Assigning is on one thread; splitting and writing use every core. "
        "[Performance](docs/performance.md) has the method, every other figure and the losses."
    )
    return f"\n{tables.headline(cases)}\n\n{filled(line)}\n\n"


def write_pages(run, page=PAGE, readme=README):
    """Write the page and the README, and return what had to be left out of them."""
    sections, left_out = read_run(run)
    order = {title: at for at, title in enumerate(FIRST_SECTIONS)}
    sections.sort(key=lambda section: order.get(section.title, len(order)))
    before, after = NOTES.read_text(encoding="utf-8").split(MARKER)
    page.write_text(before + results(run, sections, left_out) + after, encoding="utf-8")
    draw_chart(sections, page.with_name(CHART))
    cases = all_cases(sections)
    shown = [label for label, _, _ in tables.headline_cases(cases)]
    if shown:
        text = HEADLINE.sub(lambda _: headline(run, cases), README.read_text(encoding="utf-8"))
        readme.write_text(text, encoding="utf-8")
    return left_out + [f"the headline {label!r}" for label, _, _ in tables.HEADLINE if label not in shown]


def print_tables(run):
    sections, left_out = read_run(run)
    print(*map(tables.section_table, sections), *ranking(all_cases(sections)), sep="\n\n")
    return left_out


def load(path):
    return json.loads(path.read_text(encoding="utf-8"))


def finish(left_out):
    if left_out:
        raise SystemExit("\n  ".join(["Left out:", *left_out]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench.report", description=__doc__)
    parser.add_argument("results", nargs="?", type=Path, default=RESULTS, help="a saved run")
    parser.add_argument("--print", action="store_true", help="show the tables and write nothing")
    options = parser.parse_args()
    finish((print_tables if options.print else write_pages)(load(options.results)))
