"""`bridge::fixed_point`: one integer op of TFLite, with the very integers of LiteRT's reference kernel.

Its operands and its result are the real numbers that those integers stand for, so gradients pass straight
through. They are those of the op on real numbers, except where the result saturates.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bridge._runtime.fixed_point.kernel import bounds, operands_of, parsed
from bridge._runtime.fixed_point.ops import in_floats, unclamped
from bridge._runtime.quantization import Grid, has_slopes

_library = torch.library.Library("bridge", "FRAGMENT")
# `kernel` is the text of a `Kernel`, and `sizes` are those of the result's image.
_library.define(
    "fixed_point(Tensor[] operands, Tensor? weight_scale, SymInt[] sizes, str kernel) -> Tensor",
    tags=[torch.Tag.pt2_compliant_tag],
)
fixed_point = torch.ops.bridge.fixed_point.default


def real(q: Tensor, grid: Grid, dtype: torch.dtype) -> Tensor:
    steps = q.to(torch.promote_types(dtype, torch.float32))
    return ((steps - grid.zero if grid.zero else steps) * grid.scale).to(dtype)


def _run(operands: Sequence[Tensor], weight_scale: Tensor | None, sizes: Sequence[int], text: str) -> Tensor:
    kernel, dtype = parsed(text), operands[0].dtype
    with torch._C._DisableAutocast():
        y = unclamped(kernel, operands_of(kernel, operands, weight_scale), sizes).contiguous()
    if (grid := kernel.output) is None:
        return y
    low, high = bounds(grid, *kernel.clamp)
    return real(y.clamp(low - grid.zero, high - grid.zero), grid._replace(zero=0), dtype)


def _unrounded(operands: Sequence[Tensor], _: Any, sizes: Sequence[int], text: str) -> Tensor:
    with torch._C._DisableAutocast():
        return in_floats(parsed(text), [x.to(operands[0].dtype) for x in operands], sizes)


def _with_slopes(operands: Sequence[Tensor], *rest: Any) -> Tensor:
    with torch._C._AutoDispatchBelowAutograd():
        y, grid = fixed_point(operands, *rest), parsed(rest[-1]).output
    if grid is None or not any(map(has_slopes, operands)):
        return y
    plain, limits = _unrounded(operands, *rest), torch.iinfo(grid.dtype)
    level = torch.round(plain.detach() / grid.scale) + grid.zero
    return y + torch.where((level >= limits.min) & (level <= limits.max), plain - plain.detach(), 0)


def _row_by_row(info: Any, axes: Any, operands: Sequence[Tensor], *rest: Any) -> tuple[Tensor, int]:
    pairs = zip(operands, axes[0], strict=True)
    columns = ([x] * info.batch_size if axis is None else x.unbind(axis) for x, axis in pairs)
    return torch.stack([fixed_point(row, *rest) for row in zip(*columns, strict=True)]), 0


_library.impl(fixed_point, _run, "CompositeExplicitAutograd")
_library.impl(fixed_point, _with_slopes, "Autograd")
torch.library.register_fake(
    fixed_point, lambda *arguments: (y := _unrounded(*arguments)).new_empty(y.shape), lib=_library
)
torch.library.register_vmap(fixed_point, _row_by_row, lib=_library)
