"""The Point Cloud Library's PCD, versions .5 to .7: text, binary and compressed."""

import struct
from pathlib import Path

import numpy as np

from jaxsparse.io import _records
from jaxsparse.io._cloud import PointCloud, from_columns, require, truncated
from jaxsparse.io._records import Columns, Field, parse_count

_TYPES = {"f4", "f8", *(kind + size for kind in "iu" for size in "1248")}
_LZF_GREATEST_RATIO = 88  # its longest back-reference turns 3 bytes into 264


def read(path: Path) -> PointCloud:
    data = path.read_bytes()
    header, start = _header(data)
    fields, rows, body = _fields(header), _rows(header), memoryview(data)[start:]
    match header["data"]:
        case ["ascii"]:
            lines = _records.text_rows(body)
            if len(lines) != rows:
                raise truncated(f"{rows:,} points", f"{len(lines):,}")
            columns = _records.parse_text(lines, fields)
        case ["binary"]:
            columns = _records.parse_binary(body, fields, rows)
        case ["binary_compressed"]:
            columns = _decompress(body, fields, rows)
        case other:
            raise ValueError(
                f"DATA is {' '.join(other)[:40]!r}, and must be ascii, binary or binary_compressed"
            )
    named = {name for name, _ in columns}
    unpacked: Columns = []
    for name, values in columns:
        if name in ("rgb", "rgba") and values.ndim == 1 and "red" not in named:
            unpacked += _unpack_colour(name, values)
        elif name != "_":  # padding
            unpacked.append((name, values))
    return from_columns(unpacked)


def _header(data: bytes) -> tuple[dict[str, list[str]], int]:
    header = {}
    for words, end in _records.header_lines(data):
        key, *values = (word.lower() for word in words)
        header["fields" if key == "columns" else key] = values
        if key == "data":
            return header, end
        if not (key.isalpha() or key.startswith("#")):
            break
    raise ValueError("the header has no DATA line: the file is truncated, or is not PCD")


def _fields(header: dict[str, list[str]]) -> list[Field]:
    if not (names := header.get("fields")):
        raise ValueError("the header has no FIELDS")
    rows = []
    for key, default in [("type", "f"), ("size", "4"), ("count", "1")]:
        rows.append(header.get(key, [default] * len(names)))
        if len(rows[-1]) != len(names):
            raise ValueError(
                f"the header has {len(names)} FIELDS, but {len(rows[-1])} {key.upper()}"
            )
    fields = []
    for name, kind, size, word in zip(names, *rows, strict=True):
        count = parse_count(word, f"the COUNT of {name!r}")
        if kind + size not in _TYPES or not 0 < count < 2**20:
            raise ValueError(f"field {name!r} cannot have TYPE {kind}, SIZE {size}, COUNT {count}")
        fields.append(Field(name, np.dtype(f"<{kind}{size}"), count))
    return fields


def _rows(header: dict[str, list[str]]) -> int:
    counts = {
        key: parse_count(" ".join(header[key]), key.upper())
        for key in ("width", "height", "points")
        if key in header
    }
    if "width" not in counts and "points" not in counts:
        raise ValueError("the header has neither POINTS nor WIDTH")
    grid = counts.get("width", 0) * counts.get("height", 1)
    rows = counts.get("points", grid)
    if grid not in (0, rows):
        raise ValueError(f"the header has {rows:,} POINTS, but WIDTH x HEIGHT is {grid:,}")
    return rows


def _decompress(body: memoryview, fields: list[Field], rows: int) -> Columns:
    """Two sizes, then one LZF block that holds the fields one after the other."""
    size = rows * sum(field.size for field in fields)
    data = b""
    if size:
        packed, unpacked = struct.unpack_from("<II", body) if len(body) >= 8 else (0, 0)
        if packed + 8 > len(body):
            raise truncated(f"{packed + 8:,} compressed bytes", f"{len(body):,}")
        if size != unpacked or size > packed * _LZF_GREATEST_RATIO:
            raise truncated(f"{rows:,} points in {size:,} bytes", "a block of another size")
        lzf = require("lzf", "Reading compressed PCD")
        try:
            data = lzf.decompress(bytes(body[8 : 8 + packed]), size) or b""
        except ValueError:
            data = b""
        if len(data) != size:
            raise ValueError("the compressed points are damaged")
    columns, offset = [], 0
    for field in fields:
        columns.append((field.name, field.view(data, rows, offset, field.size)))
        offset += rows * field.size
    return columns


def _unpack_colour(name: str, values: np.ndarray) -> Columns:
    """A colour is four bytes, 0xAARRGGBB, whichever type the header gives them."""
    if values.itemsize != 4:
        return [(name, values)]
    bits = values.view("<u4")
    shifts = {"red": 16, "green": 8, "blue": 0} | ({"alpha": 24} if name == "rgba" else {})
    return [(channel, (bits >> shift).astype(np.uint8)) for channel, shift in shifts.items()]
