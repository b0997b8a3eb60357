"""Writes docs/performance.md and its chart from the saved run. `python -m bench.report` does so without running.

The prose comes from bench/notes.md, whose line `<!-- results -->` stands for the machine, the chart and the tables.
"""

import argparse
import json
import math
import os
import re
import subprocess
import textwrap
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import psutil
from matplotlib.figure import Figure

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / ".benchmarks" / "results.json"
NOTES = ROOT / "bench" / "notes.md"
PAGE = ROOT / "docs" / "performance.md"
CHART = "performance.png"
MARKER = "<!-- results -->"
PACKAGES = [
    *["numpy", "pyarrow", "pandas", "polars", "duckdb", "dask", "numba", "pyspark"],
    *["pyiceberg-core", "kafka-python", "mmh3"],
]
METHOD = """\
`python -m bench` wrote this page from one run, in which every answer was checked. A time is the best of several
rounds. A ratio is the peer's time divided by fastpart's, so a ratio above 1 means that fastpart is faster, and a goal
of 0.5x allows it to take twice as long."""


@dataclass
class Timing:
    case: str
    contender: str
    seconds: float
    goal: float | None
    note: str
    ratio: float | None = None

    @property
    def met(self):
        return self.ratio >= self.goal


def read_sections(run):
    """Return {section's docstring: {case: [fastpart's timing, then its peers']}}, in the order they ran."""
    sections = {}
    for entry in run["benchmarks"]:
        info = entry["extra_info"]
        seconds = info.get("seconds", entry["stats"]["min"])
        timing = Timing(entry["group"], info["contender"], seconds, info["goal"], info.get("note", ""))
        sections.setdefault(info["section"], {}).setdefault(timing.case, []).append(timing)
    for cases in sections.values():
        for case, timings in cases.items():
            timings.sort(key=lambda timing: timing.contender != "fastpart")
            ours, *peers = timings
            if ours.contender != "fastpart" or any(peer.contender == "fastpart" for peer in peers):
                raise ValueError(f"the case {case!r} needs exactly one contender named 'fastpart'")
            for peer in peers:
                peer.ratio = peer.seconds / ours.seconds
    return sections


def title_and_prose(docstring):
    """The title is the first line, or what stands before a colon in it."""
    title, prose = re.split(r": |\.?\n|\.?\Z", docstring, maxsplit=1)
    prose = prose.strip()
    return title, prose[:1].upper() + prose[1:] if not prose.startswith("fastpart") else prose


def with_goals(cases):
    return [peer for _, *peers in cases.values() for peer in peers if peer.goal]


def format_seconds(seconds):
    for unit, size in [("ns", 1e-9), ("µs", 1e-6), ("ms", 1e-3)]:
        if seconds < 999.5 * size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds:.3g} s"


def format_ratio(ratio):
    """Round down, so that a missed goal never reads as met."""
    places = 0 if ratio >= 100 else 1 if ratio >= 10 else 2 if ratio >= 0.1 else 4
    return f"{math.floor(ratio * 10**places) / 10**places:,.{places}f}x"


def table(cases):
    rows = []
    for case, (ours, *peers) in cases.items():
        first = {"Case": case, "fastpart": format_seconds(ours.seconds), "Note": ours.note}
        for peer in peers:
            row = first if peer is peers[0] else {"Note": ""}
            row |= {"Peer": peer.contender, "Peer's time": format_seconds(peer.seconds)}
            row |= {"Ratio": format_ratio(peer.ratio)}
            row["Note"] = "; ".join(filter(None, [row["Note"], peer.note and f"peer: {peer.note}"]))
            if peer.goal:
                row["Goal"] = f"{peer.goal:.3g}x, {'met' if peer.met else '**missed**'}"
            rows.append(row)
        if not peers:
            rows.append(first)
    rules = {"Case": "---", "fastpart": "--:", "Peer": "---", "Peer's time": "--:", "Ratio": "--:"}
    rules = {
        name: rule
        for name, rule in (rules | {"Goal": "---", "Note": "---"}).items()
        if any(row.get(name) for row in rows)
    }
    lines = [rules, rules.values(), *([row.get(name, "") for name in rules] for row in rows)]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def machine(run):
    info = run["machine_info"]
    processor = info["cpu"].get("brand_raw") or info["machine"]
    java = subprocess.check_output(["java", "--version"], text=True).splitlines()[0]
    packages = ", ".join(f"{name} {version(name)}" for name in PACKAGES)
    return (
        f"The run took place on {run['datetime'][:10]}, on {info['system']} with {os.cpu_count()} cores ({processor}) "
        f"and {psutil.virtual_memory().total / 2**30:.0f} GiB of memory. It used Python {info['python_version']}, "
        f"{' '.join(java.split()[:2])}, {packages}."
    )


def draw_chart(sections, path):
    """Draw each ratio that has a goal as a dot, on a line from its goal."""
    lines = []
    for section, cases in sections.items():
        if peers := with_goals(cases):
            lines += [title_and_prose(section)[0], *peers]
    figure = Figure(figsize=(10, 1 + 0.19 * len(lines)), layout="constrained")
    axes = figure.subplots()
    labels = [line if isinstance(line, str) else f"{line.case}: {line.contender}" for line in lines]
    axes.set_yticks(
        range(len(lines)), [textwrap.shorten(label, 90) for label in labels], size=8, parse_math=False
    )
    for y, (line, label) in enumerate(zip(lines, axes.get_yticklabels(), strict=True)):
        if isinstance(line, str):
            label.set(weight="bold", size=9)
            continue
        colour = "#1f6fb2" if line.met else "#d1495b"
        axes.plot([line.goal, line.ratio], [y, y], color=colour, linewidth=1)
        axes.plot(line.goal, y, "|", color="black")
        axes.plot(line.ratio, y, "o" if line.met else "X", color=colour, markersize=5)
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set(xscale="log", ylim=(len(lines), -1))
    axes.set_title("Times faster than the peer (| goal, ● met, ✖ missed)", size=10)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.tick_params(labeltop=True, left=False)
    axes.grid(color="#eeeeee")
    figure.savefig(path, dpi=100)


def results(run, sections):
    goals = [peer for cases in sections.values() for peer in with_goals(cases)]
    score = f"It met {sum(peer.met for peer in goals)} of the {len(goals)} goals."
    parts = [
        "## Method",
        textwrap.fill(METHOD, 120),
        textwrap.fill(f"{machine(run)} {score}", 120, break_on_hyphens=False),
        f"![Each ratio beside its goal]({CHART})",
    ]
    for section, cases in sections.items():
        title, prose = title_and_prose(section)
        parts += [f"## {title}", prose, table(cases)]
    return "\n\n".join(filter(None, parts))


def write_page(saved, page):
    run = json.loads(saved.read_text())
    sections = read_sections(run)
    before, after = NOTES.read_text(encoding="utf-8").split(MARKER)
    draw_chart(sections, page.with_name(CHART))
    page.write_text(before + results(run, sections) + after, encoding="utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench.report", description=__doc__)
    parser.add_argument("results", nargs="?", type=Path, default=RESULTS, help="a --benchmark-json file")
    parser.add_argument("--print", action="store_true", help="show the tables and write nothing")
    options = parser.parse_args()
    if options.print:
        print(*map(table, read_sections(json.loads(options.results.read_text())).values()), sep="\n\n")
    else:
        write_page(options.results, PAGE)
