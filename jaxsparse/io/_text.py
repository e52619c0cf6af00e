"""XYZ, PTS, TXT and CSV text, as people save it."""

import codecs
import csv
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxsparse.io import _numbers
from jaxsparse.io._cloud import AXES, PointCloud, column_names, from_columns
from jaxsparse.io._records import narrowed

_COMMENTS = ("#", "//", "%")
_FILLER = " \t,;|\"'"
_DELIMITERS = (";", "\t", "|", None, ",")  # None is any run of blanks
_ALIASES = {
    **dict.fromkeys(["easting", "east"], "x"),
    **dict.fromkeys(["northing", "north"], "y"),
    **dict.fromkeys(["elevation", "elev", "height", "altitude"], "z"),
    **{"r": "red", "g": "green", "b": "blue"},
}
_AXIS = re.compile(r"(?:(?:pos|position|point|coord)[ ._]?)?([xyz])(?:[ ._-]?(?:m|coord\w*|pos))?")
_UNIT = re.compile(r"\s*(?:\([^()]*\)|\[[^\[\]]*\])")
_COUNT = re.compile(r"[\s\"]*(\d{1,18})[\s,;|\"]*", re.ASCII)
_SPREADSHEET_ERROR = re.compile(r"#(N/A|[A-Z][A-Z/0]+[!?])\s*[,;|\t ]\s*[-+\d#]")
_LONGEST_TITLE = 50  # in lines
_COLOUR = ["red", "green", "blue"]
_PTS_FIELDS = {4: ["intensity"], 6: _COLOUR, 7: ["intensity", *_COLOUR]}


class _Table(NamedTuple):
    """A file's lines, sorted by what they are."""

    preamble: list[str]
    counts: list[int]  # a PTS file has one before each scan
    rows: list[str]
    lines: list[int]  # of each row, from 1
    delimiter: str | None


def read(path: Path, columns: Sequence[str] | None, decimal: str | None) -> PointCloud:
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal must be '.' or ',', got {decimal!r}")
    table = _sort_lines(_decode(path.read_bytes()))
    if table.counts and sum(table.counts) != len(table.rows):
        raise ValueError(
            f"its count line says {sum(table.counts):,} points, but {len(table.rows):,} rows "
            "follow: the file is truncated, or the count is wrong (correct it, or delete that line)"
        )
    header = _header(table)
    if not table.rows:
        if header is None and not table.counts:
            raise ValueError("no line holds three numbers, so there are no points")
        return from_columns((name, np.empty(0)) for name in columns or header or AXES if name)

    values = _plain_values(table, decimal) or _spelled_values(table, decimal, columns or header)
    if columns is not None:
        names = column_names(columns, len(values))
    elif header is not None:
        names = _match_header(header, len(values), table.lines[0])
    else:
        names = _default_names(table, values, is_pts=path.suffix.lower() == ".pts")
    return from_columns(
        (
            name,
            v if name.lower() in AXES or v.dtype.kind != "f" else narrowed(v, np.dtype(np.int64)),
        )
        for name, v in zip(names, values, strict=True)
    )


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        text = data.decode("utf-32")
    elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16")
    else:
        try:
            text = data.decode()
        except UnicodeDecodeError:
            text = data.decode("cp1252", errors="replace")
    if "\0" in text:
        raise ValueError("it holds zero bytes, so it is not text; save it as UTF-8")
    for odd, plain in [("\r\n", "\n"), ("\r", "\n"), ("\u2212", "-"), ("\ufeff", ""), ("\x1a", "")]:
        text = text.replace(odd, plain)
    return text if text.isascii() else re.sub("[\xa0\u2009\u202f]", " ", text)


def _split(line: str, delimiter: str | None) -> list[str]:
    if delimiter is None:
        return [cell.strip('"') for cell in line.split()]
    if '"' not in line:
        return [cell.strip() for cell in line.split(delimiter)]
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error as error:
        raise ValueError(f"the line {line[:40]!r} is not CSV ({error})") from error
    return [cell.strip() for cell in cells]


def _numbers_in(line: str, delimiter: str | None) -> int:
    cells = _split(line, delimiter)
    if delimiter is None and any(cell.endswith((",", ";")) for cell in cells[:-1]):
        return 0  # the blanks only follow the real delimiter
    return sum(_numbers.is_number(cell) for cell in cells)


def _is_row(line: str, delimiter: str | None, before_header: bool) -> bool:
    """Tells points from titles, which may hold numbers too: 'Scan 3 of 12 May 2024'."""
    cells = sum(map(bool, _split(line, delimiter)))
    numbers = _numbers_in(line, delimiter)
    if cells < 3 or before_header:
        return numbers == cells >= 3
    # A row with a bad cell is still a row, so that it is reported and not skipped.
    return numbers >= cells - 1 or (numbers >= 3 and (delimiter is not None or 2 * numbers > cells))


def _mixes_tabs_and_spaces(line: str) -> bool:
    cells = _split(line, "\t")
    return any(not _numbers.is_number(cell) and _numbers_in(cell, None) > 1 for cell in cells)


