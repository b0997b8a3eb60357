"""What a verification found."""

from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from fastpart._sizes import format_count

Kind = Literal["misplaced", "name", "bucket", "type", "order", "folder", "statistics", "unreadable", "commit"]


@dataclass(frozen=True)
class Problem:
    """One thing that is wrong with one file."""

    file: str  # The path under the table's folder.
    kind: Kind
    message: str
    rows: int = 0  # How many are misplaced.


@dataclass(frozen=True)
class Verification:
    """What `verify_buckets` found. It is true when all is well."""

    by: list[str]
    key_types: list[str]
    num_buckets: int
    sort_by: list[str]
    num_files: int
    num_rows: int
    problems: list[Problem]
    explanations: list[str]  # Other types, counts or schemes under which the misplaced rows would be right.
    was_explained: bool = field(default=True, repr=False)  # Whether any were looked for.

    @property
    def ok(self) -> bool:
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok

    @property
    def misplaced_rows(self) -> int:
        return sum(problem.rows for problem in self.problems)

    def to_dict(self) -> dict[str, Any]:
        members = {name: value for name, value in asdict(self).items() if name != "was_explained"}
        return {"ok": self.ok, "misplaced_rows": self.misplaced_rows, **members}

    def __str__(self) -> str:
        return self.to_text()

    def to_text(self, max_problems: int = 20) -> str:
        keys = ", ".join(f"{name}:{kind}" for name, kind in zip(self.by, self.key_types, strict=False))
        claim = f"{format_count(self.num_buckets, 'bucket')} by {keys or ', '.join(self.by)}"
        claim += f", sorted by {', '.join(self.sort_by)}" if self.sort_by else ""
        checked = f"{format_count(self.num_rows, 'row')} in {format_count(self.num_files, 'file')}, {claim}"
        if self.ok:
            return f"OK: {checked}"
        lines = [f"{problem.file}: {problem.message}" for problem in self.problems[:max_problems]]
        if len(self.problems) > max_problems:
            kinds = Counter(problem.kind for problem in self.problems[max_problems:])
            lines.append(
                "and more: " + ", ".join(f"{count:,} of the kind {kind!r}" for kind, count in kinds.items())
            )
        found = (
            format_count(len(self.problems), "problem"),
            format_count(self.misplaced_rows, "misplaced row"),
        )
        lines.append(f"FAILED: {' and '.join(found)} among {checked}")
        if self.misplaced_rows and not self.explanations and self.was_explained:
            lines.append("No other type, count or scheme that was tried explains them.")
        return "\n".join([*lines, *self.explanations])
