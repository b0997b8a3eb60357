"""Parses the comparisons of ``--where`` and ``--delete-where``.

They look like SQL, so users type SQL. Whatever SQL would read differently is refused: taken as plain text,
``kind != 'view' AND day = 3`` would be true for every row, and delete them all.
"""

import operator
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import click

_OPERATORS = {
    "<=": operator.le,
    ">=": operator.ge,
    "!=": operator.ne,
    "<>": operator.ne,
    "==": operator.eq,
    "=": operator.eq,
    "<": operator.lt,
    ">": operator.gt,
}
_COMPARISON = re.compile(rf"(.+?)\s*({'|'.join(_OPERATORS)})\s*(.*)", re.DOTALL)
_QUOTED = re.compile(r"""'(?:[^']|'')*'|"(?:[^"]|"")*\"""")
_NEEDS_QUOTES = re.compile(r"""^(null)?$|['"`‘’“”()\[\]<>=&|,;]|\s(and|or)(\s|$)""", re.IGNORECASE)


class Comparison(NamedTuple):
    column: str
    compare: Callable[[Any, Any], Any]
    value: str


def parse_comparison(text: str, option: str) -> Comparison:
    match = _COMPARISON.fullmatch(text.strip())
    if match is None:
        raise click.UsageError(f"{option} takes COL=VALUE, got {text!r}")
    column, symbol, value = match.groups()
    if _QUOTED.fullmatch(value):
        value = value[1:-1].replace(2 * value[0], value[0])
    elif _NEEDS_QUOTES.search(value):
        raise click.UsageError(
            f"{option} takes one comparison of a column with one value, and has no AND, OR, NULL or lists; got {text!r}. "
            f"If the value really is {value!r}, put it in single quotes, as in SQL"
        )
    return Comparison(column, _OPERATORS[symbol], value)
