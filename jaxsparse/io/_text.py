"""XYZ, PTS, TXT and CSV text, as people save it."""

import codecs
import csv
import functools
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
    **dict.fromkeys(["elevation", "elev", "altitude", "height"], "z"),  # the first one there wins
}
# Words that show a line to be a header, where blanks would let it pass for a title.
_COLUMN_WORDS = {*AXES, *_ALIASES, "lat", "latitude", "lon", "longitude", "id", "index", "time"}
_COLUMN_WORDS |= {"timestamp", "intensity", "label", "e", "n", "h", "px", "py", "pz"}
_COLUMN_WORDS -= {"east", "north"}
_INTRODUCTION = re.compile(
    r"^(?:[\w ]+:\s|(?:columns|fields|format|coordinates)(?::| are | +(?=\w)))"
)
_END_COMMENT = re.compile(r"(?<=\d)\s+#|\s#\s")  # and not the mark in 'tree #2' or ', #ff0000'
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
        last = table.preamble[-1] if table.preamble else ""
        if not last.lstrip().startswith(_COMMENTS) and _numbers_in(last, None) >= 3:
            raise ValueError(
                f"the line {last[:60]!r} may be a title or a point; if it is a point, "
                "put the header on a line that is not a comment"
            )
        return from_columns((name, np.empty(0)) for name in columns or header or AXES if name)

    if header is None:
        _refuse_numbered_header(table)
    values = _plain_values(table, decimal) or _spelled_values(table, decimal, columns or header)
    if columns is not None:
        names = column_names(columns, len(values))
    elif header is not None:
        names = _match_header(header, len(values), table.lines[0])
    else:
        names = _default_names(table, values, is_pts=path.suffix.lower() == ".pts")
    return from_columns(
        (name, v if name.lower() in AXES else _whole_if_exact(v))
        for name, v in zip(names, values, strict=True)
    )


def _whole_if_exact(column: np.ndarray) -> np.ndarray:
    if column.dtype.kind != "f" or _numbers.may_be_rounded(column):
        return column
    return narrowed(column, np.dtype(np.int64))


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


def _is_odd_row(line: str, delimiter: str | None, under_header: bool) -> bool:
    """A first row with gaps or many words, which would otherwise be skipped as a title."""
    cells = _split(line, delimiter)
    numbers = _numbers_in(line, delimiter)
    is_wordless = all(c.lower() in _numbers.MISSING or _numbers.is_number(c) for c in cells)
    if under_header:
        return numbers > 0 or (is_wordless and any(cell.strip("-") for cell in cells))
    return is_wordless and len(cells) >= 3 and numbers >= 2


def _without_comment(line: str) -> str:
    for mark in _END_COMMENT.finditer(line) if "#" in line else ():
        if line.count('"', 0, mark.start()) % 2 == 0:
            return line[: mark.start()]
    return line


def _find_header(lines: Sequence[str]) -> tuple[int, Sequence[str | None]]:
    """The number of the last line above the rows that names the axes, and its delimiter.

    There is no delimiter if that line is a comment, which titles may follow.
    """
    header = 0
    delimiters: list[str | None] = []
    for number, line in enumerate(lines[:_LONGEST_TITLE], 1):
        is_comment = line.strip(_FILLER).startswith(_COMMENTS)
        if fitting := [d for d in _DELIMITERS if _names(line, [d])]:
            if not (is_comment and delimiters):
                header, delimiters = number, [] if is_comment else fitting[:1]
        elif header and not is_comment:
            odd = any(len(_split(line, d)) >= 3 and _numbers_in(line, d) > 1 for d in delimiters)
            if odd or any(_is_row(line, d, False) for d in _DELIMITERS):
                break
    return header, delimiters


def _mixes_tabs_and_spaces(line: str) -> bool:
    cells = _split(line, "\t")
    return any(not _numbers.is_number(cell) and _numbers_in(cell, None) > 1 for cell in cells)


def _sort_lines(text: str) -> _Table:
    preamble: list[str] = []
    rows: list[str] = []
    counts, lines = [], []
    delimiter, seen = None, set()
    every_line = text.split("\n")
    header, header_delimiters = _find_header(every_line)
    for number, line in enumerate(every_line, 1):
        bare = line.strip(_FILLER)
        if not bare or bare.isspace():
            continue
        if len(bare) < 19 and (count := _COUNT.fullmatch(line)):
            counts.append(int(count[1]))
            continue
        is_comment = bare.startswith(_COMMENTS) and not _SPREADSHEET_ERROR.match(bare)
        row = _without_comment(line)
        if not rows:
            fitting = [d for d in _DELIMITERS if _is_row(row, d, number <= header)]
            if not fitting and number > header:
                tried = header_delimiters or _DELIMITERS
                fitting = [d for d in tried if _is_odd_row(row, d, bool(header_delimiters))]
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


def _names(
    line: str, delimiters: Sequence[str | None] = (";", "\t", "|", ",", None)
) -> list[str] | None:
    """The names in ``line``, if x, y and z are among them."""
    line = _INTRODUCTION.sub("", _UNIT.sub("", line.lower()).lstrip("#/% "))
    for delimiter in delimiters:
        names = [" ".join(name.split()) for name in _split(line, delimiter)]
        for i, name in enumerate(names):
            if (axis := _AXIS.fullmatch(name)) and axis[1] not in names:
                names[i] = axis[1]
        colours = {name[0]: name for name in _COLOUR} if {*"rgb"} <= set(names) else {}
        for alias, usual in (_ALIASES | colours).items():
            if alias in names and usual not in names:
                names[names.index(alias)] = usual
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
            reorders = sorted(names[:3]) == [*AXES] != names[:3]
            if reorders or len(_without_empty_end(names)) <= len(first) <= len(names) + 1:
                return names
    return None


def _refuse_numbered_header(table: _Table) -> None:
    """pandas heads unnamed columns with 0, 1, 2, which would pass for a point."""
    first, *others = (_split(row, table.delimiter) for row in table.rows[:2])
    is_numbered = first == [str(i) for i in range(len(first))]
    if is_numbered and others and not any(cell.lstrip("-").isdigit() for cell in others[0][:3]):
        raise ValueError(
            f"line {table.lines[0]:,} may number the columns or be a point; delete it or put "
            "names there, or, if it is a point, write its 0 as 0.0"
        )


def _plain_values(table: _Table, decimal: str | None) -> list[np.ndarray] | None:
    """The columns, if they are all numbers that NumPy's fast parser reads."""
    if decimal == ",":
        return None
    load = functools.partial(np.loadtxt, table.rows, delimiter=table.delimiter, comments=None)
    try:
        columns = list(load(ndmin=2).T)
    except ValueError:
        return None
    for i, column in enumerate(columns):
        if _numbers.may_be_rounded(column):
            columns[i] = _numbers.exact(load(dtype=str, usecols=i, ndmin=1).tolist(), column)
    return columns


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
    for last in table.preamble[-1:]:
        cells = [cell for cell in _split(last.lower().lstrip("#/% "), table.delimiter) if cell]
        needed = 2 if last.lstrip().startswith(_COMMENTS) else int(table.delimiter is None)
        if (
            len(cells) == width
            and len(_COLUMN_WORDS.intersection(cells)) >= needed
            and not _names(last)
        ):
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
