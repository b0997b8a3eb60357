"""The Markdown tables of a run."""

import math

RANKED = 10
_NIGHTLY = "6 million events, 30 days"
# Each row's label, its peer (None for the fastest) and the cases that it shows.
HEADLINE = [
    (
        "Nightly table: sum by the key; join",
        None,
        [f"{_NIGHTLY}: sum by the key", f"{_NIGHTLY}: join with the users"],
    ),
    (
        "Nightly table: look up 1 key; 1,000 keys",
        None,
        [f"{_NIGHTLY}: look up 1 key", f"{_NIGHTLY}: look up 1,000 keys"],
    ),
    (
        "Nightly table: delete 1 user; 100 users",
        None,
        [f"delete {users} from the nightly table" for users in ("1 user", "100 users")],
    ),
    (
        "Upsert 100 rows; 15,000 rows into orders",
        None,
        [f"upsert {count:,} rows into orders" for count in (100, 15_000)],
    ),
    (
        "lineitem into 64 buckets; sorted",
        None,
        ["lineitem into 64 buckets", "lineitem into 64 buckets, sorted"],
    ),
    ("flights into 64 buckets; sorted", None, ["flights into 64 buckets", "flights into 64 buckets, sorted"]),
    ("Join lineitem and orders", None, ["join lineitem and orders in 32 sorted buckets, seven columns"]),
    ("Sum lineitem by its key", None, ["sum lineitem by its bucket key"]),
    (
        "Look up 1 key; 100 keys",
        None,
        ["open lineitem and look up 1 key", "open lineitem and look up 100 keys"],
    ),
    ("Load lineitem into Iceberg", None, ["load lineitem into Iceberg"]),
    ("`fastpart assign` on lineitem", None, ["`fastpart assign`, lineitem to Parquet, whole process"]),
    ("`hashCode` of int64", "Spark's JVM loop", ["hashCode of int64, 1 thread"]),
    (
        "SQL hash of int64; strings",
        "Spark's JVM loop",
        ["SQL hash of int64, 1 thread", "SQL hash of 4 to 32 byte strings, 1 thread"],
    ),
    (
        "Ranges: 127; 1,023; 50,000 bounds",
        "Polars",
        [f"range of int64, {count:,} bounds, 1 thread" for count in (127, 1023, 50_000)],
    ),
    ("Grid: int32; int64", "NumPy", [f"grid of {dtype} cells, 1 thread" for dtype in ("int32", "int64")]),
    ("Split a table", "Polars", ["10,000,000 rows into 200 parts, numbers"]),
    ("Write 64 sorted buckets", "Spark", ["write 64 sorted buckets, 10 million rows"]),
    (
        "In DuckDB: int64; strings",
        "DuckDB's own hash",
        ["DuckDB, 10 million int64", "DuckDB, 10 million strings"],
    ),
]


def format_seconds(seconds):
    for unit, size in [("ns", 1e-9), ("µs", 1e-6), ("ms", 1e-3)]:
        if seconds < 999.5 * size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds:.3g} s"


def format_ratio(ratio, digits=3):
    """Round down, so that a missed goal never reads as met."""
    places = max(digits - 1 - math.floor(math.log10(ratio)), 0)
    if ratio < 1:
        places = min(places, 1 - math.floor(math.log10(ratio)))
    return f"{math.floor(ratio * 10**places) / 10**places:,.{places}f}x"


def markdown(rows, text_columns):
    """Lay out dicts as a table, without its empty columns. Columns of numbers stand to the right."""
    names = [name for name in {name: None for row in rows for name in row} if any(r.get(name) for r in rows)]
    rules = ["---" if name in text_columns else "--:" for name in names]
    lines = [names, rules, *([row.get(name, "") for name in names] for row in rows)]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def listing(cases):
    blank = dict.fromkeys(["Case", "fastpart", "Peer", "Peer's time", "Ratio", "Goal", "Note"], "")
    rows = []
    for case in cases:
        first = blank | {"Case": case.name, "fastpart": format_seconds(case.seconds), "Note": case.note}
        for peer in case.peers:
            row = first if peer is case.peers[0] else dict(blank)
            row |= {"Peer": peer.name, "Peer's time": format_seconds(peer.seconds)}
            row |= {"Ratio": format_ratio(peer.ratio)}
            row["Note"] = "; ".join(filter(None, [row["Note"], peer.note and f"peer: {peer.note}"]))
            if peer.goal:
                row["Goal"] = f"{peer.goal:.3g}x, {'met' if peer.met else '**missed**'}"
            rows.append(row)
        if not case.peers:
            rows.append(first)
    return markdown(rows, {"Case", "Peer", "Goal", "Note"})


