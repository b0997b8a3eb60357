"""Shows a lineage's stages as text, and as a graph in a notebook."""

from html import escape
from typing import Self

from fastpart.lineage.dependencies import (
    CoalesceDependency,
    PruneDependency,
    RangeDependency,
    ShuffleDependency,
)
from fastpart.lineage.operators.scans import FileScan
from fastpart.lineage.stages import Stage

# A coalesce is drastic if it cuts the tasks at least this many times over, to at most a modest cluster's cores.
_DRASTIC_FACTOR, _FEW_TASKS = 8, 32

_MOST_BOXES, _MOST_LINES, _MOST_LETTERS = 60, 12, 46
_BOX_WIDTH, _LINE_HEIGHT, _PADDING, _GAP = 356, 18, 10, 36


class Stages(list[Stage]):
    """A list of stages in running order, which a notebook draws."""

    def _repr_svg_(self) -> str:
        return _draw(self)


class Explanation(str):
    """Text that a prompt shows without quotes, and a notebook as a graph."""

    _stages: list[Stage]

    @classmethod
    def of(cls, stages: list[Stage]) -> Self:
        lines = []
        for stage in stages:
            lines += [_heading(stage), *(f"  {line}" for line in _body(stage))]
            lines += [f"  ! {line}" for line in _advice(stage)]
        explanation = cls("\n".join(lines))
        explanation._stages = stages
        return explanation

    def __repr__(self) -> str:
        return str(self)

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)

    def _repr_svg_(self) -> str:
        return _draw(self._stages)


def _heading(stage: Stage) -> str:
    numbers = sorted({parent.id for parent in stage.parents})
    after = f", after stage{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}" if numbers else ""
    return f"Stage {stage.id}: {stage.node.counted('task')}{after}"


def _body(stage: Stage) -> list[str]:
    lines = [f"{_printable(member.label)}: {member.counted('partition')}" for member in stage.members]
    if isinstance(shuffle := stage.output, ShuffleDependency):
        how = f"by {_printable(', '.join(shuffle.by))}" if shuffle.by else "round robin"
        return [*lines, f"-> shuffle {how}{', combined first' * shuffle.map_side_combine}"]
    return [*lines, "-> result" if stage.kind == "result" else "-> sample for the sort's bounds"]


def _advice(stage: Stage) -> list[str]:
    """Point out each coalesce that takes the parallelism from the work before it."""
    lines: list[str] = []
    works: dict[object, tuple[int, str]] = {}  # How many tasks the work so far could have, and its last step.
    for member in stage.members:
        before = [works[parent] for parent in member.narrow_parents if parent in works]
        width, label = max(before, default=(0, ""))
        tasks, first = member.most_partitions, next(iter(member.dependencies), None)
        if isinstance(first, RangeDependency):
            width = sum(each for each, _ in before)
        elif isinstance(first, PruneDependency):
            width = min(width, tasks)
        elif isinstance(first, CoalesceDependency) and 0 < tasks <= min(width // _DRASTIC_FACTOR, _FEW_TASKS):
            lines += [
                f"Drastic coalesce: {_printable(label)} runs in {member.counted('task')}, not {width:,}.",
                f"repartition({tasks}) keeps the {width:,} tasks, at the cost of a shuffle.",
            ]
            continue
        if (member.step is not None or isinstance(member.scan, FileScan)) and tasks >= width:
            width, label = tasks, member.label
        if width:
            works[member] = width, label
    return lines


def _printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def _box_lines(stage: Stage) -> list[tuple[str, str]]:
    """Return the text of a stage's box, as SVG attributes and a line."""
    from textwrap import wrap

    body = _body(stage)
    if len(body) > _MOST_LINES:
        half = _MOST_LINES // 2
        body = [*body[:half], f"... {len(body) - 2 * half:,} more", *body[-half:]]
    styled = [('font-weight="bold"', _heading(stage)), *(("", line) for line in body)]
    styled += [('fill="#b3261e"', line) for line in _advice(stage)[:4]]
    return [
        (style, part)
        for style, line in styled
        for part in wrap(line, _MOST_LETTERS, subsequent_indent="  ", max_lines=3, placeholder=" ...")
    ]


def _draw(stages: list[Stage]) -> str:
    """Draw each stage as a box below its parents, with an arrow from each."""
    hidden, stages = max(len(stages) - _MOST_BOXES, 0), stages[-_MOST_BOXES:]
    levels = dict.fromkeys(stages, 0)  # Counted from the last, so that a parent sits just above its reader.
    for stage in reversed(stages):
        for parent in filter(levels.__contains__, stage.parents):
            levels[parent] = max(levels[parent], levels[stage] + 1)
    rows = [[each for each in stages if levels[each] == at] for at in range(max(levels.values()), -1, -1)]
    step = _BOX_WIDTH + _GAP
    width, top = max(map(len, rows)) * step + _GAP, _PADDING + 2 * _LINE_HEIGHT * bool(hidden)
    shapes = [f'<text x="{_GAP}" y="{_LINE_HEIGHT}">after {hidden:,} earlier stages</text>'] if hidden else []
    arrows: list[str] = []
    feet: dict[Stage, tuple[int, int]] = {}
    for row in rows:
        bottom = top
        for column, stage in enumerate(row):
            left, lines = (width - len(row) * step + _GAP) // 2 + column * step, _box_lines(stage)
            height, middle = len(lines) * _LINE_HEIGHT + 2 * _PADDING, left + _BOX_WIDTH // 2
            shapes.append(
                f'<rect x="{left}" y="{top}" width="{_BOX_WIDTH}" height="{height}" rx="6" fill="#eef3fb" stroke="#456"/>'
            )
            shapes += [
                f'<text x="{left + _PADDING}" y="{top + _PADDING // 2 + at * _LINE_HEIGHT}" {style}>{escape(line)}</text>'
                for at, (style, line) in enumerate(lines, 1)
            ]
            for parent in filter(feet.__contains__, dict.fromkeys(stage.parents)):
                x, y = feet[parent]
                # An arrow that skips a row goes down the gap beside its box, not under the boxes between.
                lane = x - step // 2 if levels[parent] > levels[stage] + 1 else x
                route = f"M{x} {y} L{lane} {y + _GAP // 3} V{top - _GAP * 2 // 3} L{middle} {top - 8}"
                arrows.append(f'<path d="{route}" fill="none" stroke="#456"/>')
                arrows.append(f'<path d="M{middle - 5} {top - 8} h10 l-5 8 z" fill="#456"/>')
            feet[stage], bottom = (middle, top + height), max(bottom, top + height)
        top = bottom + _GAP
    height = top - _GAP + _PADDING
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
        'font-family="monospace" font-size="12" xml:space="preserve">'
        f'<rect width="{width}" height="{height}" fill="white"/>{"".join(arrows + shapes)}</svg>'
    )
