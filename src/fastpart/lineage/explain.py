"""Shows a lineage's stages as text, and as a graph in a notebook."""

from html import escape
from typing import Self

from fastpart.lineage.stage_text import describe_heading, describe_operations, describe_stages, list_warnings
from fastpart.lineage.stages import Stage

# What a drawing shows before it leaves some out.
_MAX_BOXES = 60
_MAX_OPERATION_LINES = 12
_MAX_WARNING_LINES = 4
_MAX_LINE_LETTERS = 46

# In pixels.
_BOX_WIDTH = 356
_LINE_HEIGHT = 18
_PADDING = 10
_GAP = 36
_COLUMN_WIDTH = _BOX_WIDTH + _GAP


class Stages(list[Stage]):
    """A list of stages in running order, which a notebook draws."""

    def _repr_svg_(self) -> str:
        return _draw(self)


class Explanation(str):
    """Text that a prompt shows without quotes, and a notebook as a graph."""

    _stages: list[Stage]

    @classmethod
    def of(cls, stages: list[Stage]) -> Self:
        explanation = cls(describe_stages(stages))
        explanation._stages = stages
        return explanation

    def __repr__(self) -> str:
        return str(self)

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)

    def _repr_svg_(self) -> str:
        return _draw(self._stages)


def _list_box_lines(stage: Stage) -> list[tuple[str, str]]:
    """Return the text of a stage's box, as SVG attributes and a line."""
    from textwrap import wrap

    body = describe_operations(stage)
    if len(body) > _MAX_OPERATION_LINES:
        half = _MAX_OPERATION_LINES // 2
        body = [*body[:half], f"... {len(body) - 2 * half:,} more", *body[-half:]]
    styled = [('font-weight="bold"', describe_heading(stage)), *(("", line) for line in body)]
    styled += [('fill="#b3261e"', line) for line in list_warnings(stage)[:_MAX_WARNING_LINES]]
    return [
        (style, part)
        for style, line in styled
        for part in wrap(line, _MAX_LINE_LETTERS, subsequent_indent="  ", max_lines=3, placeholder=" ...")
    ]


def _assign_levels(stages: list[Stage]) -> dict[Stage, int]:
    """Number the rows of the drawing from the last stage up, so that a parent sits just above its reader."""
    levels = dict.fromkeys(stages, 0)
    for stage in reversed(stages):
        for parent in stage.parents:
            if parent in levels:
                levels[parent] = max(levels[parent], levels[stage] + 1)
    return levels


def _draw_box(stage: Stage, left: int, top: int) -> tuple[str, int]:
    """Return a stage's box, and its height."""
    lines = _list_box_lines(stage)
    height = len(lines) * _LINE_HEIGHT + 2 * _PADDING
    box = f'<rect x="{left}" y="{top}" width="{_BOX_WIDTH}" height="{height}" rx="6" fill="#eef3fb" stroke="#456"/>'
    for number, (style, line) in enumerate(lines, start=1):
        baseline = top + _PADDING // 2 + number * _LINE_HEIGHT
        box += f'<text x="{left + _PADDING}" y="{baseline}" {style}>{escape(line)}</text>'
    return box, height


def _draw_arrow(start: tuple[int, int], end: tuple[int, int], skips_row: bool) -> str:
    (start_x, start_y), (end_x, end_y) = start, end
    # An arrow that skips a row goes down the gap beside its box, not under the boxes between.
    lane = start_x - _COLUMN_WIDTH // 2 if skips_row else start_x
    route = (
        f"M{start_x} {start_y} L{lane} {start_y + _GAP // 3} V{end_y - _GAP * 2 // 3} L{end_x} {end_y - 8}"
    )
    head = f'<path d="M{end_x - 5} {end_y - 8} h10 l-5 8 z" fill="#456"/>'
    return f'<path d="{route}" fill="none" stroke="#456"/>{head}'


def _draw(stages: list[Stage]) -> str:
    """Draw each stage as a box below its parents, with an arrow from each."""
    num_hidden, stages = max(len(stages) - _MAX_BOXES, 0), stages[-_MAX_BOXES:]
    levels = _assign_levels(stages)
    rows: list[list[Stage]] = [[] for _ in range(max(levels.values()) + 1)]
    for stage in stages:
        rows[levels[stage]].append(stage)
    width, top = max(map(len, rows)) * _COLUMN_WIDTH + _GAP, _PADDING
    shapes, arrows = [], []
    if num_hidden:
        shapes.append(f'<text x="{_GAP}" y="{_LINE_HEIGHT}">after {num_hidden:,} earlier stages</text>')
        top += 2 * _LINE_HEIGHT
    arrow_starts: dict[Stage, tuple[int, int]] = {}  # The middle of each box's lower edge.
    for row in reversed(rows):
        bottom, margin = top, (width - len(row) * _COLUMN_WIDTH + _GAP) // 2
        for column, stage in enumerate(row):
            left = margin + column * _COLUMN_WIDTH
            middle = left + _BOX_WIDTH // 2
            box, box_height = _draw_box(stage, left, top)
            shapes.append(box)
            for parent in dict.fromkeys(stage.parents):
                if parent in arrow_starts:
                    skips_row = levels[parent] > levels[stage] + 1
                    arrows.append(_draw_arrow(arrow_starts[parent], (middle, top), skips_row))
            arrow_starts[stage] = (middle, top + box_height)
            bottom = max(bottom, top + box_height)
        top = bottom + _GAP
    height = top - _GAP + _PADDING
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
        'font-family="monospace" font-size="12" xml:space="preserve">'
        f'<rect width="{width}" height="{height}" fill="white"/>{"".join(arrows + shapes)}</svg>'
    )
