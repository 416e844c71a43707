"""A weight matrix with the buffers that its products need: rows are staged, multiplied, then read."""

import ctypes

import numpy as np

from bridge._cpu_kernels.compiler import jit
from bridge._cpu_kernels.memory import (
    CACHE_LINE,
    Arena,
    Bytes,
    Floats,
    clear_bytes,
    reserve,
    reserve_zeros,
    round_up,
    struct,
)
from bridge._cpu_kernels.target import LANES, VECTOR_BYTES
from bridge._cpu_kernels.tiles import FLOAT, INTEGER, PANEL, WIDENED
from bridge._cpu_kernels.vectors import (
    at_least,
    clamp,
    floor,
    keep_first,
    lane_max,
    lane_sum,
    load,
    magnitude,
    nearest,
    splat,
    store,
    store_rounded,
)

# How tiles get their weights: as stored, packed for each product, or packed by the first product.
STORED, REPACKED, PACKED_ONCE = range(3)
_TINY_PEAK = 1e-36  # 127 / peak overflows not far below


@struct
class Matrix(ctypes.Structure):
    # Set by the caller.
    weights: Bytes  # [rows, depth], contiguous
    rows: int
    depth: int
    is_transposed: int  # float weights that are [depth, rows]
    arithmetic: int  # FLOAT, WIDENED or INTEGER
    rounds_asymmetrically: int  # its inputs, for WIDENED
    rounds_whole: int  # likewise, all between `high` and `-negated_low`
    given_scales: Floats
    scale_step: int  # 1 for a value per row, 0 for one in all
    given_zero_points: Bytes
    zero_point_step: int

    layout: int
    safe_rows: int  # so many rows can be read in whole vectors without leaving `weights`
    words: int  # the depth of a panel
    panels: Bytes
    panel_bytes: int
    scales: Floats  # one per row, padded
    zero_points: Floats
    inputs: Bytes
    input_stride: int  # in bytes
    input_scales: Floats  # for INTEGER, one per staged row
    input_sums: Floats
    outputs: Floats
    output_stride: int  # in floats

    high: float
    negated_low: float
    height: int  # staged rows in the current product
    products: int  # finished so far


@jit
def _choose_layout(matrix: Matrix, height: int, products: int) -> int:
    packed = REPACKED if products == 1 else PACKED_ONCE
    if matrix.is_transposed:
        return packed
    if matrix.arithmetic == WIDENED and matrix.given_zero_points:
        return packed  # only packing subtracts them
    # These limits are where the two layouts tied on a Zen 5 core, at depths of 64 to 1024.
    words = matrix.depth // 4 if matrix.arithmetic == INTEGER else matrix.depth
    if height * products < 4 + words // 8:
        return STORED
    # Few rows against weights beyond L2 wait on memory. Packing would add traffic, fourfold if it widens.
    packed_bytes = 4 * words * matrix.rows
    if matrix.arithmetic == WIDENED and height <= 4 and packed_bytes >= 1 << 20:
        return STORED
    return STORED if height == 1 and packed_bytes > 2 << 20 else packed


