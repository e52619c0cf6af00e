"""Every kernel in plain JAX: the definition that the native kernels are tested against.

Each function takes arrays, then static keywords, and returns a tuple of arrays. Derivatives and
batching belong to the primitives, so nothing here is differentiated or mapped.

A *table* is int32 ``[runs, rows, 2]``. Entry ``(first, bits)`` lists one row's neighbours along the
last axis: tap ``run * width + b`` is present if bit ``b`` is set, and reads the row
``first + popcount(bits below b)``. Empty runs and padding rows are all zeros.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxsparse._limits import MAX_COORD, MISSING, NOT_FINITE, SATURATED

Arrays = tuple[Array, ...]
Ints = tuple[int, ...]


def accumulator(dtype: DTypeLike) -> np.dtype:
    """The dtype in which sums of ``dtype`` are kept."""
    return np.dtype(np.float64 if np.dtype(dtype) == np.float64 else np.float32)


def live(rows: int, count: Array) -> Array:
    """Which of ``rows`` rows are live."""
    return _iota(rows) < count


def masked(values: Array, count: Array) -> Array:
    """``values`` with zeros in its padding rows."""
    keep = live(values.shape[0], count).reshape((-1,) + (1,) * (values.ndim - 1))
    return jnp.where(keep, values, jnp.zeros((), values.dtype))


def take(values: Array, rows: Array, fill: int = 0) -> Array:
    """``values[rows]``, with ``fill`` for rows outside the buffer."""
    if values.shape[0] == 0:
        return jnp.full(rows.shape + values.shape[1:], fill, values.dtype)
    return values.at[rows].get(mode="fill", fill_value=fill, wrap_negative_indices=False)


def pinned(values: Array, valid: Array) -> Array:
    """The ``valid`` rows of ``values``, and zeros, such that every reader sees the same bits.

    XLA repeats cheap arithmetic in each of its readers, through ``optimization_barrier`` too, and
    may round it differently in each. It never repeats a scatter.
    """
    rows = jnp.where(valid, _iota(len(values)), MISSING)
    return jnp.zeros_like(values).at[rows].set(values, mode="drop")


def neighbours(table: Array, tap: Array | int, width: int) -> Array:
    """The row that ``tap`` reads for each row of ``table``, or ``MISSING``."""
    entry = table[tap // width]
    bits = lax.bitcast_convert_type(entry[:, 1], jnp.uint32)
    bit = jnp.uint32(1) << jnp.asarray(tap % width, jnp.uint32)
    below = lax.population_count(bits & (bit - 1)).astype(jnp.int32)
    return jnp.where((bits & bit) != 0, entry[:, 0] + below, MISSING)


def _iota(size: int) -> Array:
    return lax.iota(jnp.int32, size)


def _total(values: Array) -> Array:
    return jnp.sum(values, dtype=jnp.int32)


def box(keys: Array, valid: Array) -> tuple[Array, Array]:
    """The lowest and highest value in each column of the valid rows."""
    limits = np.iinfo(keys.dtype) if keys.dtype.kind == "i" else jnp.finfo(keys.dtype)
    starts = [np.array(limit, keys.dtype) for limit in (limits.max, limits.min)]
    columns = [keys[:, column] for column in range(keys.shape[1])]
    # One pass with a result for each column. Reducing the narrow array is many times slower.
    low, high = lax.reduce(
        [[jnp.where(valid, column, start) for column in columns] for start in starts],
        [[start] * len(columns) for start in starts],
        lambda a, b: [list(map(lax.min, a[0], b[0])), list(map(lax.max, a[1], b[1]))],
        (0,),
    )
    return jnp.stack(low), jnp.stack(high)


def _too_wide(low: Array, high: Array) -> Array:
    """Whether a box holds 2^62 cells or more. Exact without int64: it multiplies bytes."""
    widths = lax.bitcast_convert_type(high - low, jnp.uint32)
    digits = ((widths[:, None] >> jnp.arange(0, 32, 8, dtype=jnp.uint32)) & 255).at[:, 0].add(1)

    def times(product: Array, factor: Array) -> tuple[Array, None]:
        sums = sum(jnp.roll(product, place) * factor[place] for place in range(4))
        carried = lambda carry, digit: ((carry + digit) >> 8, (carry + digit) & 255)  # noqa: E731
        return lax.scan(carried, jnp.uint32(0), sums)[1], None

    product, _ = lax.scan(times, jnp.zeros(24, jnp.uint32).at[0].set(1), digits)
    return jnp.all(low <= high) & (jnp.any(product[8:] > 0) | (product[7] >= 64))


def _group(keys: Array, valid: Array) -> tuple[Array, Array, Array]:
    """Sorts rows stably. Returns their order, each one's group in that order, and group starts."""
    *_, order = lax.sort((~valid, *keys.T, _iota(len(keys))), num_keys=keys.shape[1] + 2)
    keys, valid = keys[order], valid[order]
    starts = valid & (jnp.any(keys != jnp.roll(keys, 1, axis=0), axis=1) | (_iota(len(keys)) == 0))
    return order, jnp.where(valid, jnp.cumsum(starts, dtype=jnp.int32) - 1, MISSING), starts


