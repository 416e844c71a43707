"""Layer norm over hidden units that several programs may share."""

import triton
import triton.language as tl

from bridge.triton_kernels.mailboxes import swap
from bridge.triton_kernels.recurrence import own_units


@triton.jit
def normalise(
    part: tl.tensor, post: tl.tuple | None, turn: tl.tensor, CELL: tl.constexpr, TILING: tl.constexpr
) -> tl.tuple:
    """`part` at zero mean and unit variance, and the next turn."""
    exists = own_units(TILING) < CELL.hidden
    count = tl.maximum(_units_in(tl.program_id(0), CELL, TILING), 1)
    mean = tl.sum(tl.where(exists, part, 0.0), 1) / count
    deviation = tl.where(exists, part - mean[:, None], 0.0)
    scatter = tl.sum(deviation * deviation, 1)
    if post is not None:
        mean, scatter, turn = _over_all_slices(mean, scatter, post, turn, CELL, TILING)
    return (part - mean[:, None]) * tl.rsqrt(scatter[:, None] / CELL.hidden + CELL.norm_eps), turn


@triton.jit
def _over_all_slices(
    mean: tl.tensor,
    scatter: tl.tensor,
    post: tl.tuple,
    turn: tl.tensor,
    CELL: tl.constexpr,
    TILING: tl.constexpr,
) -> tl.tuple:
    """Merging scatters about each slice's own mean does not cancel, as a sum of squares would."""
    TILE: tl.constexpr = TILING.tile
    SLICES: tl.constexpr = TILING.width // TILING.units  # with padding
    moments, turn = swap(tl.join(mean, scatter), tl.arange(0, 2 * SLICES)[None, :], post, turn, TILING)
    means, scatters = tl.split(tl.reshape(moments, (TILE, SLICES, 2)))
    counts = _units_in(tl.arange(0, SLICES)[None, :], CELL, TILING)
    mean = tl.sum(counts * means, 1) / CELL.hidden
    offsets = means - mean[:, None]
    return mean, tl.sum(scatters + counts * offsets * offsets, 1), turn


@triton.jit
def _units_in(slice_index: tl.tensor, CELL: tl.constexpr, TILING: tl.constexpr) -> tl.tensor:
    return tl.minimum(tl.maximum(CELL.hidden - slice_index * TILING.units, 0), TILING.units)
