"""Names the function that a chain of elementwise calls computes, however it is spelled."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch.nn import functional

from bridge._calls import Activation
from bridge._passes.recognition.contents import number
from bridge._passes.recognition.recent import may_use_recent
from bridge._passes.recognition.spans import Span

IDENTITY = Activation("affine", 1.0, 0.0)
_NAMED = {
    torch.sigmoid: "sigmoid",
    torch.tanh: "tanh",
    functional.softsign: "softsign",
    functional.softplus: "softplus",
    functional.elu: "elu",
    functional.leaky_relu: "leaky_relu",
}
_HALF_ULP = 2**-24  # of float32 at 1: six times a stored sixth is that close, and rounds to 1
_LONGEST_RAMP = 4  # a scale, a shift and two bounds


class _Ramp(NamedTuple):
    """clip(scale * x + shift, low, high), with a positive scale."""

    scale: float = 1.0
    shift: float = 0.0
    low: float = -math.inf
    high: float = math.inf

    def after(self, inner: "_Ramp") -> "_Ramp":
        def at(x: float) -> float:
            return min(max(self.scale * x + self.shift, self.low), self.high)

        shift = self.scale * inner.shift + self.shift
        return _Ramp(self.scale * inner.scale, shift, at(inner.low), at(inner.high))


def readings(span: Span) -> Iterator[tuple[Activation, Span]]:
    """Each way to read `span` as a function of another span. The last is the identity."""
    if span.width and span.op in _NAMED:
        yield Activation(_NAMED[span.op], *map(float, span.value.args[1:])), span.operand(0)
    elif (inner := _logistic(span)) is not None:
        yield Activation("sigmoid"), inner
    elif (chosen := _above_threshold(span)) and may_use_recent():
        yield chosen
    for (scale, shift, low, high), inner in _ramps(span):
        if low == 0 and abs(high - 1) < _HALF_ULP:
            yield Activation("hard_sigmoid", scale, shift), inner
        elif (scale, shift, low, high) == (1, 0, 0, math.inf):
            yield Activation("relu"), inner
        elif (scale, shift) == (1, 0) and math.isfinite(low) and math.isfinite(high):
            yield Activation("clip", low, high), inner
        elif (shift, low, high) == (0, -math.inf, math.inf) and inner.op is torch.tanh:
            for slope, argument in [*_ramps(inner.operand(0)), (_Ramp(), inner.operand(0))]:
                if slope == _Ramp(slope.scale):
                    yield Activation("scaled_tanh", scale, slope.scale), argument
    yield IDENTITY, span


def unclipped(span: Span) -> tuple[float, Span]:
    """The bound of a symmetric clip and what it clips, or 0 and `span`."""
    for (scale, shift, low, high), inner in _ramps(span):
        if (scale, shift) == (1, 0) and 0 < high == -low < math.inf:
            return high, inner
    return 0.0, span


def complement(span: Span) -> Span | None:
    """x, if `span` is 1 - x."""
    if span.width and span.op is torch.sub and number(span.value.args[0]) == 1:
        return span.operand(1)
    for one, negative in span.operands(torch.add):
        if number(one.value) == 1:
            return _negated(negative)
    return None


def is_symmetric(function: Activation) -> bool:
    """Whether 1 - f(x) is f(-x)."""
    return function.name == "sigmoid" or (function.name, function.beta) == ("hard_sigmoid", 0.5)


def _negated(span: Span) -> Span | None:
    if span.width and span.op is torch.neg:
        return span.operand(0)
    return next((x for x, factor in span.operands(torch.mul) if number(factor.value) == -1), None)


def _logistic(span: Span) -> Span | None:
    """x, if `span` is 1 / (1 + exp(-x))."""
    divides_one = span.op is torch.div and not any(span.value.kwargs.values())
    if span.width and (span.op is torch.reciprocal or (divides_one and number(span.value.args[0]) == 1)):
        for one, power in span.operand(-1).operands(torch.add):
            if number(one.value) == 1 and power.op is torch.exp and power.width:
                return _negated(power.operand(0))
    return None


def _above_threshold(span: Span) -> tuple[Activation, Span] | None:
    """`where(bound < x, x, rest)`, as lowering spells a thresholded relu and an elu with a slope."""
    if not span.width or span.op is not torch.where or (test := span.operand(0)).op is not torch.lt:
        return None
    bound, x, rest = number(test.value.args[0]), span.operand(1), span.operand(2)
    if bound is None or not test.width or test.operand(1) != x:
        return None
    if number(rest.value) == 0:
        return Activation("thresholded_relu", bound), x
    for unit, factor in rest.operands(torch.mul) if bound == 0 else ():
        alpha = number(factor.value)
        if (
            alpha is not None
            and unit.op is functional.elu
            and (unit.operand(0), unit.value.args[1]) == (x, 1)
        ):
            return Activation("elu", alpha), x
    return None


def _ramps(span: Span) -> list[tuple[_Ramp, Span]]:
    """The calls with numbers that end in `span`, composed. The longest chain comes first."""
    found: list[tuple[_Ramp, Span]] = []
    ramp = _Ramp()
    while len(found) < _LONGEST_RAMP and (step := _ramp_step(span)):
        ramp, span = ramp.after(step[0]), step[1]
        found.append((ramp, span))
    return found[::-1]


def _ramp_step(span: Span) -> tuple[_Ramp, Span] | None:
    op, args = span.op, span.value.args
    op = {torch.clamp_min: torch.maximum, torch.clamp_max: torch.minimum}.get(op, op)
    if not span.width:
        return None
    if op in (torch.clamp, torch.relu, functional.relu6):
        low, high = args[1:] if op is torch.clamp else (0, None if op is torch.relu else 6)
        low, high = -math.inf if low is None else float(low), math.inf if high is None else float(high)
        return (_Ramp(low=low, high=high), span.operand(0)) if low < high else None
    commutes = op in (torch.add, torch.mul, torch.maximum, torch.minimum)
    if not commutes and (op not in (torch.sub, torch.div) or any(span.value.kwargs.values())):
        return None
    for index in (1, 0) if commutes else (1,):
        if (n := number(args[index])) is None or not math.isfinite(n):
            continue
        if op in (torch.mul, torch.div):
            return (_Ramp(n if op is torch.mul else 1 / n), span.operand(1 - index)) if n > 0 else None
        ramps = {torch.add: _Ramp(shift=n), torch.sub: _Ramp(shift=-n), torch.maximum: _Ramp(low=n)}
        return ramps.get(op, _Ramp(high=n)), span.operand(1 - index)
    return None
