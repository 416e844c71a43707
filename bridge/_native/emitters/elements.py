"""What each call that works element by element does to lanes, and a formula's value at one place."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from bridge._builder.operations.fixed_point import high_half
from bridge._native.emitters.functions import Function, Pointers
from bridge._native.extents import Int
from bridge._native.tensors import PRODUCT, TAKE, Formula, Tensor, View, number_in, parts
from bridge._runtime.quantization import dequantize
from bridge._vectors import maths
from bridge._vectors.lanes import Lanes, at_least, at_most, where


def _extreme(held: Callable[[Lanes, Lanes], Lanes]) -> Callable[[Lanes, Lanes], Lanes]:
    def extreme(a: Lanes, b: Lanes) -> Lanes:
        may_be_nan = b.is_float and (b.number is None or b.number != b.number)
        return where(b.differs(b), b, held(a, b)) if may_be_nan else held(a, b)

    return extreme


def _rounding(name: str) -> Callable[[Lanes], Lanes]:
    return lambda x: x.intrinsic(name) if x.is_float else x


def _high_half(a: Lanes, b: Lanes) -> Lanes:
    """The even lanes and the odd ones are multiplied where they lie, which spares widening and narrowing."""
    count = a.count + a.count % 2

    def as_pairs(x: Lanes) -> Lanes:
        return x.made(f"bitcast {x.picked(range(count))} to <{count // 2} x i64>", torch.int64, count // 2)

    x, y = as_pairs(a), as_pairs(b)
    products = (x << 32 >> 32) * (y << 32 >> 32), (x >> 32) * (y >> 32)
    even, odd = (p.made(f"bitcast {p} to <{count} x i32>", torch.int32, count) for p in products)
    return even.picked((lane + 1 if lane % 2 == 0 else count + lane for lane in range(a.count)), odd)


# Of float32 alone.
MATHS: dict[Any, Callable[..., Lanes]] = {
    torch.exp: maths.exp,
    torch.log: maths.log,
    torch.sigmoid: maths.sigmoid,
    torch.tanh: maths.tanh,
    torch.erf: maths.erf,
    torch.sin: maths.sin,
    torch.cos: maths.cos,
    torch.atan2: maths.atan2,
    torch.pow: maths.power,
}
ARITHMETIC: dict[Any, Callable[..., Lanes]] = {
    torch.add: lambda a, b: a | b if a.dtype == torch.bool else a + b,
    torch.sub: operator.sub,
    torch.mul: operator.mul,
    torch.neg: operator.neg,
    torch.abs: abs,
    torch.maximum: _extreme(at_least),
    torch.minimum: _extreme(at_most),
    torch.sqrt: lambda x: x.intrinsic("sqrt"),
    torch.rsqrt: lambda x: 1.0 / x.intrinsic("sqrt"),
    torch.reciprocal: lambda x: 1.0 / x,
    torch.floor: _rounding("floor"),
    torch.ceil: _rounding("ceil"),
    torch.round: _rounding("roundeven"),
    torch.eq: Lanes.equals,
    torch.ne: Lanes.differs,
    torch.lt: operator.lt,
    torch.le: operator.le,
    torch.gt: operator.gt,
    torch.ge: operator.ge,
    torch.bitwise_and: operator.and_,
    torch.bitwise_or: operator.or_,
    torch.bitwise_xor: operator.xor,
    torch.bitwise_not: operator.invert,
    torch.where: where,
    high_half: _high_half,
}
_OPERATIONS: dict[Any, Callable[..., Lanes]] = {
    **MATHS,
    **ARITHMETIC,
    torch.div: lambda a, b: a / b if a.is_float else a.truncated("div", b),
    torch.fmod: lambda a, b: a.truncated("rem", b),
    # These two take a count that is less than their type's bits.
    torch.bitwise_left_shift: operator.lshift,
    torch.bitwise_right_shift: operator.rshift,
}
WHOLE = "whole"  # the detail of a cast of floats that are known to be whole, finite and in range
EXACT = "exact"  # the detail of a cast that marks sums which eager mode also has exactly
_CASTS: dict[Any, Callable[..., Lanes]] = {torch.Tensor.to: Lanes.to, torch.Tensor.view: Lanes.bits_as}
_INSTRUCTIONS = dict.fromkeys(MATHS, 25) | {torch.sin: 150, torch.cos: 150, torch.pow: 80, torch.div: 10}


def instructions(*tensors: Tensor) -> int:
    """Roughly, for one vector."""
    return sum(_INSTRUCTIONS.get(part.op, 1) for part in {part for x in tensors for part in parts(x)})


def views_read(*tensors: Tensor) -> list[View]:
    """Those that need a pointer, apart from the operands of products."""
    found = [x for tensor in tensors for part in parts(tensor) if part.op != PRODUCT for x in part.operands]
    taken = [part.operands[0] for tensor in tensors for part in parts(tensor) if part.op == TAKE]
    views = (x for x in (*tensors, *found) if isinstance(x, View) and (x.number is None or x in taken))
    return list(dict.fromkeys(views))


class Place:
    """`count` elements of every view, along the axis that fills the lanes."""

    def __init__(
        self,
        code: Function,
        views: Sequence[View],
        at: Pointers,
        strides: Sequence[Int],
        count: Int,
        lanes: int,
    ) -> None:
        self.code, self.count, self.lanes = code, count, lanes
        self.access = dict(zip(views, zip(at, strides, strict=True), strict=True))
        self.known: dict[Tensor, Lanes] = {}

    def value(self, x: Tensor) -> Lanes:
        if x not in self.known:
            self.known[x] = self._loaded(x) if isinstance(x, View) else self._computed(x)
        return self.known[x]

    def _loaded(self, x: View) -> Lanes:
        if x.number is not None:
            return Lanes.of(self.code, x.number, x.dtype, self.lanes)
        return self.code.load(*self.access[x], self.count, self.lanes)

    def _computed(self, x: Formula) -> Lanes:
        if x.op == TAKE:
            return self._taken(*x.views)
        if x.op is dequantize:
            q, scale, zero = x.operands
            whole = q.operands[0] if isinstance(q, Formula) and q.detail == WHOLE else q
            steps, step = self.value(whole).to(x.dtype), self.value(scale)
            return (steps if number_in(zero) == 0 else steps - self.value(zero).to(x.dtype)) * step
        operands = [self.value(operand) for operand in x.operands]
        return _CASTS[x.op](*operands, x.dtype) if x.op in _CASTS else _OPERATIONS[x.op](*operands)

    def _taken(self, source: View, offsets: View) -> Lanes:
        pointer, stride = self.access[source]
        if offsets.number is None and self.access[offsets][1]:
            return self.code.gather(pointer, stride, self.value(offsets), self.count)
        shifted = self.code.shifted(pointer, self.code.lane(self.value(offsets)), 1)
        return self.code.load(shifted, stride, self.count, self.lanes)
