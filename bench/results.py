"""Reads a saved run: pytest-benchmark's JSON, with the list of failures that `python -m bench` adds."""

import re
from dataclasses import dataclass, field

from bench.cells import COPY

# Other contenders are yardsticks, such as fastpart's own call on plainer input.
RIVAL = re.compile(
    r"(Py)?Spark|Polars|DuckDB|pyarrow|pandas|[Dd]ask|NumPy|np\.|[Pp]y[Ii]ceberg|delta-rs|kafka|.* loop$"
)


@dataclass
class Peer:
    name: str
    seconds: float
    ratio: float
    goal: float | None = None
    note: str = ""

    @property
    def met(self):
        return self.ratio >= self.goal


@dataclass
class Case:
    """``cell`` is the row and column of a case that stands in a grid."""

    name: str
    seconds: float
    note: str = ""
    cell: list[str] | None = None
    rows: int | None = None
    copy_seconds: float | None = None
    peers: list[Peer] = field(default_factory=list)

    @property
    def best_peer(self):
        rivals = [peer for peer in self.peers if RIVAL.match(peer.name)]
        return min(rivals, key=lambda peer: peer.seconds, default=None)

    @property
    def goal_peer(self):
        return next((peer for peer in self.peers if peer.goal), None)

    @property
    def copies(self):
        return self.seconds / self.copy_seconds

    @property
    def is_bulk(self):
        return self.rows >= 100_000 if self.rows else self.seconds >= 1e-3


@dataclass
class Section:
    title: str
    prose: str
    cases: list[Case] = field(default_factory=list)


def title_and_prose(docstring):
    """The title is the first line, or what stands before a colon in it."""
    title, prose = re.split(r": |\.?\n|\.?\Z", docstring, maxsplit=1)
    prose = prose.strip()
    return title, prose[:1].upper() + prose[1:] if not prose.startswith("fastpart") else prose


def seconds_of(entry):
    return entry["extra_info"].get("seconds", entry["stats"]["min"])


def read_case(name, ours, others):
    info, seconds = ours["extra_info"], seconds_of(ours)
    in_cell = dict(info.get("peers", {}))
    copy_seconds = in_cell.pop(COPY, None)
    case = Case(name, seconds, info.get("note", ""), info.get("cell"), info.get("rows"), copy_seconds)
    case.peers = [Peer(peer, theirs, theirs / seconds) for peer, theirs in in_cell.items()]
    for entry in others:
        info, theirs = entry["extra_info"], seconds_of(entry)
        case.peers.append(
            Peer(info["contender"], theirs, theirs / seconds, info["goal"], info.get("note", ""))
        )
    return case


def read_run(run):
    """Return the sections in the order they ran, and what is left out. A wrong answer's time never counts."""
    left_out = list(run.get("failed", []))
    grouped = {}
    for entry in run["benchmarks"]:
        if entry["fullname"] not in left_out:
            grouped.setdefault(entry["extra_info"]["section"], {}).setdefault(entry["group"], []).append(
                entry
            )
    sections = []
    for docstring, groups in grouped.items():
        sections.append(Section(*title_and_prose(docstring)))
        for name, entries in groups.items():
            ours = [entry for entry in entries if entry["extra_info"]["contender"] == "fastpart"]
            if len(ours) == 1:
                others = [entry for entry in entries if entry is not ours[0]]
                sections[-1].cases.append(read_case(name, ours[0], others))
            else:
                left_out.append(f"{name} ({len(ours)} times for fastpart)")
    return [section for section in sections if section.cases], left_out
