"""Rules for the calls that move elements. Most of them only change a view's strides."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from bridge._builder.graph.nodes import Dim, Value
from bridge._builder.graph.sizes import nonnegative
from bridge._errors import Invalid
from bridge._native import tensors
from bridge._native.extents import Int, bounds, usual
from bridge._native.scheduling.rules import NO_EMITTER, Call, native
from bridge._native.scheduling.schedule import Schedule, is_evenly_dequantised
from bridge._native.tensors import Formula, Shape, Span, Tensor, View, sliced
from bridge._runtime.quantization import dequantize

_FILLED_WHOLE = 4096  # bytes up to which one fill is quicker than a fill for each side


class Padded(NamedTuple):
    """Not yet written, so that a convolution can add its own padding and choose the layout."""

    inner: Tensor
    widths: Sequence[tuple[Int, Int]]
    value: Any = 0

    @classmethod
    def by_nothing(cls, x: Tensor, value: Any = 0) -> "Padded":
        return cls(x, [(0, 0)] * len(x.shape), value)

    @property
    def shape(self) -> Shape:
        return tuple(size + sum(pair) for size, pair in zip(self.inner.shape, self.widths, strict=True))


def written(s: Schedule, x: Padded) -> Tensor:
    if x.value == 0 and is_evenly_dequantised(x.inner):
        q, *grid = x.inner.operands
        scale, zero = (tensors.filled(tensors.number_in(part), part.dtype, x.shape) for part in grid)
        return Formula(dequantize, [written(s, Padded(q, x.widths, zero.number)), scale, zero], x.inner.dtype)
    return filled_in(s, x, tensors.new(x.shape, x.inner.dtype, s.order_of(x.inner)))


def filled_in(s: Schedule, x: Padded, y: View) -> View:
    inside = {axis: Span(before, x.inner.shape[axis]) for axis, (before, _) in enumerate(x.widths)}
    sides = [
        (axis, side)
        for axis, (before, after) in enumerate(x.widths)
        for side in (Span(0, before), Span(y.shape[axis] - after, after))
        if side.size
    ]

    def fill(border: View) -> None:
        s.write([(border, tensors.filled(x.value, y.dtype, border.shape))])

    if len(sides) > 1 and bounds(y.buffer.size)[1] <= _FILLED_WHOLE:
        fill(y)
    else:
        for axis, side in sides:  # no kernel takes a size of 0
            s.main.code.if_positive(side.size, partial(fill, sliced(y, {axis: side})))
    s.write([(sliced(y, inside), x.inner)])
    return y


def _unless_constant_padding(x: Value, pad: Sequence[Dim], mode: str, _: Any) -> str | None:
    return None if mode == "constant" and all(map(nonnegative, pad)) else NO_EMITTER


@native(F.pad, unless=_unless_constant_padding, takes_empty=True)
def _pad(s: Schedule, node: Call, x: Tensor, pad: Sequence[Int], _: str, value: Any) -> Padded:
    pairs = list(zip(pad[::2], pad[1::2], strict=True))[::-1]
    return Padded(x, [*[(0, 0)] * (len(x.shape) - len(pairs)), *pairs], 0 if value is None else value)


@native(torch.reshape, torch.unsqueeze, takes_empty=True)
def _reshape(s: Schedule, node: Call, x: Tensor, _: Any) -> Tensor:
    return s.reshaped(x, node.shape)


@native(torch.permute, takes_empty=True)
def _permute(s: Schedule, node: Call, x: Tensor, dims: Sequence[int]) -> Tensor:
    return tensors.permuted(x, dims)


@native(torch.broadcast_to, takes_empty=True)
def _broadcast_to(s: Schedule, node: Call, x: Tensor, _: Any) -> Tensor:
    return s.broadcast(x, node.shape)


@native(torch.select, takes_empty=True)
def _select(s: Schedule, node: Call, x: Tensor, dim: int, index: Int) -> Tensor:
    if not 0 <= (index := index + x.shape[dim] if index < 0 else index) < x.shape[dim]:
        raise Invalid(f"an index is out of range for axis {dim}")
    return tensors.selected(x, dim % len(x.shape), index)


@native(torch.flip, takes_empty=True)
def _flip(s: Schedule, node: Call, x: Tensor, dims: Sequence[int]) -> Tensor:
    return sliced(
        x, {dim % len(x.shape): Span(x.shape[dim] - 1, x.shape[dim], -1) for dim in dims if x.shape}
    )


@native(torch.full, takes_empty=True)
def _full(s: Schedule, node: Call, _: Any, number: Int) -> Tensor:
    return s.filled(number, node.dtype, node.shape)


@native(torch.arange, takes_empty=True)
def _arange(s: Schedule, node: Call, _: Int) -> Tensor:
    return s.ramp(node.shape[0])


@native(torch.cat, takes_empty=True)
def _cat(s: Schedule, node: Call, pieces: Sequence[Tensor], dim: int) -> Tensor:
    return joined(s, pieces, dim % len(node.shape))


def joined(s: Schedule, pieces: Sequence[Tensor], dim: int) -> Tensor:
    if len(pieces) == 1:
        return pieces[0]
    order, shape = s.order_of(max(pieces, key=lambda x: usual(tensors.numel(x)))), list(pieces[0].shape)
    if max(usual(piece.shape[dim]) for piece in pieces) <= 2:  # or each would be written an element at a time
        order = [dim, *(axis for axis in order if axis != dim)]
    shape[dim] = sum(piece.shape[dim] for piece in pieces)
    y = tensors.new(shape, pieces[0].dtype, order)
    for piece, start in zip(pieces, accumulate((x.shape[dim] for x in pieces), initial=0), strict=False):
        s.write([(sliced(y, {dim: Span(start, piece.shape[dim])}), piece)])
    return y
