"""The calls that work element by element, in simpler ones that keep their infinities and NaNs."""

import math
from functools import reduce
from typing import Any

import numpy as np
import torch
from numpy.polynomial import chebyshev
from torch import Tensor
from torch.nn import functional

from bridge._builder.graph.constants import literal, number_in
from bridge._builder.graph.nodes import Value
from bridge._builder.lowering.table import DECOMPOSITIONS, decomposes
from bridge._builder.lowering.widening import in_float32
from bridge._builder.operations import control
from bridge._builder.operations.indexing import gather
from bridge._builder.operations.tensors import cast
from bridge._builder.recorder.record import F, T, call
from bridge._runtime import precision

DECOMPOSITIONS |= {
    torch.clone: lambda x: x,
    Tensor.type_as: lambda x, other: call(Tensor.to, x, other.dtype),
    # Tests and logic
    torch.ne: lambda a, b: ~T.eq(a, b),
    torch.gt: lambda a, b: T.lt(b, a),
    torch.ge: lambda a, b: T.le(b, a),
    torch.isnan: lambda x: T.ne(x, x),
    torch.isinf: lambda x: T.eq(T.abs(x), math.inf) if x.dtype.is_floating_point else T.ne(x, x),
    torch.logical_not: lambda x: T.bitwise_xor(x, True),
    torch.logical_and: T.bitwise_and,
    torch.logical_or: T.bitwise_or,
    torch.logical_xor: T.ne,
    torch.bitwise_not: lambda x: ~x if x.dtype == torch.bool else -x - 1,
    # Arithmetic
    torch.ceil: lambda x: -T.floor(-x),
    torch.sign: lambda x: cast(x > 0, x.dtype) - cast(x < 0, x.dtype),
    torch.reciprocal: lambda x: 1.0 / x,
    torch.rsqrt: lambda x: T.reciprocal(T.sqrt(x)),
    # Trigonometry
    torch.tan: lambda x: T.sin(x) / T.cos(x),
    torch.atan: lambda x: T.atan2(x, 1.0),
    torch.asin: lambda x: T.atan2(x, T.sqrt((1.0 - x) * (x + 1.0))),
    torch.acos: lambda x: T.atan2(T.sqrt((1.0 - x) * (x + 1.0)), x),
    torch.sinh: lambda x: T.tanh(x) * T.cosh(x),
    torch.acosh: lambda x: T.asinh(T.sqrt(x - 1.0) * T.sqrt(x + 1.0)),
    torch.atanh: lambda x: (T.log1p(x) - T.log1p(-x)) * 0.5,
    # Activations
    torch.relu: lambda x: T.maximum(x, 0),
    torch.sigmoid: lambda x: T.reciprocal(T.exp(-x) + 1.0),
    functional.leaky_relu: lambda x, alpha: T.where(x > 0.0, x, x * alpha),
    functional.elu: lambda x, alpha: T.where(x > 0.0, x, T.expm1(x) if alpha == 1 else F.elu(x, 1.0) * alpha),
    functional.softplus: lambda x: T.relu(x) + T.log1p(T.exp(-T.abs(x))),
    functional.softsign: lambda x: x / (T.abs(x) + 1.0),
    functional.silu: lambda x: x * T.sigmoid(x),
    functional.mish: lambda x: x * T.tanh(F.softplus(x)),
    precision.gelu: F.gelu,
    functional.hardswish: lambda x: x * T.clamp(x / 6.0 + 0.5, 0.0, 1.0),
}