def floor_cells(xp: Any, quotient: Any, points: Any) -> Any:
    """``floor(quotient)`` as int32, saturated; ``NOT_FINITE`` for points that are so."""
    cells = xp.floor(xp.clip(quotient, -SATURATED, SATURATED))
    return xp.where(xp.isfinite(points), cells, NOT_FINITE).astype(np.int32)


def locate(points: Array, lattice: Array) -> Arrays:
    """The cells of ``points[n, ndim]``, for ``lattice = (low, size)``."""
    # Without the barrier XLA multiplies by the reciprocal, which moves points into other cells.
    divisor = lax.optimization_barrier(jnp.broadcast_to(lattice[1], points.shape))
    return (floor_cells(jnp, (points - lattice[0]) / divisor, points),)


def unique_sites(coords: Array, batch: Array, valid: Array, *, capacity: int) -> Arrays:
    """Sorts cells and merges repeats, keeping the first ``capacity``.

    Returns the sites' coords and batch, each input's row, each site's first input and number of
    inputs, and (rows needed, box too wide). A box that is too wide gives no sites.
    """
    keys = jnp.concatenate([batch[:, None], coords], axis=1)
    too_wide = _too_wide(*box(keys, valid))
    order, group, starts = _group(keys, valid & ~too_wide)
    rows = jnp.zeros_like(order).at[order].set(jnp.where(group < capacity, group, MISSING))
    first = jnp.full(capacity, MISSING, jnp.int32).at[group].min(order, mode="drop")
    sizes = jnp.zeros(capacity, jnp.int32).at[group].add(1, mode="drop")
    info = jnp.stack([_total(starts), too_wide.astype(jnp.int32)])
    return take(coords, first), take(batch, first), rows, first, sizes, info


def _rank(groups: Array, valid: Array) -> Array:
    """How many earlier valid rows share each row's group."""
    order, _, starts = _group(groups[:, None], valid)
    place = _iota(len(order))
    return jnp.zeros_like(order).at[order].set(place - lax.cummax(jnp.where(starts, place, 0)))


def hard_voxelize(
    coords: Array,
    batch: Array,
    valid: Array,
    *,
    capacity: int,
    max_points: int,
    max_voxels: int,
    batch_size: int,
) -> Arrays:
    """Keeps each sample's first ``max_voxels`` cells to appear, and their first ``max_points``.

    Returns the sorted sites' coords and batch, the input in each slot, the filled slots per site,
    and (rows needed, box too wide, dropped points, dropped voxels). Inputs whose sample is outside
    ``batch_size`` count as not valid.
    """
    size = len(coords)
    valid = valid & (batch >= 0) & (batch < batch_size)
    _, _, cell, first, _, (_, too_wide) = unique_sites(coords, batch, valid, capacity=size)
    valid = cell != MISSING
    opens = take(first, cell, MISSING) == _iota(size)
    admitted = opens & (_rank(batch, opens) < max_voxels)
    kept = take(admitted, take(first, cell, MISSING))
    out_coords, out_batch, rows, _, sizes, (needed, _) = unique_sites(
        coords, batch, kept, capacity=capacity
    )
    slots = jnp.full((capacity, max_points), MISSING, jnp.int32)
    slots = slots.at[rows, _rank(cell, valid)].set(_iota(size), mode="drop")
    sizes = jnp.minimum(sizes, max_points)
    info = jnp.stack([needed, too_wide, _total(valid) - _total(sizes), _total(opens) - needed])
    return out_coords, out_batch, slots, sizes, info


