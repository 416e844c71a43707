"""Computes a matrix product, PANEL weight rows at a time, from the tiles that suit its layout."""

from bridge._cpu_kernels import tiles
from bridge._cpu_kernels.compiler import jit
from bridge._cpu_kernels.matrix import REPACKED, STORED, Matrix, output_row, row_bytes
from bridge._cpu_kernels.memory import (
    Bytes,
    Floats,
    clear_bytes,
    copy_bytes,
    copy_floats,
    round_up,
)
from bridge._cpu_kernels.target import LANES, VECTOR_BYTES
from bridge._cpu_kernels.tiles import FLOAT, INTEGER, PANEL, STREAMS, WIDENED
from bridge._cpu_kernels.vectors import (
    load,
    load_difference,
    store,
)


@jit
def workspace_bytes(matrix: Matrix) -> int:
    """What each thread needs for `multiply_panel`: a panel, then a padded copy of the last rows."""
    return matrix.panel_bytes + (LANES + 1) * matrix.input_stride


@jit
def _padded_rows(matrix: Matrix, first: int, count: int, spare: Bytes) -> Bytes:
    """A copy of rows that run past `safe_rows`, followed by zeros."""
    stride = row_bytes(matrix)
    clear_bytes(spare, count * stride + VECTOR_BYTES)
    if first < matrix.rows:
        copy_bytes(spare, matrix.weights + first * stride, min(count, matrix.rows - first) * stride)
    return spare


@jit
def tile_height(left: int, most: int) -> int:
    """The last two tiles share their rows evenly, since a short tile waits on its loads."""
    return left if left <= most else most if left >= 2 * most else (left + 1) // 2


@jit
def _multiply_rows(matrix: Matrix, first: int, count: int, weights: Bytes) -> None:
    depth, stride, run = matrix.depth, row_bytes(matrix), count // STREAMS
    x_stride, y_stride = matrix.input_stride, matrix.output_stride
    slot = 0
    while slot < matrix.height:
        height = tile_height(matrix.height - slot, tiles.STORED_HEIGHTS[matrix.arithmetic])
        x, y = matrix.inputs + slot * x_stride, output_row(matrix, slot) + first
        if matrix.arithmetic == FLOAT:
            tiles.stored_float_tile(height, depth, weights, stride, run, x, x_stride, y, y_stride)
        elif matrix.arithmetic == WIDENED:
            tiles.stored_widened_tile(height, depth, weights, stride, run, x, x_stride, y, y_stride)
        else:
            tiles.stored_integer_tile(height, depth, weights, stride, run, x, x_stride, y, y_stride)
        slot += height


@jit
def _multiply_stored(matrix: Matrix, first: int, spare: Bytes) -> None:
    end = min(first + PANEL, round_up(matrix.rows, STREAMS))
    safe_end = max(first, min(end, matrix.safe_rows // STREAMS * STREAMS))
    if first < safe_end:
        _multiply_rows(matrix, first, safe_end - first, matrix.weights + first * row_bytes(matrix))
    for row in range(safe_end, end, STREAMS):
        _multiply_rows(matrix, row, STREAMS, _padded_rows(matrix, row, STREAMS, spare))


@jit
def _pack(matrix: Matrix, first: int, panel: Bytes, spare: Bytes) -> None:
    depth, stride = matrix.depth, row_bytes(matrix)
    for row in range(first, first + PANEL, LANES):
        is_safe = row + LANES <= matrix.safe_rows
        weights = matrix.weights + row * stride if is_safe else _padded_rows(matrix, row, LANES, spare)
        target, zero_points = panel + 4 * (row - first), matrix.zero_points + row
        if matrix.arithmetic == FLOAT:
            tiles.pack_float(target, weights, stride, depth, zero_points)
        elif matrix.arithmetic == WIDENED:
            tiles.pack_widened(target, weights, stride, depth, zero_points)
        else:
            tiles.pack_integer(target, weights, stride, depth, zero_points)


@jit
def pack_columns(panel: Floats, source: Floats, stride: int, depth: int, columns: int) -> None:
    """Copies the first PANEL of `columns` from a matrix that already runs the way a panel does."""
    if columns >= PANEL:
        for word in range(depth):
            for j in range(0, PANEL, LANES):
                store(panel, word * PANEL + j, load(source, word * stride + j))
    else:
        clear_bytes(panel, 4 * PANEL * depth)
        for word in range(depth):
            copy_floats(panel + word * PANEL, source + word * stride, columns)


@jit
def multiply_floats(
    rows: int,
    depth: int,
    columns: int,
    panel: Floats,
    x: Bytes,
    x_stride: int,
    word_stride: int,
    y: Floats,
    y_stride: int,
    adds: bool,
) -> None:
    """Of `rows` inputs and the first `columns` of a panel, in whole vectors. Strides of x count bytes."""
    while rows:
        height = tile_height(rows, tiles.PACKED_HEIGHTS[FLOAT])
        if 2 * columns > PANEL:
            tiles.packed_float_tile(height, depth, panel, x, x_stride, word_stride, y, y_stride, adds)
        else:
            for j in range(0, columns, LANES):
                tiles.narrow_float_tile(
                    height, depth, panel + j, x, x_stride, word_stride, y + j, y_stride, adds
                )
        rows, x, y = rows - height, x + height * x_stride, y + height * y_stride


@jit
def _multiply_packed(matrix: Matrix, first: int, panel: Bytes) -> None:
    x, x_stride, y, y_stride = (
        matrix.inputs,
        matrix.input_stride,
        matrix.outputs + first,
        matrix.output_stride,
    )
    rows, words = matrix.height, matrix.words
    if matrix.arithmetic != INTEGER:
        multiply_floats(rows, words, matrix.rows - first, panel, x, x_stride, 4, y, y_stride, False)
        return
    while rows:
        height = tile_height(rows, tiles.PACKED_HEIGHTS[INTEGER])
        tiles.packed_integer_tile(height, words, panel, x, x_stride, 4, y, y_stride, False)
        rows, x, y = rows - height, x + height * x_stride, y + height * y_stride


@jit
def _rescale(matrix: Matrix, first: int) -> None:
    scales, zero_points = matrix.scales + first, matrix.zero_points + first
    for slot in range(matrix.height):
        y = output_row(matrix, slot) + first
        if matrix.arithmetic == WIDENED:
            for j in range(0, PANEL, LANES):
                store(y, j, load(y, j) * load(scales, j))
        else:
            input_scale, input_sum = matrix.input_scales[slot], matrix.input_sums[slot]
            for j in range(0, PANEL, LANES):
                exact = load_difference(y, j, load(zero_points, j) + float(tiles.WEIGHT_OFFSET), input_sum)
                store(y, j, exact * load(scales, j) * input_scale)


@jit
def multiply_panel(matrix: Matrix, index: int, workspace: Bytes) -> None:
    """Computes PANEL outputs of every staged row."""
    first, spare = index * PANEL, workspace + matrix.panel_bytes
    if matrix.layout == STORED:
        _multiply_stored(matrix, first, spare)
    else:
        panel = workspace if matrix.layout == REPACKED else matrix.panels + index * matrix.panel_bytes
        if matrix.layout == REPACKED or matrix.products == 0:
            if matrix.is_transposed:
                pack_columns(
                    panel, matrix.weights + 4 * first, matrix.rows, matrix.depth, matrix.rows - first
                )
            else:
                _pack(matrix, first, panel, spare)
        _multiply_packed(matrix, first, panel)
    if matrix.arithmetic != FLOAT:
        _rescale(matrix, first)