@decomposes(functional.gelu)
def _gelu(x: Value, approximate: str) -> Value:
    if approximate == "none":
        return x * (T.erf(x / math.sqrt(2)) + 1.0) * 0.5
    return x * (T.tanh((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1.0) * 0.5


@decomposes(torch.clamp)
def _clamp(x: Value, low: float | None, high: float | None) -> Value:
    x = x if low is None else T.maximum(x, low)
    return x if high is None else T.minimum(x, high)


@decomposes(torch.log1p)
def _log1p(x: Value) -> Value:
    """Dividing by the part of x that survived 1 + x restores the digits that it lost."""
    u = x + 1.0
    return T.where(T.eq(u, 1.0) | T.eq(x, math.inf), x, T.log(u) * (x / (u - 1.0)))


@decomposes(torch.expm1)
def _expm1(x: Value) -> Value:
    half = T.tanh(x * 0.5)
    return T.where(T.abs(x) < 1.0, half * 2.0 / (1.0 - half), T.exp(x) - 1.0)


@decomposes(torch.cosh)
def _cosh(x: Value) -> Value:
    root = T.exp(T.abs(x) * 0.5)  # exp(x) would overflow before the result does
    return root * 0.5 * root + 0.5 / (root * root)


@decomposes(torch.asinh)
def _asinh(x: Value) -> Value:
    size = T.abs(x)
    exact = T.log1p(size + size * size / (T.sqrt(size * size + 1.0) + 1.0))
    return T.sign(x) * T.where(size > torch.finfo(x.dtype).eps ** -0.5, T.log(size) + math.log(2), exact)


@decomposes(torch.erfc)
@in_float32
def _erfc(x: Value) -> Value:
    """t * exp(p(t) - x * x) with t = 2 / (2 + |x|). Unlike 1 - erf(x), it keeps the digits of the tail."""

    def exponent(u: Any) -> Any:  # u = 2t - 1
        return np.log(torch.special.erfcx(torch.from_numpy(4 / (u + 1) - 2)).numpy() * 2 / (u + 1))

    fit = chebyshev.chebinterpolate(exponent, 24 if x.dtype == torch.float64 else 10)
    t = 2.0 / (T.abs(x) + 2.0)
    series = reduce(
        lambda total, term: (t * 2.0 - 1.0) * total + term, chebyshev.cheb2poly(fit)[::-1].tolist()
    )
    tail = t * T.exp(series - x * x)
    return T.where(x < 0.0, 2.0 - tail, tail)


def in_quadrant(acute: Value, y: Value, x: Value) -> Value:
    """`atan2(y, x)`, from that of their magnitudes."""

    def is_negative(v: Value) -> Value:
        return (v < 0.0) | (T.reciprocal(v) < 0.0)  # -0.0 too

    angle = T.where(is_negative(x), math.pi - acute, acute)
    return T.where(T.isnan(x), x, T.where(is_negative(y), -angle, angle))


def integer_power(x: Value, exponent: Value) -> Value:
    """By squaring, since runtimes go through a double. A fraction is cut to 0, as in torch."""
    if exponent.dims == () and (count := number_in(exponent) or 0) > 0:
        return reduce(lambda y, bit: y * y * x if bit == "1" else y * y, f"{count:b}"[1:], x)

    def step(y: Value, rest: Value, bit: Value) -> list[Value]:
        return [y * y * T.where(rest >= bit, x, 1), T.where(rest >= bit, rest - bit, rest)]

    bits = literal([1 << n for n in reversed(range(torch.iinfo(x.dtype).bits - 1))], x.dtype)
    y, _ = control.scan(step, [x * exponent * 0 + 1, T.where(exponent < 0, exponent % 2, exponent)], [bits])
    return T.where((exponent < 0) & T.ne(T.abs(x), 1), 0, y)


def _is_overshot(rest: Value, divisor: Value) -> Value:
    """Whether the truncated quotient, which leaves `rest`, is one above the floored one."""
    return T.ne(rest, 0) & T.logical_xor(rest < 0, divisor < 0)


@decomposes(torch.remainder)
def _remainder(a: Value, b: Value) -> Value:
    rest = T.fmod(a, b)
    return T.where(_is_overshot(rest, b), rest + b, rest)


@decomposes(torch.div)
def _div(a: Value, b: Value, rounding_mode: str | None) -> Value | None:
    floats = a.dtype.is_floating_point
    if rounding_mode != "floor":
        return T.sign(a / b) * T.floor(T.abs(a / b)) if floats and rounding_mode else None
    rest = T.fmod(a, b)
    whole = T.round((a - rest) / b) if floats else T.div(a, b, rounding_mode="trunc")
    floored = whole - cast(_is_overshot(rest, b), a.dtype)
    return T.where(T.eq(b, 0.0), a / b, floored) if floats else floored


def _power_of_two(count: Value) -> Value:
    """Zero for a count that shifts every bit out."""
    powers, count = literal([*(1 << n for n in range(63)), -(1 << 63), 0]), cast(count, torch.int64)
    return gather(powers, 0, T.where((count < 0) | (count > 64), 64, count))


@decomposes(torch.bitwise_left_shift)
def _shift_left(a: Value, count: Value) -> Value:
    return cast(cast(a, torch.int64) * _power_of_two(count), a.dtype)


@decomposes(torch.bitwise_right_shift)
def _shift_right(a: Value, count: Value) -> Value:
    wide, power = cast(a, torch.int64), _power_of_two(count)
    return cast(T.where(power > 0, wide // T.maximum(power, 1), -cast(wide < 0, torch.int64)), a.dtype)
