"""Rules for the calls that work element by element, or along axes."""

from typing import Any

import torch

from bridge._builder.graph.nodes import Node, Value
from bridge._native import tensors
from bridge._native.emitters.elements import ARITHMETIC, MATHS
from bridge._native.scheduling.rules import NO_EMITTER, Call, native, unless_float32
from bridge._native.scheduling.schedule import Schedule
from bridge._native.tensors import Tensor

_COMBINED_BY = {
    torch.sum: torch.add,
    torch.prod: torch.mul,
    torch.amax: torch.maximum,
    torch.amin: torch.minimum,
}


def _unless_plain_division(a: Value, b: Value, rounding_mode: str | None) -> str | None:
    return None if rounding_mode == (None if a.dtype.is_floating_point else "trunc") else NO_EMITTER


@native(*MATHS.keys() - {torch.pow}, unless=unless_float32, takes_empty=True)
@native(*ARITHMETIC, takes_empty=True)
def _each(s: Schedule, node: Call, *operands: Tensor) -> Tensor:
    return s.apply(node.op, *operands, dtype=node.dtype)


@native(torch.div, unless=_unless_plain_division, takes_empty=True)
@native(torch.fmod, unless=lambda a, b: NO_EMITTER if a.dtype.is_floating_point else None)
def _division(s: Schedule, node: Call, a: Tensor, b: Tensor, **_: Any) -> Tensor:
    """torch refuses an integer divisor of zero."""
    if not (b.dtype.is_floating_point or (tensors.is_constant(b) and b.array().all())):
        s.require(s.apply(torch.ne, b := s.held(b), 0))
    return s.apply(node.op, a, b)


@native(torch.pow, unless=unless_float32)
def _pow(s: Schedule, node: Call, x: Tensor, y: Tensor) -> Tensor:
    """torch has the same shortcuts, which differ from the general rule at -0 and at minus infinity."""
    x = s.broadcast(x, node.shape)
    match tensors.number_in(y):
        case 2:
            return s.apply(torch.mul, x, x)
        case 3:
            return s.apply(torch.mul, s.apply(torch.mul, x, x), x)
        case -2:
            return s.apply(torch.reciprocal, s.apply(torch.mul, x, x))
        case 0.5 | -0.5 | -1 as exponent:
            return s.apply({0.5: torch.sqrt, -0.5: torch.rsqrt, -1: torch.reciprocal}[exponent], x)
    return s.apply(torch.pow, x, y)


@native(torch.relu)
def _relu(s: Schedule, node: Call, x: Tensor) -> Tensor:
    return s.apply(torch.maximum, x, 0)


@native(torch.clamp, unless=lambda x, *_: None if x.dtype.is_floating_point else NO_EMITTER)
def _clamp(s: Schedule, node: Call, x: Tensor, low: float | None, high: float | None) -> Tensor:
    x = x if low is None else s.apply(torch.maximum, x, low)
    return x if high is None else s.apply(torch.minimum, x, high)


@native(torch.Tensor.to, torch.Tensor.type_as, torch.clone, takes_empty=True)
def _cast(s: Schedule, node: Call, x: Tensor, *_: Any) -> Tensor:
    return s.cast(x, node.dtype)


@native(torch.Tensor.view, unless=lambda x, dtype: NO_EMITTER if torch.bool in (x.dtype, dtype) else None)
def _view(s: Schedule, node: Call, x: Tensor, dtype: torch.dtype) -> Tensor:
    return s.apply(node.op, x, dtype=dtype)


@native(
    *_COMBINED_BY, unless=lambda x, dim, _: None if x.ndim and dim != () else NO_EMITTER, takes_empty=True
)
def _reduction(s: Schedule, node: Call, x: Tensor, dim: Any, _: bool) -> Tensor:
    y = s.reduced(_COMBINED_BY[node.op], x, [dim] if isinstance(dim, int) else dim)
    return s.reshaped(y, node.shape)


@native(torch.argmax, unless=lambda x, *_: None if x.ndim else NO_EMITTER)
def _argmax(s: Schedule, node: Call, x: Tensor, dim: int, _: bool) -> Tensor:
    """The first NaN, or else the first of the largest."""
    x, size = s.held(x), x.shape[dim]
    is_largest = s.apply(torch.eq, x, s.reduced(torch.maximum, x, [dim]))
    is_chosen = s.apply(torch.bitwise_or, is_largest, s.apply(torch.ne, x, x))
    ramp = s.ramp(size, dim, len(x.shape), torch.int32 if size < 2**31 else torch.int64)
    first = s.reduced(torch.minimum, s.apply(torch.where, is_chosen, ramp, size), [dim])
    return s.reshaped(s.cast(first, torch.int64), node.shape)


@native(torch.cumsum, unless=lambda x, _: None if x.ndim else NO_EMITTER)
def _cumsum(s: Schedule, node: Call, x: Tensor, dim: int) -> Tensor:
    """torch keeps the running total of floats in float64."""
    x, y = s.held(x), tensors.new(x.shape, x.dtype)
    order = [dim := dim % len(x.shape), *(axis for axis in range(len(x.shape)) if axis != dim)]
    terms, sums = tensors.permuted(x, order), tensors.permuted(y, order)
    total = s.copy(
        tensors.filled(0, torch.float64 if x.dtype.is_floating_point else x.dtype, terms.shape[1:])
    )
    s.main.touch(y.buffer)

    def step(counter: str) -> None:
        more = s.apply(torch.add, total, s.cast(terms.row(counter), total.dtype))
        s.write([(total, more), (sums.row(counter), s.cast(more, y.dtype))])

    s.main.loop(x.shape[dim], step)
    return y


@native(torch._assert_async)
def _assert(s: Schedule, node: Node, condition: Tensor, _: str) -> None:
    s.require(s.cast(condition, torch.bool))