def window_sites(
    coords: Array,
    batch: Array,
    count: Array,
    *,
    capacity: int,
    size: Ints,
    strides: Ints,
    padding: Ints,
    dilation: Ints,
    shape: Ints,
    transposed: bool,
) -> Arrays:
    """The coarse cells whose window holds a site or, transposed, the fine cells that a tap reaches.

    Cells stay inside ``shape``, where 0 leaves an axis unbounded. Returns the sites' coords and
    batch, and (rows needed, box too wide). The box is that of the input, carried through the window
    and clipped to ``shape``. It is too wide, and gives no sites, at 2^62 cells, or when it passes
    +-2^30 (transposed: before clipping).
    """
    valid = live(len(coords), count)
    step, pad, bound = (np.array(v, np.int32) for v in (strides, padding, shape))
    reach = (np.array(size, np.int32) - 1) * np.array(dilation, np.int32)
    low, high = box(coords, valid)
    escapes = jnp.zeros((), bool)
    if transposed:
        escapes = jnp.any(low < -((MAX_COORD - pad) // step))
        escapes |= jnp.any(high > (MAX_COORD + pad - reach) // step)
        low, high = low * step - pad, high * step - pad + reach
    else:
        low, high = -((reach - pad - low) // step), (high + pad) // step
    low = jnp.where(bound > 0, jnp.maximum(low, 0), low)
    high = jnp.where(bound > 0, jnp.minimum(high, bound - 1), high)
    escapes |= jnp.any((low < -MAX_COORD) | (high > MAX_COORD))
    first, last = box(batch[:, None], valid)
    too_wide = _too_wide(jnp.concatenate([first, low]), jnp.concatenate([last, high]))
    too_wide = jnp.any(valid) & (too_wide | escapes)

    valid &= ~too_wide
    for axis, (k, s, p, d) in enumerate(zip(size, strides, padding, dilation, strict=True)):
        column = coords[:, axis, None]
        if transposed:
            cells = column * s - p + _iota(k) * d
            hit = jnp.ones(cells.shape, bool)
        elif d == 1:
            cells = (column + p) // s - _iota(-(-k // s))
            hit = column + p - cells * s < k
        else:
            cells, rest = jnp.divmod(column + p - _iota(k) * d, s)
            hit = rest == 0
        if shape[axis]:
            hit &= (cells >= 0) & (cells < shape[axis])
        fan = cells.shape[1]
        coords = jnp.repeat(coords, fan, axis=0).at[:, axis].set(cells.ravel())
        batch, valid = jnp.repeat(batch, fan), (valid[:, None] & hit).ravel()
    coords, batch, *_, info = unique_sites(coords, batch, valid, capacity=capacity)
    return coords, batch, info.at[1].set(too_wide.astype(jnp.int32))


def _lower_bound(keys: Array, count: Array, queries: Array) -> Array:
    """For each query, how many of the first ``count`` sorted keys come before it."""

    def halve(step: Array, found: Array) -> Array:
        probe = found + (jnp.int32(1) << (steps - 1 - step).astype(jnp.int32))
        key = take(keys, probe - 1)
        before = jnp.zeros(len(queries), bool)
        for column in reversed(range(keys.shape[1])):
            ours, theirs = key[:, column], queries[:, column]
            before = (ours < theirs) | ((ours == theirs) & before)
        return jnp.where((probe <= count) & before, probe, found)

    steps = len(keys).bit_length()
    return lax.fori_loop(0, steps, halve, jnp.zeros(len(queries), jnp.int32))


def kernel_map(
    coarse_coords: Array,
    coarse_batch: Array,
    coarse_count: Array,
    fine_coords: Array,
    fine_batch: Array,
    fine_count: Array,
    *,
    offsets: Ints,
    width: int,
    strides: Ints,
    reverse: bool,
) -> Arrays:
    """Links coarse rows to the fine rows at ``coarse * strides + offsets[run] + b``.

    ``offsets`` is ``[runs, ndim]``, flattened, and ``b < width`` moves along the last axis. Returns
    the table of the coarse rows and, if ``reverse``, that of the fine rows, which holds the same
    pairs with the taps in reverse order. Without ``reverse`` that table has no rows.
    """
    rows, ndim = coarse_coords.shape
    step = np.array(strides, np.int32)
    near = jnp.all(jnp.abs(coarse_coords) <= (MAX_COORD + 2**20) // step, axis=1)
    valid = live(rows, coarse_count) & near
    fine_count = jnp.minimum(fine_count, len(fine_coords))
    keys = jnp.concatenate([fine_batch[:, None], fine_coords], axis=1)
    fine_rows = len(keys) if reverse else 0

    def entries(first: Array, bits: Array) -> Array:
        return jnp.stack([jnp.where(bits != 0, first, 0), bits], axis=1)

    def search(offset: Array) -> tuple[Array, Array]:
        queries = jnp.concatenate([coarse_batch[:, None], coarse_coords * step + offset], axis=1)
        first = _lower_bound(keys, fine_count, queries)
        row = first[:, None] + _iota(width)
        key = take(keys, row)
        same_line = jnp.all(key[..., :-1] == queries[:, None, :-1], axis=2)
        b = key[..., -1] - queries[:, None, -1]
        hit = valid[:, None] & (row < fine_count) & same_line & (b >= 0) & (b < width)
        one = jnp.int32(1)
        bits = jnp.sum(jnp.where(hit, one << b, 0), axis=1, dtype=jnp.int32)
        row = jnp.where(hit, row, MISSING)
        back_first = jnp.full(fine_rows, MISSING, jnp.int32)
        back_bits = jnp.zeros(fine_rows, jnp.int32)
        if fine_rows:
            back_first = back_first.at[row].min(_iota(rows)[:, None], mode="drop")
            back_bits = back_bits.at[row].add(one << (width - 1 - b), mode="drop")
        return entries(first, bits), entries(back_first, back_bits)

    forward, backward = lax.map(search, np.array(offsets, np.int32).reshape(-1, ndim))
    return forward, backward[::-1]


def _einsum(spec: str, a: Array, b: Array, exact: bool) -> Array:
    kept = accumulator(a.dtype)
    precision = lax.Precision.HIGHEST if exact else lax.Precision.DEFAULT
    return jnp.einsum(spec, a.astype(kept), b.astype(kept), precision=precision)


def _gather(
    features: Array, table: Array, count: Array, tap: Array, width: int
) -> tuple[Array, Array]:
    """What ``tap`` reads for each row of ``table``, and whether it reads anything."""
    rows = neighbours(table, tap, width)
    present = live(len(rows), count) & (rows >= 0) & (rows < len(features))
    return take(features, jnp.where(present, rows, MISSING)), present[:, None]


def conv(features: Array, kernel: Array, table: Array, count: Array, *, exact: bool) -> Arrays:
    """``out[row] = sum over taps of features[neighbour] @ kernel[tap]``, group by group.

    ``kernel`` is ``[taps, in // groups, out]``. A negative ``count`` marks a fault: all is NaN.
    """
    taps, group_in, channels = kernel.shape
    rows, groups = table.shape[1], features.shape[1] // group_in

    def add_tap(tap: Array, out: Array) -> Array:
        read, present = _gather(features, table, count, tap, taps // len(table))
        weights = kernel[tap].reshape(group_in, groups, -1)
        product = _einsum("ngi,igo->ngo", read.reshape(rows, groups, group_in), weights, exact)
        return out + jnp.where(present, product.reshape(rows, channels), 0)

    out = lax.fori_loop(0, taps, add_tap, jnp.zeros((rows, channels), accumulator(features.dtype)))
    return (jnp.where(count < 0, jnp.nan, out).astype(features.dtype),)


def conv_back(
    cotangent: Array,
    kernel: Array,
    table: Array,
    count: Array,
    *,
    groups: int,
    exact: bool,
    conv: Callable[..., Arrays] = conv,
) -> Arrays:
    """``conv`` with the taps of ``kernel`` in reverse order, and each group's matrix transposed."""
    taps, group_in, _ = kernel.shape
    by_group = kernel[::-1].reshape(taps, group_in, groups, -1)
    transposed = jnp.transpose(by_group, (0, 3, 2, 1)).reshape(taps, -1, groups * group_in)
    return conv(cotangent, transposed, table, count, exact=exact)


def kernel_grad(
    features: Array,
    cotangent: Array,
    table: Array,
    count: Array,
    *,
    taps: int,
    groups: int,
    exact: bool,
) -> Arrays:
    """``out[tap] = sum over rows of outer(features[neighbour], cotangent[row])``, by group."""
    rows, channels = cotangent.shape
    group_in = features.shape[1] // groups

    def one_tap(tap: Array) -> Array:
        read, present = _gather(features, table, count, tap, taps // len(table))
        used = jnp.where(present, cotangent, 0).reshape(rows, groups, channels // groups)
        product = _einsum("ngi,ngo->igo", read.reshape(rows, groups, group_in), used, exact)
        return product.reshape(group_in, channels).astype(features.dtype)

    return (lax.map(one_tap, _iota(taps)),)


def segment_sum(values: Array, rows: Array, *, capacity: int) -> Arrays:
    """Adds each of ``values`` to its row, in input order. Rows outside the buffer are dropped."""
    out = jnp.zeros((capacity, values.shape[1]), accumulator(values.dtype))
    out = out.at[rows].add(values.astype(out.dtype), mode="drop", wrap_negative_indices=False)
    return (out.astype(values.dtype),)


def concat(count: Array, *parts: Array) -> Arrays:
    """The live rows of ``parts`` side by side. A negative ``count`` marks a fault: all is NaN."""
    return (jnp.where(count < 0, jnp.nan, masked(jnp.concatenate(parts, axis=1), count)),)


def _wide(values: Array, count: Array) -> Array:
    return masked(values, count).astype(accumulator(values.dtype))


def moments(x: Array, count: Array) -> Arrays:
    """The mean and biased variance of the live rows, ``[2, channels]``; zeros if there are none."""
    rows = jnp.clip(count, 1, max(len(x), 1)).astype(accumulator(x.dtype))
    mean = _wide(x, count).sum(0) / rows
    return (jnp.stack([mean, jnp.square(masked(_wide(x, count) - mean, count)).sum(0) / rows]),)


def affine(x: Array, terms: Array, residual: Array, count: Array, *, relu: bool) -> Arrays:
    """``(x - mean) * gain + bias + residual``, then ReLU, which keeps NaN.

    A ``residual`` of no rows is absent.
    """
    mean, gain, bias = terms
    out = (_wide(x, count) - mean) * gain + bias
    if len(residual):
        out += _wide(residual, count)
    return (masked(jnp.maximum(out, 0) if relu else out, count).astype(x.dtype),)


def _gated(cotangent: Array, gate: Array, count: Array) -> Array:
    """The cotangent where ``gate > 0``. A ``gate`` of no rows is open."""
    return _wide(jnp.where(gate > 0, cotangent, 0) if len(gate) else cotangent, count)


def affine_sums(cotangent: Array, x: Array, gate: Array, mean: Array, count: Array) -> Arrays:
    """The sums over live rows of ``g`` and ``g * (x - mean)``, for the gated cotangent ``g``."""
    g = _gated(cotangent, gate, count)
    return (jnp.stack([g.sum(0), (g * masked(_wide(x, count) - mean, count)).sum(0)]),)


def affine_grad(
    cotangent: Array, x: Array, gate: Array, terms: Array, count: Array, *, residual: bool
) -> Arrays:
    """``g * gain + (x - mean) * slope + shift`` for the gated cotangent ``g``, and ``g`` itself.

    The second result has no rows unless ``residual``.
    """
    mean, gain, slope, shift = terms
    g = _gated(cotangent, gate, count)
    out = masked(g * gain + (_wide(x, count) - mean) * slope + shift, count)
    return out.astype(x.dtype), (g if residual else g[:0]).astype(x.dtype)


def _raise_on_host(lines: Sequence[str], status: np.ndarray) -> np.ndarray:
    record = np.asarray(status).tolist()
    if record[0]:
        raise ValueError(lines[record[0] - 1].format(*record))
    return np.zeros((), np.int32)


def raise_fault(status: Array, *, messages: str) -> Arrays:
    """Zero, or a failure with line ``status[0] - 1`` of ``messages``, filled from ``status``."""
    on_host = functools.partial(_raise_on_host, messages.split("\n"))
    return (jax.pure_callback(on_host, jax.ShapeDtypeStruct((), jnp.int32), status),)
