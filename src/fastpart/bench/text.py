"""Formats the report of a run for a terminal."""

from typing import Any

from fastpart._sizes import format_count
from fastpart.bench.cases import FASTPART
from fastpart.bench.peers import PACKAGES
from fastpart.bench.timing import format_ratio, format_seconds


def format_report(report: dict[str, Any]) -> str:
    return "\n\n".join(
        [_describe_run(report), _format_table(report["results"]), "\n".join(_list_notes(report))]
    )


def _describe_run(report: dict[str, Any]) -> str:
    rows = format_count(report["rows"], "row")
    if report["is_partial"]:
        rows = f"The first {rows}"
    sizes = [format_count(report[f"{noun}s"], noun) for noun in ("partition", "bucket", "thread")]
    versions = ", ".join(f"{name} {version}" for name, version in report["versions"].items())
    return f"{rows} by {', '.join(report['key'])}; {', '.join(sizes)}\n{versions}"


def _format_table(results: list[dict[str, Any]]) -> str:
    ours = {result["case"]: result.get("seconds") for result in results if result["contender"] == FASTPART}
    lines = [("Case", "Library", "Time", "Ratio")]
    for result in results:
        is_peer, seconds = result["contender"] != FASTPART, result.get("seconds")
        our_seconds = ours[result["case"]]
        lines.append(
            (
                "" if is_peer else result["case"],
                result["contender"] + (" *" if result["own_hash"] else ""),
                "failed" if seconds is None else format_seconds(seconds),
                format_ratio(seconds / our_seconds, 2) if is_peer and seconds and our_seconds else "",
            )
        )
    width = max(len(line[0]) for line in lines)
    return "\n".join(
        f"{case:{width}}  {name:10}  {time:>8}  {ratio:>7}".rstrip() for case, name, time, ratio in lines
    )


def _list_notes(report: dict[str, Any]) -> list[str]:
    results, notes = report["results"], []
    if len(report["versions"]) > 1:
        notes.append("A ratio is the peer's time divided by fastpart's, so above 1x fastpart is faster.")
    else:
        notes.append(f"No peer is installed. To compare, install any of: {', '.join(PACKAGES.values())}.")
    if any(result["own_hash"] for result in results):
        notes.append("* It uses its own hash, so its rows do not land where Spark would put them.")
    if "pandas" in report["versions"] and report["threads"] > 1:
        notes.append("pandas uses only one thread.")
    if not report["is_hash_checked"]:
        notes.append(
            "The plain Python hash does not cover this key's type, so only sizes and totals were checked."
        )
    for result in results:
        if "error" in result:
            notes.append(f"{result['contender']} failed at {result['case']}: {result['error']}")
    return notes
