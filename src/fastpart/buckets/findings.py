"""What a verification found."""

from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any

from fastpart._sizes import format_count
from fastpart.layouts.verifying import Problem


@dataclass(frozen=True)
class Verification:
    """The result of `verify_buckets`. It is truthy if no problem was found, and it prints as a report.

    Attributes:
        ok: Whether no problem was found.
        problems: A `Problem` for each fault that was found.
        misplaced_rows: The number of rows that are in the wrong bucket.
        explanations: Sentences that name other key types, bucket counts or schemes under which the misplaced rows would
            be in the right buckets.
        by, key_types, num_buckets, sort_by: The layout that the table was checked against.
        num_files, num_rows: The numbers of files and rows that were checked.
    """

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
        """Return the attributes as a dict that can be written as JSON."""
        members = {name: value for name, value in asdict(self).items() if name != "was_explained"}
        return {"ok": self.ok, "misplaced_rows": self.misplaced_rows, **members}

    def __str__(self) -> str:
        return self.to_text()

    def to_text(self, max_problems: int = 20) -> str:
        """Return the report as text.

        Args:
            max_problems: How many problems to list. Any others are only counted by kind.
        """
        checked = f"{format_count(self.num_rows, 'row')} in {format_count(self.num_files, 'file')}, {self._describe_layout()}"
        if self.ok:
            return f"OK: {checked}"
        lines = [f"{problem.file}: {problem.message}" for problem in self.problems[:max_problems]]
        if len(self.problems) > max_problems:
            kinds = Counter(problem.kind for problem in self.problems[max_problems:])
            lines.append(
                "and more: " + ", ".join(f"{count:,} of the kind {kind!r}" for kind, count in kinds.items())
            )
        problems = format_count(len(self.problems), "problem")
        lines.append(
            f"FAILED: {problems} and {format_count(self.misplaced_rows, 'misplaced row')} among {checked}"
        )
        if self.misplaced_rows and not self.explanations and self.was_explained:
            lines.append("No other type, count or scheme that was tried explains them.")
        return "\n".join([*lines, *self.explanations])

    def _describe_layout(self) -> str:
        typed_keys = [f"{name}:{type_name}" for name, type_name in zip(self.by, self.key_types, strict=False)]
        layout = f"{format_count(self.num_buckets, 'bucket')} by {', '.join(typed_keys or self.by)}"
        if self.sort_by:
            layout += f", sorted by {', '.join(self.sort_by)}"
        return layout