@jit
def lay_out_matrix(matrix: Matrix, arena: Arena, height: int, products: int) -> None:
    """Reserves room for up to `products` products of up to `height` rows, and fills in the scales."""
    matrix.layout = _choose_layout(matrix, height, products)
    words = (matrix.depth + 3) // 4 if matrix.arithmetic == INTEGER else matrix.depth
    rows = round_up(matrix.rows, PANEL)
    stride = row_bytes(matrix)
    overrun = round_up(stride, VECTOR_BYTES) - stride
    matrix.safe_rows = matrix.rows - (overrun + stride - 1) // stride
    matrix.words = words
    matrix.panel_bytes = 4 * PANEL * round_up(words, LANES)
    if matrix.layout == PACKED_ONCE:
        matrix.panels = reserve(arena, rows // PANEL * matrix.panel_bytes)
    # The extra line keeps rows out of each other's cache sets, and lets a reader overrun by a vector.
    matrix.input_stride = round_up(4 * words, CACHE_LINE) + CACHE_LINE
    matrix.output_stride = rows + CACHE_LINE // 4
    matrix.inputs = reserve(arena, height * matrix.input_stride)
    matrix.outputs = reserve(arena, 4 * height * matrix.output_stride)
    if matrix.arithmetic != FLOAT:
        matrix.scales = reserve_zeros(arena, rows)
        matrix.zero_points = reserve_zeros(arena, rows)
        matrix.input_scales = reserve_zeros(arena, height)
        matrix.input_sums = reserve_zeros(arena, height)
    if not arena.start:
        return
    for slot in range(height):  # stray bits in padding could be denormals, which are slow
        padding = matrix.outputs + (slot * matrix.output_stride + matrix.rows)
        clear_bytes(padding, 4 * (matrix.output_stride - matrix.rows))
    if matrix.arithmetic != FLOAT:
        scales, given, step = matrix.scales, matrix.given_scales, matrix.scale_step
        for row in range(matrix.rows):
            scales[row] = given[row * step]
    if matrix.given_zero_points:
        for row in range(matrix.rows):
            matrix.zero_points[row] = matrix.given_zero_points[row * matrix.zero_point_step]


@jit
def _stage_rounded(matrix: Matrix, slot: int, values: Floats) -> None:
    """Rounds as `quantize_rows` does. `values` is padded."""
    depth, target = matrix.depth, matrix.inputs + slot * matrix.input_stride
    peaks = nans = sums = splat(0.0)
    for j in range(0, depth, LANES):
        x = keep_first(load(values, j), depth - j)
        peaks = at_least(peaks, magnitude(x))
        nans += x - x
    peak = lane_max(peaks) + lane_sum(nans)
    if peak > _TINY_PEAK:
        store(target + (depth - 1) // VECTOR_BYTES * VECTOR_BYTES, 0, 0.0)
        factor = np.float32(1) / peak * np.float32(127)  # torch divides a number by a tensor this way
        for j in range(0, depth, LANES):
            sums += store_rounded(target, j, keep_first(load(values, j), depth - j) * factor)
    else:  # a NaN or an infinity reaches every output through the scale
        clear_bytes(target, matrix.input_stride)
    matrix.input_scales[slot] = peak / np.float32(127)
    matrix.input_sums[slot] = lane_sum(sums)


@jit
def _round_asymmetrically(values: Floats, count: int) -> None:
    """Rounds in place as `round_rows_asymmetric` does. The padding is zero, and stays so."""
    highs = negated_lows = splat(0.0)
    for j in range(0, count, LANES):
        highs, negated_lows = at_least(highs, load(values, j)), at_least(negated_lows, 0.0 - load(values, j))
    span = lane_max(highs) + lane_max(negated_lows)
    scale = span / np.float32(255) if span > _TINY_PEAK else np.float32(1)
    zero = floor(splat(lane_max(negated_lows)) / scale + 0.5)
    for j in range(0, count, LANES):
        x = load(values, j)
        store(values, j, (clamp(floor(x / scale + zero + 0.5), 0.0, 255.0) - zero) * scale + (x - x))


@jit
def widen_range(matrix: Matrix, values: Floats) -> None:
    """Takes in one row of the tensor that is rounded as a whole. `values` is padded."""
    highs, negated_lows = splat(matrix.high), splat(matrix.negated_low)
    for j in range(0, matrix.depth, LANES):
        x = keep_first(load(values, j), matrix.depth - j)
        highs, negated_lows = at_least(highs, x), at_least(negated_lows, 0.0 - x)
    matrix.high, matrix.negated_low = lane_max(highs), lane_max(negated_lows)


@jit
def _round_whole(matrix: Matrix, values: Floats) -> None:
    """Rounds in place as `round_whole` does."""
    span = matrix.high + matrix.negated_low
    scale = span / np.float32(255) if span > _TINY_PEAK else np.float32(1)
    zero = nearest(splat(matrix.negated_low) / scale)
    for j in range(0, matrix.depth, LANES):
        x = load(values, j)
        store(values, j, (clamp(nearest(x / scale) + zero, 0.0, 255.0) - zero) * scale + (x - x))


@jit
def stage(matrix: Matrix, slot: int, values: Floats) -> None:
    """Makes `values`, which is padded to whole vectors, input row `slot` of the next product."""
    if matrix.arithmetic == INTEGER:
        _stage_rounded(matrix, slot, values)
    else:
        depth, target = matrix.depth, matrix.inputs + slot * matrix.input_stride
        for j in range(0, depth, LANES):
            store(target, j, keep_first(load(values, j), depth - j))
        if matrix.rounds_asymmetrically:
            _round_asymmetrically(target, depth)
        elif matrix.rounds_whole:
            _round_whole(matrix, target)


@jit
def row_bytes(matrix: Matrix) -> int:
    return matrix.depth * (4 if matrix.arithmetic == FLOAT else 1)


@jit
def output_row(matrix: Matrix, slot: int) -> Floats:
    return matrix.outputs + slot * matrix.output_stride