def grid(cases):
    """A cell has fastpart's time and its ratio to the best peer. The peers are named by row or by column."""
    by_size = cases[0].cell[1].endswith(("row", "rows"))
    label = "Operation" if by_size else "Key"
    rows, peers = {}, {}
    for case in cases:
        row, column = case.cell
        text = format_seconds(case.seconds)
        if peer := case.best_peer:
            ratio = format_ratio(peer.ratio, 2)
            text += f" ({ratio})" if peer.ratio >= 1 else f" (**{ratio}**)"
            peers.setdefault(row if by_size else column, {})[peer.name] = None
        rows.setdefault(row, {label: row})[column] = text.replace(" ", "\N{NO-BREAK SPACE}", 1)
    names = {where: ", ".join(found) for where, found in peers.items()}
    if not by_size:
        return markdown([*rows.values(), {label: "Best peers", **names}], {label})
    for case in sorted(cases, key=lambda case: case.rows):
        if case.copy_seconds and case.is_bulk:
            rows[case.cell[0]]["Copies"] = f"{case.copies:,.1f}"
    return markdown([row | {"Peer": names.get(name, "")} for name, row in rows.items()], {label, "Peer"})


def section_table(section):
    return (grid if section.cases[0].cell else listing)(section.cases)


def worst(cases, distance, count):
    """Return the furthest cases, with only the worst of each row of a grid so that one cause cannot fill the list."""
    found = {}
    for case in sorted(cases, key=distance, reverse=True):
        found.setdefault(case.cell[0] if case.cell else case.name, case)
    return list(found.values())[:count]


def behind_peers(cases, count=RANKED):
    rows = [
        {
            "Case": case.name,
            "fastpart": format_seconds(case.seconds),
            "Best peer": case.best_peer.name,
            "Peer's time": format_seconds(case.best_peer.seconds),
            "Ratio": format_ratio(case.best_peer.ratio),
        }
        for case in worst([case for case in cases if case.best_peer], lambda c: -c.best_peer.ratio, count)
    ]
    return rows and markdown(rows, {"Case", "Best peer"})


def behind_copy(cases, count=RANKED):
    rows = [
        {
            "Case": case.name,
            "fastpart": format_seconds(case.seconds),
            "Copy": format_seconds(case.copy_seconds),
            "Copies": f"{case.copies:,.0f}",
        }
        for case in worst([case for case in cases if case.copy_seconds], lambda case: case.copies, count)
    ]
    return rows and markdown(rows, {"Case"})


def headline_cases(cases):
    """Return each headline row that the run has whole: its label, its peers' names, and each case with its ratio."""
    raced, rows = {case.name: case for case in cases if case.goal_peer}, []
    for label, peer, names in HEADLINE:
        if raced.keys() >= set(names):
            pairs = [
                (raced[name], raced[name].goal_peer if peer else raced[name].best_peer) for name in names
            ]
            shown = peer or "; ".join(dict.fromkeys(each.name for _, each in pairs))
            rows.append((label, shown, [(case, each.ratio) for case, each in pairs]))
    return rows


def headline(cases):
    rows = [
        {
            "Job": label,
            "fastpart": "; ".join(format_seconds(case.seconds) for case, _ in found),
            "Times faster": "; ".join(format_ratio(ratio, 2) for _, ratio in found),
            "Than": peer,
        }
        for label, peer, found in headline_cases(cases)
    ]
    return rows and markdown(rows, {"Job", "Than"})


def losses(sections, count):
    """Return the bulk cases furthest behind their best peer, with at most three of a section."""
    beaten = [
        [case for case in section.cases if case.is_bulk and case.best_peer and case.best_peer.ratio < 1]
        for section in sections
    ]
    return behind_peers(
        [case for own in beaten for case in worst(own, lambda each: -each.best_peer.ratio, 3)], count
    )


def remarks(cases, names):
    rows = [
        {"Job": case.name.removesuffix(", by its shares"), "Measured": case.note}
        for case in cases
        if any(map(case.name.endswith, names))
    ]
    return rows and markdown(rows, {"Job", "Measured"})
