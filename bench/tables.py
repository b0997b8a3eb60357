"""The Markdown tables of a run."""

from fastpart.bench.timing import format_ratio, format_seconds

RANKED = 10
_NIGHTLY = "6 million events, 30 days"
_IN_DUCKDB = "DuckDB, 10 million int64"
_ON_32_THREADS = "32 threads in 256 MB: "
# The README's rows: each case's name, and the label that it has there.
HEADLINE = {
    "SQL hash of int64, 1 thread": "Place 10 million int64 keys, on one thread",
    "10,000,000 rows into 200 parts, numbers": "Split 10 million rows into 200 parts",
    "`fastpart assign`, lineitem to Parquet, whole process": "Run `fastpart assign` on lineitem",
    "lineitem into 64 buckets, sorted": "Write lineitem into 64 sorted buckets",
    "flights into 64 buckets": "Write flights into 64 buckets",
    "join lineitem and orders in 32 sorted buckets, seven columns": "Join lineitem and orders",
    "upsert 100 rows into orders": "Upsert 100 rows into orders",
    f"{_NIGHTLY}: look up 1 key": "Nightly table: look up one key",
    f"{_NIGHTLY}: sum by the key": "Nightly table: sum by the key",
    f"{_NIGHTLY}: join with the users": "Nightly table: join with a table of users",
    "delete 1 user from the nightly table": "Nightly table: delete one user",
    _IN_DUCKDB: "Place 10 million int64 keys inside DuckDB",
}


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


def beside_best_peers(cases):
    rows = [
        {
            "Case": case.name,
            "fastpart": format_seconds(case.seconds),
            "Fastest peer": case.best_peer.name,
            "Peer's time": format_seconds(case.best_peer.seconds),
            "Ratio": format_ratio(case.best_peer.ratio, 2),
        }
        for case in cases
    ]
    return rows and markdown(rows, {"Case", "Fastest peer"})


def behind_peers(cases, count=RANKED):
    raced = [case for case in cases if case.best_peer]
    return beside_best_peers(worst(raced, lambda case: -case.best_peer.ratio, count))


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
    """Return the headline's cases that the run has, by their labels."""
    raced = {case.name: case for case in cases if case.best_peer}
    return {label: raced[name] for name, label in HEADLINE.items() if name in raced}


def describe_duckdb_setting(case):
    python_route = next(peer for peer in case.peers if peer.name == "the Python route")
    ratio = format_ratio(case.best_peer.seconds / python_route.seconds, 1)
    return f" (needs unsigned extensions allowed; {ratio} without)"


def headline(cases):
    rows = [
        {
            "Job": label + (describe_duckdb_setting(case) if case.name == _IN_DUCKDB else ""),
            "fastpart": format_seconds(case.seconds),
            "Times faster": format_ratio(case.best_peer.ratio, 2),
            "Fastest peer": case.best_peer.name,
        }
        for label, case in headline_cases(cases).items()
    ]
    return rows and markdown(rows, {"Job", "Fastest peer"})


def many_threads(cases):
    rows = [
        {
            "Job": case.name.removeprefix(_ON_32_THREADS),
            "CPU time, 2 threads": format_seconds(case.peers[0].seconds),
            "CPU time, 32 threads": format_seconds(case.seconds),
            "Peak, 2 threads": case.peers[0].note,
            "Peak, 32 threads": case.note,
        }
        for case in cases
        if case.name.startswith(_ON_32_THREADS) and case.peers
    ]
    return rows and markdown(rows, {"Job"})


def losses(sections, count):
    """Return the bulk cases furthest behind their best peer, with at most three of a section."""
    beaten = [
        [case for case in section.cases if case.is_bulk and case.best_peer and case.best_peer.ratio < 1]
        for section in sections
    ]
    return behind_peers(
        [case for own in beaten for case in worst(own, lambda each: -each.best_peer.ratio, 3)], count
    )


def remarks(cases, *endings):
    rows = [
        {"Job": case.name.removesuffix(", by its shares"), "Measured": case.note}
        for case in cases
        if case.name.endswith(endings)
    ]
    return rows and markdown(rows, {"Job", "Measured"})
