"""`bridge::fixed_point`: one integer op of TFLite, with the very integers of LiteRT's reference kernel.

Its operands and its result are the real numbers that those integers stand for, so gradients pass straight
through. They are those of the op on real numbers, except where the result saturates.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bridge._runtime.fixed_point.kernel import operands_of, parsed
from bridge._runtime.fixed_point.ops import exactly, in_floats


@torch.library.custom_op("bridge::fixed_point", mutates_args=())
def _run(
    operands: Sequence[Tensor], weight_scale: Tensor | None, sizes: Sequence[int], kernel: str
) -> Tensor:
    """`kernel` is the text of a `Kernel`, and `sizes` are those of the result's image."""
    spec = parsed(kernel)
    y = exactly(spec, operands_of(spec, operands, weight_scale), sizes).contiguous()
    return y if spec.output is None else real(y, spec.output, operands[0].dtype)


def real(q: Tensor, grid: Any, dtype: torch.dtype) -> Tensor:
    return ((q.to(torch.promote_types(dtype, torch.float32)) - grid.zero) * grid.scale).to(dtype)


@_run.register_fake
def _fake(operands: Sequence[Tensor], _: Tensor | None, sizes: Sequence[int], kernel: str) -> Tensor:
    y = in_floats(spec := parsed(kernel), [x.to(operands[0].dtype) for x in operands], sizes)
    return y.new_empty(y.shape, dtype=operands[0].dtype if spec.output else torch.bool)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    operands, _, ctx.sizes, ctx.kernel = inputs
    ctx.save_for_backward(*operands)


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    kernel = parsed(ctx.kernel)
    y, pullback = torch.func.vjp(lambda *xs: in_floats(kernel, xs, ctx.sizes), *ctx.saved_tensors)[:2]
    level, limits = (
        torch.round(y / kernel.output.scale) + kernel.output.zero,
        torch.iinfo(kernel.output.dtype),
    )
    inside = (level >= limits.min) & (level <= limits.max)
    return list(pullback(torch.where(inside, grad, 0).to(y.dtype))), None, None if ctx.sizes else [], None


_run.register_autograd(_backward, setup_context=_remember)
fixed_point = torch.ops.bridge.fixed_point.default