def _sort_lines(text: str) -> _Table:
    preamble: list[str] = []
    rows: list[str] = []
    counts, lines = [], []
    delimiter, seen = None, set()
    every_line = text.split("\n")
    header = next((i for i, line in enumerate(every_line[:_LONGEST_TITLE], 1) if _names(line)), 0)
    for number, line in enumerate(every_line, 1):
        bare = line.strip(_FILLER)
        if not bare or bare.isspace():
            continue
        if len(bare) < 19 and (count := _COUNT.fullmatch(line)):
            counts.append(int(count[1]))
            continue
        is_comment = bare.startswith(_COMMENTS) and not _SPREADSHEET_ERROR.match(bare)
        row = line.partition(" #")[0]
        if not rows:
            fitting = [d for d in _DELIMITERS if _is_row(row, d, number <= header)]
            if is_comment or not fitting:
                preamble.append(line)
                seen.add(line)
                continue
            delimiter = max(fitting, key=lambda d: min(3, _numbers_in(row, d)))
            if delimiter == "\t" and _mixes_tabs_and_spaces(row):
                delimiter = None
        elif is_comment or line in seen:  # files joined end to end repeat their header
            continue
        rows.append(row)
        lines.append(number)
    return _Table(preamble, counts, rows, lines, delimiter)


def _names(line: str) -> list[str] | None:
    """The names in ``line``, if x, y and z are among them."""
    line = _UNIT.sub("", line.lower()).lstrip("#/% ").removeprefix("columns:")
    for delimiter in (";", "\t", "|", ",", None):
        names = [" ".join(name.split()) for name in _split(line, delimiter)]
        for i, name in enumerate(names):
            usual = axis[1] if (axis := _AXIS.fullmatch(name)) else _ALIASES.get(name, name)
            names[i] = name if usual in names else usual
        if set(AXES) <= set(names):
            return names
    return None


def _header(table: _Table) -> list[str] | None:
    for line in reversed(table.preamble):
        if names := _names(line):
            # A comment may only mention the axes: '# x y z in metres'.
            if not (table.rows and line.lstrip().startswith(_COMMENTS)):
                return names
            first = _split(table.rows[0], table.delimiter)
            if len(_without_empty_end(names)) <= len(first) <= len(names) + 1:
                return names
    return None


def _plain_values(table: _Table, decimal: str | None) -> list[np.ndarray] | None:
    """The columns, if they are all numbers that NumPy's fast parser reads."""
    if decimal == ",":
        return None
    try:
        return list(np.loadtxt(table.rows, delimiter=table.delimiter, comments=None, ndmin=2).T)
    except ValueError:
        return None


def _spelled_values(
    table: _Table, decimal: str | None, names: Sequence[str] | None
) -> list[np.ndarray]:
    rows = [_split(row, table.delimiter) for row in table.rows]
    width = max(len(_without_empty_end(row)) for row in rows)
    if names is not None:  # a named column stays, even if it is empty
        width = max(width, min(len(rows[0]), len(_without_empty_end(names))))
    for line, row in zip(table.lines, rows, strict=True):
        if len(row) < width:
            raise ValueError(
                f"line {line:,} has {len(row)} values where others have {width}: the file is "
                f"truncated, or that line is not a point ({' '.join(row)[:60]!r})"
            )
    columns = [[row[i] for row in rows] for i in range(width)]
    if names is None:
        columns = [column for column in columns if any(column)]
    decimal = decimal or _numbers.decimal_mark(columns, table.delimiter)
    values = []
    for i, column in enumerate(columns):
        is_axis = i < 3 if names is None else i < len(names) and names[i].lower() in AXES
        if not is_axis and _is_words(column):
            values.append(np.array(column))
        else:
            values.append(_numbers.parse(column, table.lines, decimal, required=is_axis))
    return values


def _without_empty_end(cells: Sequence[str]) -> Sequence[str]:
    end = len(cells)
    while end and not cells[end - 1]:
        end -= 1
    return cells[:end]


def _is_words(column: Sequence[str]) -> bool:
    given = [cell for cell in column if cell.lower() not in _numbers.MISSING]
    return 2 * sum(map(_numbers.is_number, given)) < len(given)


def _match_header(header: list[str], width: int, line: int) -> list[str]:
    named = len(_without_empty_end(header))
    if not named <= width <= len(header):
        raise ValueError(
            f"the header names {named} columns, but line {line:,} has {width} values. If commas "
            "are both delimiters and decimal marks, save it with semicolons; or pass columns="
        )
    return [name or f"column_{i + 1}" for i, name in enumerate(header[:width])]


def _default_names(table: _Table, values: list[np.ndarray], is_pts: bool) -> list[str]:
    """x, y and z come first, unless something in the file says otherwise."""
    width, fix = len(values), "name every column with columns=, x, y and z among them"
    if table.preamble and not (last := table.preamble[-1]).lstrip().startswith(_COMMENTS):
        cells = [cell.lower() for cell in _split(last, table.delimiter) if cell]
        is_title = table.delimiter is None and not {*AXES, "lat", "lon", "id"} & set(cells)
        if len(cells) == width and not is_title:
            raise ValueError(f"its header {last[:60]!r} does not name x, y and z; {fix}")
    counts_up = width > 3 and len(table.rows) > 3 and (values[0][1:] == values[0][:-1] + 1).all()
    if counts_up and not any((column == np.round(column)).all() for column in values[1:3]):
        raise ValueError(f"its first column counts the rows, so it may not be x; {fix}")
    is_colour = width == 6 and all(_holds_bytes(column) for column in values[3:])
    if width in _PTS_FIELDS and (is_pts or is_colour):
        return [*AXES, *_PTS_FIELDS[width]]
    return column_names(None, width)


def _holds_bytes(column: np.ndarray) -> bool:
    return column.dtype.kind == "f" and narrowed(column, np.dtype(np.uint8)).dtype == np.uint8
