"""Layer norm over hidden units that several programs may share."""

import triton
import triton.language as tl

from bridge.triton_kernels.mailboxes import swap
from bridge.triton_kernels.recurrence import own_units


@triton.jit
def normalise(
    part: tl.tensor, post: tl.tuple | None, turn: tl.tensor, CELL: tl.constexpr, TILING: tl.constexpr
) -> tl.tuple:
    """`part` at zero mean and unit variance, paired with the factor that took it there, and the next turn."""
    exists = own_units(TILING) < CELL.hidden
    count = tl.maximum(_units_in(tl.program_id(0), CELL, TILING), 1)
    mean = tl.sum(tl.where(exists, part, 0.0), 1) / count
    deviation = tl.where(exists, part - mean[:, None], 0.0)
    scatter = tl.sum(deviation * deviation, 1)
    if post is not None:
        # Merging scatters about each slice's own mean does not cancel, as a sum of squares would.
        means, scatters, turn = _swap_pair(mean, scatter, post, turn, TILING)
        counts = _units_in(tl.arange(0, means.shape[1])[None, :], CELL, TILING)
        mean = tl.sum(counts * means, 1) / CELL.hidden
        offsets = means - mean[:, None]
        scatter = tl.sum(scatters + counts * offsets * offsets, 1)
    factor = tl.rsqrt(scatter[:, None] / CELL.hidden + CELL.norm_eps)
    return ((part - mean[:, None]) * factor, factor), turn


@triton.jit
def unwind_norm(
    gradient: tl.tensor,
    norm: tl.tuple,
    post: tl.tuple | None,
    turn: tl.tensor,
    CELL: tl.constexpr,
    TILING: tl.constexpr,
) -> tl.tuple:
    """The gradient of the part that `normalise` made `norm` from, and the next turn."""
    normalised, factor = norm
    exists = own_units(TILING) < CELL.hidden
    total = tl.sum(tl.where(exists, gradient, 0.0), 1)
    along = tl.sum(tl.where(exists, gradient * normalised, 0.0), 1)
    if post is not None:
        totals, alongs, turn = _swap_pair(total, along, post, turn, TILING)
        total, along = tl.sum(totals, 1), tl.sum(alongs, 1)
    return (gradient - (total[:, None] + normalised * along[:, None]) / CELL.hidden) * factor, turn


@triton.jit
def _swap_pair(
    first: tl.tensor, second: tl.tensor, post: tl.tuple, turn: tl.tensor, TILING: tl.constexpr
) -> tl.tuple:
    """Two values per row become two blocks of [tile, slices], padded with zeros."""
    TILE: tl.constexpr = TILING.tile
    SLICES: tl.constexpr = TILING.width // TILING.units
    pairs, turn = swap(tl.join(first, second), tl.arange(0, 2 * SLICES)[None, :], post, turn, TILING)
    firsts, seconds = tl.split(tl.reshape(pairs, (TILE, SLICES, 2)))
    return firsts, seconds, turn


@triton.jit
def _units_in(slice_index: tl.tensor, CELL: tl.constexpr, TILING: tl.constexpr) -> tl.tensor:
    return tl.minimum(tl.maximum(CELL.hidden - slice_index * TILING.units, 0), TILING.units)
