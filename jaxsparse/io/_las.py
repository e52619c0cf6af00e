"""LAS and LAZ, through laspy. Its buffers follow the header, so the header is checked first."""

import contextlib
import copy
import struct
from collections.abc import Container, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, BinaryIO

import numpy as np

from jaxsparse.io._cloud import PointCloud, from_columns, require, truncated
from jaxsparse.io._records import Columns

_SHORTEST_HEADER, _RECORD_HEADER, _EXTENDED_RECORD_HEADER = 227, 54, 60
_BATCH_BYTES = 2**24
_MOST_EXTRA_FIELDS = 341  # their descriptions, of 192 bytes each, share a record of under 64 KiB
_RAW_AXES = ("X", "Y", "Z")
# How many separately compressed layers each LASzip item has, in LAS 1.4. Extra bytes have one each.
_LAYERS = {10: 9, 11: 1, 12: 2, 13: 1}


def read(path: Path) -> PointCloud:
    laspy = require("laspy", "Reading LAS and LAZ")
    size = path.stat().st_size
    with path.open("rb") as file:
        _check_preamble(file.read(_SHORTEST_HEADER), size)
        file.seek(0)
        with _decoding():
            header = laspy.LasHeader.read_from(file)
        end = _check_extended_records(file, header, size)
        count, record = header.point_count, header.point_format.size
        backend = laspy.LazBackend.Lazrs
        if header.are_points_compressed and count:
            # The parallel decoder stays within each chunk's bytes, but buffers whole chunks.
            if _check_chunks(file, header, size) * record <= _BATCH_BYTES:
                backend = laspy.LazBackend.LazrsParallel
        elif count * record > (held := end - header.offset_to_point_data):
            raise truncated(f"{count:,} points", f"{max(0, held) // record:,}")
        file.seek(0)
        with _decoding():
            reader = laspy.open(file, closefd=False, laz_backend=backend)
            batches = [batch.array for batch in reader.chunk_iterator(_BATCH_BYTES // record)]
            header = reader.header
            records = np.concatenate(batches or [np.empty(0, header.point_format.dtype())])
            points = laspy.ScaleAwarePointRecord(
                records, header.point_format, header.scales, header.offsets
            )
            columns = _columns(points)
    cloud = from_columns(columns)
    return PointCloud(cloud.points, cloud.fields, header)


def _columns(points: Any) -> Columns:
    columns = {}
    for name in points.point_format.dimension_names:
        with np.errstate(over="ignore", invalid="ignore"):
            values = np.asarray(points[name.lower() if name in _RAW_AXES else name])
        # Extra bytes may repeat a standard name in another case.
        columns[f"extra_{name.lower()}" if name.lower() in columns else name.lower()] = values
    return list(columns.items())


@contextlib.contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    except BaseException as error:  # a panic in the LAZ decoder is not an Exception
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise ValueError(f"it is truncated or damaged ({type(error).__name__}: {error})") from error


def _unpack(file: BinaryIO, offset: int, layout: str) -> tuple[int, ...]:
    file.seek(offset)
    data = file.read(struct.calcsize(layout))
    if len(data) < struct.calcsize(layout):
        raise truncated(f"data at byte {offset:,}", "less")
    return struct.unpack(layout, data)


def _check_preamble(start: bytes, size: int) -> None:
    if not start.startswith(b"LASF"):
        raise ValueError("it does not start with 'LASF', so it is not a LAS or LAZ file")
    if len(start) < _SHORTEST_HEADER:
        raise ValueError("the file is truncated inside its header")
    points_start, records = struct.unpack_from("<II", start, 96)
    if not _SHORTEST_HEADER + records * _RECORD_HEADER <= points_start <= size:
        raise truncated(
            f"{records:,} records, then points at byte {points_start:,}", f"{size:,} bytes"
        )


def _check_extended_records(file: BinaryIO, header: Any, size: int) -> int:
    """Returns where the points must end."""
    at = header.start_of_first_evlr
    for _ in range(header.number_of_evlrs):
        if at + _EXTENDED_RECORD_HEADER <= size:
            at += _unpack(file, at + 20, "<Q")[0]
        at += _EXTENDED_RECORD_HEADER
        if at > size:
            raise truncated(f"records up to byte {at:,}", f"{size:,} bytes")
    return header.start_of_first_evlr if header.number_of_evlrs else size


def _check_chunks(file: BinaryIO, header: Any, size: int) -> int:
    """Checks the sizes that the LAZ decoder allocates from. Returns the largest chunk's points."""
    lazrs = require("lazrs", "Reading LAZ")
    with _decoding():
        description = header.vlrs.get("LasZipVlr")[0].record_data
        vlr = lazrs.LazVlr(description)
        items = list(struct.iter_unpack("<HHH", description[34:]))
    start, record = header.offset_to_point_data, header.point_format.size
    if vlr.item_size() != record:
        raise ValueError(f"its header gives points both {record} and {vlr.item_size()} bytes")
    if description[0] == 1:  # the oldest compressor has no chunks
        return _BATCH_BYTES
    (table,) = _unpack(file, start, "<q")
    if table == -1:  # written to a stream, which puts the offset last
        (table,) = _unpack(file, size - 8, "<q")
    if not start < table <= size - 8 or _unpack(file, table + 4, "<I")[0] > (table - start) // 4:
        raise truncated(f"a table of chunks at byte {table:,}", "none there")
    file.seek(start)
    with _decoding():
        chunks = lazrs.read_chunk_table(file, vlr)
    if sum(length for _, length in chunks) > table - start:
        raise ValueError("its table of compressed chunks is damaged")

    layers = sum(_LAYERS.get(kind, length) for kind, length, _ in items if kind >= 10)
    at, room = start + 8, 0
    for points, length in chunks:
        if layers and length:
            points, *layer_sizes = _unpack(file, at + record, f"<{1 + layers}I")
            if sum(layer_sizes) > length:
                raise ValueError(f"the compressed chunk at byte {at:,} is damaged")
        at, room = at + length, room + points
    if header.point_count > room:
        raise truncated(f"{header.point_count:,} points", f"at most {room:,}")
    return max(points for points, _ in chunks)


def write(path: Path, cloud: PointCloud, compress: bool) -> None:
    laspy = require("laspy", "Writing LAS and LAZ")
    if compress:
        require("lazrs", "Writing LAZ")
    if not np.isfinite(cloud.points).all():
        raise ValueError("LAS cannot hold points that are not finite; drop them, or write a .ply")
    header = _new_header(laspy, cloud)
    standard = {d.name: d for d in header.point_format.standard_dimensions}
    fields = _narrow_fields(cloud, standard)
    for name, values in fields:
        if name not in standard:
            if len(name.encode()) > 32:
                raise ValueError(f"LAS allows a name 32 bytes, and {name!r} is longer; rename it")
            if name in ("header", "scales", "offsets", "_points"):
                raise ValueError(f"laspy keeps the name {name!r} for itself; rename that field")
            kind = np.dtype((values.dtype, values.shape[1:]))
            header.add_extra_dim(laspy.ExtraBytesParams(name, kind))
    las = laspy.LasData(header, laspy.ScaleAwarePointRecord.zeros(len(cloud), header=header))
    las.x, las.y, las.z = cloud.points.astype(np.float64).T
    for name, values in fields:
        las.points[name] = _fitted(name, values, standard[name]) if name in standard else values
    with path.open("wb") as file:
        las.write(file, do_compress=compress)


def _narrow_fields(cloud: PointCloud, standard: Container[str]) -> Columns:
    """LAS has room for three values under one name, so a wider field is split as in PLY."""
    fields = []
    for name, values in cloud.fields.items():
        if values.shape[1:] == (1,):
            fields.append((name, values[:, 0]))
        elif values.ndim == 1 or values.shape[1] in (2, 3) or name in standard:
            fields.append((name, values))
        else:
            fields += [(f"{name}_{i}", column) for i, column in enumerate(values.T)]
    if (extra := sum(name not in standard for name, _ in fields)) > _MOST_EXTRA_FIELDS:
        raise ValueError(f"LAS allows {_MOST_EXTRA_FIELDS} extra fields, not {extra}; write a .ply")
    return fields


def _new_header(laspy: ModuleType, cloud: PointCloud) -> Any:
    points = cloud.points.astype(np.float64) if len(cloud) else np.zeros((1, 3))
    if cloud.las_header is not None:
        header = copy.deepcopy(cloud.las_header)
        header.remove_extra_dims(list(header.point_format.extra_dimension_names))
        for records in (header.vlrs, header.evlrs or []):  # an index of chunks that will move
            records[:] = [record for record in records if record.user_id != "copc"]
        if (abs(points - header.offsets) < header.scales * (2**31 - 1)).all():
            return header
    else:
        point_format = 8 if "nir" in cloud.fields else 7 if "red" in cloud.fields else 6
        header = laspy.LasHeader(point_format=point_format, version="1.4")
        header.global_encoding.wkt = True
    # The finest power of ten, down to a micrometre, that lets 32 bits span the cloud.
    header.offsets = np.round((points.min(0) + points.max(0)) / 2)
    reach = abs(points - header.offsets).max(0).clip(2000)
    header.scales = 10.0 ** np.ceil(np.log10(reach / 2.1e9))
    return header


def _fitted(name: str, values: np.ndarray, dimension: Any) -> np.ndarray:
    """``values`` for one of the fields whose type LAS fixes."""
    if name == "intensity" and values.dtype.kind == "f" and ((values >= 0) & (values <= 1)).all():
        values = np.round(values * 65535.0)  # LAS asks for intensity scaled to 16 bits
    if values.ndim == 1 and dimension.dtype is not None and dimension.dtype.kind == "f":
        return values
    low, high = dimension.min, dimension.max
    if values.ndim != 1 or not ((values >= low) & (values <= high) & (values % 1 == 0)).all():
        raise ValueError(
            f"LAS keeps {name!r} as one whole number from {low} to {high}, which these values "
            "are not; give the field another name, or write a .ply"
        )
    return values.astype(dimension.dtype or np.uint8)
