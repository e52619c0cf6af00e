"""The parts that PLY and PCD share: a text header, then records of declared types."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from jaxsparse.io._cloud import AXES, truncated

Columns = list[tuple[str, np.ndarray]]


@dataclasses.dataclass
class Field:
    name: str
    dtype: np.dtype
    count: int = 1

    @property
    def size(self) -> int:
        return self.dtype.itemsize * self.count

    def view(self, body: bytes | memoryview, rows: int, offset: int, stride: int) -> np.ndarray:
        """This field's values, where they lie in ``body``."""
        shape, strides = (rows, self.count), (stride, self.dtype.itemsize)
        values = np.ndarray(shape, self.dtype, body, offset if rows else 0, strides)
        return values[:, 0] if self.count == 1 else values


def header_lines(data: bytes) -> Iterator[tuple[list[str], int]]:
    """The words of each line that has any, and the offset of the next line."""
    start = 3 if data.startswith(b"\xef\xbb\xbf") else 0
    while start < len(data):
        end = data.find(b"\n", start) + 1 or len(data)
        if words := data[start:end].split():
            yield [word.decode(errors="replace") for word in words], end
        start = end


def parse_count(word: str, what: str) -> int:
    if not (word.isascii() and word.isdigit() and len(word) < 20):
        raise ValueError(f"the header gives {word[:40]!r} as {what}, which is not a count")
    return int(word)


def text_rows(body: memoryview) -> list[bytes]:
    return [line for line in bytes(body).rstrip(b"\x1a\0").splitlines() if line.strip()]


def parse_binary(body: memoryview, fields: Sequence[Field], rows: int) -> Columns:
    stride = sum(field.size for field in fields)
    if rows * stride > len(body):
        raise truncated(f"{rows:,} points of {stride:,} bytes", f"{len(body):,} bytes")
    columns, offset = [], 0
    for field in fields:
        columns.append((field.name, field.view(body, rows, offset, stride)))
        offset += field.size
    return columns


def parse_text(lines: Sequence[bytes], fields: Sequence[Field]) -> Columns:
    """Fields get their declared types, but coordinates keep every digit that was written."""
    width = sum(field.count for field in fields)
    try:
        table = np.loadtxt(lines, comments=None, ndmin=2) if lines else np.empty((0, width))
    except ValueError:
        table = np.empty((0, 0))
    if table.shape != (len(lines), width):
        raise _bad_row(lines, width)
    columns, start = [], 0
    for field in fields:
        values = table[:, start] if field.count == 1 else table[:, start : start + field.count]
        if field.name.lower() not in AXES:
            values = narrowed(values, field.dtype)
        columns.append((field.name, values))
        start += field.count
    return columns


def narrowed(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """``values`` as ``dtype``, or as they were if they do not fit: writers do mislabel them."""
    with np.errstate(invalid="ignore", over="ignore"):
        cast = values.astype(dtype)
    fits = np.isinf(cast) == np.isinf(values) if dtype.kind == "f" else cast == values
    return cast if fits.all() else values


def _bad_row(lines: Sequence[bytes], width: int) -> ValueError:
    for row, line in enumerate(lines, 1):
        words = line.split()
        if len(words) != width:
            return ValueError(
                f"point {row:,} has {len(words)} values, but the header declares {width}: "
                "the file is truncated, or its header is wrong"
            )
        for word in words:
            try:
                float(word)
            except ValueError:
                shown = word[:40].decode(errors="replace")
                return ValueError(f"point {row:,} holds {shown!r}, which is not a number")
    return ValueError("the points are not plain numbers")
