"""Numbers as people and spreadsheets spell them."""

import re
from collections.abc import Sequence

import numpy as np

MISSING = frozenset({"", "na", "n/a", "#n/a", "null", "none", "-"})
_GROUP_MARKS = " '\u2019"


def _pattern(decimal: str, group: str) -> re.Pattern[str]:
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{group}{_GROUP_MARKS}]\d{{3}})+)"
    digits = rf"(?:{whole}(?:[{decimal}]\d*)?|[{decimal}]\d+)"
    return re.compile(rf"[+-]?(?:{digits}(?:e[+-]?\d+)?|nan|inf(?:inity)?)", re.I | re.ASCII)


_SPELLING = {".": _pattern(".", ","), ",": _pattern(",", ".")}
_TO_PLAIN = {
    ".": str.maketrans("", "", "," + _GROUP_MARKS),
    ",": str.maketrans(",", ".", "." + _GROUP_MARKS),
}


def is_number(cell: str, decimal: str | None = None) -> bool:
    return any(_SPELLING[mark].fullmatch(cell) for mark in decimal or ".,")


def decimal_mark(columns: Sequence[Sequence[str]], delimiter: str | None) -> str:
    """The mark of the first cell that reads in one way only."""
    with_comma, has_point = None, False
    for column in columns:
        for cell in column:
            if "," in cell or "." in cell:
                marks = [mark for mark in ".," if is_number(cell, mark)]
                if len(marks) == 1:
                    return marks[0]
                if marks and "," in cell:
                    with_comma = cell
                has_point |= bool(marks) and "." in cell
    if with_comma is None:
        return "."
    if delimiter == ";" and not has_point:  # semicolons are there because commas are decimal
        return ","
    raise ValueError(
        f"the comma in {with_comma!r} may mark decimals or thousands; "
        "say which with decimal=',' or decimal='.'"
    )


def parse(column: Sequence[str], lines: Sequence[int], decimal: str, required: bool) -> np.ndarray:
    """A column's values. A missing one is NaN, unless the column is ``required``."""
    spelling, to_plain = _SPELLING[decimal], _TO_PLAIN[decimal]
    values = np.full(len(column), np.nan)
    for row, cell in enumerate(column):
        if spelling.fullmatch(cell):
            values[row] = float(cell.translate(to_plain))
        elif required or cell.lower() not in MISSING:
            hint = f" with {decimal!r} as the decimal mark" if is_number(cell) else ""
            raise ValueError(
                f"line {lines[row]:,} holds {cell[:40]!r}, which is not a number{hint}"
            )
    return exact(column, values) if may_be_rounded(values) else values


def may_be_rounded(values: np.ndarray) -> bool:
    """Whether some are past the whole numbers that float64 holds, as nanosecond times are."""
    return bool((abs(values) >= 2**53).any())


def exact(column: Sequence[str], rounded: np.ndarray) -> np.ndarray:
    """The column as int64 if it is written so, and otherwise ``rounded``."""
    try:
        return np.array([int(cell) for cell in column], np.int64)
    except (ValueError, OverflowError):
        return rounded
