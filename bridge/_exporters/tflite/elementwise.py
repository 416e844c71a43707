"""TFLite for the calls that work element by element, and for arithmetic on sizes."""

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bridge._builder import Constant, Dim, F, T, Value, call
from bridge._builder.graph import sizes
from bridge._builder.graph.constants import literal, number_in
from bridge._builder.graph.nodes import Type
from bridge._builder.lowering.spellings import SPELLINGS
from bridge._builder.operations import tensors
from bridge._builder.operations.indexing import gather
from bridge._builder.operations.tensors import cast
from bridge._errors import Unsupported
from bridge._exporters.tflite.writer import RULES, SIZE, Writer, spelled, writes

_NARROW = (torch.bool, torch.int8, torch.uint8, torch.int16)  # kernels take these for quantised numbers
_WITH_INT64 = {"ADD", "SUB", "MUL", "NEG", "FLOOR_MOD", "MAXIMUM", "MINIMUM", "SELECT_V2"}
_COMPARISONS = {torch.eq: "EQUAL", torch.ne: "NOT_EQUAL", torch.lt: "LESS", torch.le: "LESS_EQUAL"}
_COMPARISONS |= {torch.gt: "GREATER", torch.ge: "GREATER_EQUAL"}
_CLAMPS: dict[Any, str] = {(0, None): "RELU", (0, 6): "RELU6", (-1, 1): "RELU_N1_TO_1"}
BROADCAST_RANK = 4  # some kernels abort the process above it


def widened(rule: Callable[..., Any]) -> Callable[..., Any]:
    """Computes narrow integers as int32, and casts the result back."""

    def run(w: Writer, *args: Any, **kwargs: Any) -> Any:
        first = 1 if w.node.op is torch.where else 0
        if (dtype := args[first].dtype) not in _NARROW:
            return rule(w, *args, **kwargs)
        wide = [cast(a, torch.int32) if getattr(a, "dtype", None) == dtype else a for a in args[first:]]
        return cast(call(w.node.op, *args[:first], *wide, **kwargs), w.node.dtype)

    return run


def elementwise(w: Writer, type: str, *operands: Value) -> Value:
    result = w.node.type
    if operands[0].dtype == torch.int64 and type not in (*_WITH_INT64, *_COMPARISONS.values()):
        if type == "POW":
            raise Unsupported("TFLite's POW does not take int64")
        narrow = [cast(x, torch.int32) for x in operands]
        for x, small in zip(operands, narrow, strict=True):
            fits = tensors.reduce(torch.amin, T.eq(cast(small, torch.int64), x), range(x.ndim), False)
            tensors.require(fits, f"TFLite's {type} takes only numbers that fit in int32")
        return cast(_in_low_rank(w, type, narrow, Type(torch.int32, result.dims)), torch.int64)
    return _in_low_rank(w, type, list(operands), result)


def _in_low_rank(w: Writer, type: str, operands: list[Value], result: Type) -> Value:
    most = 6 if type in ("ADD", "SUB", "MUL") else BROADCAST_RANK
    if len(operands) == 1 or max(x.ndim for x in operands) <= most:
        return w.op(type, *operands, like=result)
    shape = common_shape(*(x.shape for x in operands))
    flat = [T.reshape(x if x.static_numel == 1 else T.broadcast_to(x, shape), [-1]) for x in operands]
    return T.reshape(w.op(type, *flat, like=Type(result.dtype, [sizes.product(shape)])), shape)


def common_shape(*shapes: Any) -> list[Dim]:
    """The shape that these broadcast to, in terms of their own sizes."""

    def stretched(a: Dim, b: Dim) -> Dim:
        known = sizes.broadcast([a], [b])[0]
        return sizes.largest(a, b) * sizes.smallest(a * b, 1) if known is None else known

    aligned = (sizes.with_rank(shape, max(map(len, shapes))) for shape in shapes)
    return [reduce(stretched, column) for column in zip(*aligned, strict=True)]


def _direct(type: str) -> Callable[..., Value]:
    return lambda w, *operands: elementwise(w, type, *operands)


def _erf(x: Value) -> Value:
    """Abramowitz and Stegun's formula 7.1.26, which is within 1.5e-7."""
    t = T.reciprocal(T.abs(x) * 0.3275911 + 1.0)
    series = t * 1.061405429
    for coefficient in (-1.453152027, 1.421413741, -0.284496736, 0.254829592):
        series = (series + coefficient) * t
    return T.sign(x) * (1.0 - series * T.exp(-(x * x)))


def _asinh(x: Value) -> Value:
    size = T.abs(x)
    exact = T.log1p(size + size * size / (T.sqrt(size * size + 1.0) + 1.0))
    return T.sign(x) * T.where(size > 1e9, T.log(size) + math.log(2), exact)


def _other_side(x: Value) -> Value:
    return T.sqrt((1.0 - x) * (x + 1.0))


def _fmod(a: Value, b: Value) -> Value:
    rest = T.abs(a) % T.abs(b)
    return T.where(a < 0, -rest, rest)


def _shift_left(a: Value, b: Value) -> Value:
    powers, count = literal([*(1 << n for n in range(63)), -(1 << 63), 0]), cast(b, torch.int64)
    return cast(
        cast(a, torch.int64) * gather(powers, 0, T.where((count < 0) | (count > 64), 64, count)), a.dtype
    )


_SPELLINGS: dict[Any, Callable[..., Value]] = SPELLINGS | {
    torch.reciprocal: lambda x: 1.0 / x,
    torch.isnan: lambda x: T.ne(x, x),
    torch.erf: _erf,
    torch.tan: lambda x: T.sin(x) / T.cos(x),
    torch.atan: lambda x: T.atan2(x, 1.0),
    torch.asin: lambda x: T.atan2(x, _other_side(x)),
    torch.acos: lambda x: T.atan2(_other_side(x), x),
    torch.sinh: lambda x: (T.expm1(x) - T.expm1(-x)) * 0.5,
    torch.cosh: lambda x: (T.exp(x) + T.exp(-x)) * 0.5,
    torch.asinh: _asinh,
    torch.acosh: lambda x: _asinh(T.sqrt(x - 1.0) * T.sqrt(x + 1.0)),
    torch.atanh: lambda x: (T.log1p(x) - T.log1p(-x)) * 0.5,
    functional.softplus: lambda x: T.relu(x) + T.log1p(T.exp(-T.abs(x))),
    functional.softsign: lambda x: x / (T.abs(x) + 1.0),
    torch.fmod: _fmod,
    torch.logical_xor: lambda a, b: T.ne(_truth(a), _truth(b)),
    torch.bitwise_not: lambda x: ~x if x.dtype == torch.bool else -x - 1,
    torch.bitwise_left_shift: _shift_left,
}
RULES |= {op: spelled(function) for op, function in _SPELLINGS.items()}

_SAME_NAME = "add sub mul neg maximum minimum bitwise_xor exp log sqrt rsqrt sin cos tanh"
_DIRECT = {getattr(torch, name): name.upper() for name in _SAME_NAME.split()} | _COMPARISONS
_DIRECT |= {torch.where: "SELECT_V2"}
_DIRECT |= {torch.sigmoid: "LOGISTIC", functional.hardswish: "HARD_SWISH", torch.remainder: "FLOOR_MOD"}
RULES |= {op: widened(_direct(type)) for op, type in _DIRECT.items()}


def _float_or(type: str, on_integers: Callable[[Value], Value]) -> Callable[..., Value]:
    return lambda w, x: w.op(type, x) if x.dtype.is_floating_point else on_integers(x)


RULES |= {op: _float_or(op.__name__.upper(), lambda x: x) for op in (torch.floor, torch.ceil, torch.round)}
RULES[torch.relu] = _float_or("RELU", lambda x: T.maximum(x, 0))
RULES[torch.abs] = widened(_float_or("ABS", lambda x: T.maximum(x, -x)))
RULES[torch.sign] = widened(_float_or("SIGN", lambda x: T.minimum(T.maximum(x, -1), 1)))
RULES[functional.leaky_relu] = lambda w, x, alpha: w.op("LEAKY_RELU", x, alpha=alpha)
RULES[functional.gelu] = lambda w, x, approximate: w.op("GELU", x, approximate=approximate == "tanh")
RULES[functional.elu] = lambda w, x, alpha: (
    w.op("ELU", x) if alpha == 1 else T.where(x > 0, x, F.elu(x, 1.0) * alpha)
)
RULES[torch.bitwise_right_shift] = widened(
    lambda w, a, b: elementwise(w, "RIGHT_SHIFT", a, T.where(b < 0, 31, b))
)


def _truth(x: Value) -> Value:
    return x if x.dtype == torch.bool else T.ne(x, 0)


def _logical(type: str) -> Callable[..., Value]:
    def rule(w: Writer, *operands: Value) -> Value:
        if w.node.dtype != torch.bool:
            raise Unsupported(f"TFLite has it for bool only, not for {w.node.dtype}")
        return elementwise(w, type, *operands)

    return rule


RULES[torch.logical_not] = _logical("LOGICAL_NOT")
RULES[torch.logical_and] = RULES[torch.bitwise_and] = _logical("LOGICAL_AND")
RULES[torch.logical_or] = RULES[torch.bitwise_or] = _logical("LOGICAL_OR")


@writes(Tensor.to, Tensor.type_as)
def _cast(w: Writer, x: Value, _: Any) -> Value:
    if isinstance(x, Constant) and x.dtype.itemsize > 1:  # such as a float16 weight
        return Constant(x.tensor.to(w.node.dtype), x.name)
    return x if x.dtype == w.node.dtype else T.ne(x, 0) if w.node.dtype == torch.bool else w.op("CAST", x)


RULES[Tensor.view] = lambda w, x, dtype: w.op("BITCAST", x)


@writes(torch.atan2)
def _atan2(w: Writer, y: Value, x: Value) -> Value:
    shape = common_shape(y.shape, x.shape)  # the kernel does not broadcast
    return w.op("ATAN2", T.broadcast_to(y, shape), T.broadcast_to(x, shape))


@writes(torch.pow)
@widened
def _pow(w: Writer, x: Value, exponent: Value) -> Value:
    return (
        x * x if number_in(exponent) == 2 and exponent.ndim <= x.ndim else elementwise(w, "POW", x, exponent)
    )


@writes(torch.div)
@widened
def _div(w: Writer, a: Value, b: Value, rounding_mode: str | None) -> Value:
    if not a.dtype.is_floating_point or rounding_mode is None:
        return elementwise(w, "FLOOR_DIV" if rounding_mode == "floor" else "DIV", a, b)
    return T.round((a - a % b) / b) if rounding_mode == "floor" else T.sign(a / b) * T.floor(T.abs(a / b))


@writes(torch.clamp)
def _clamp(w: Writer, x: Value, low: float | None, high: float | None) -> Value:
    named = _CLAMPS.get((low, high))
    if named and x.dtype.is_floating_point:
        return w.op(named, x)
    x = x if low is None else T.maximum(x, low)
    return x if high is None else T.minimum(x, high)


_SIZE_OPS = {operator.add: "ADD", operator.sub: "SUB", operator.mul: "MUL", operator.floordiv: "FLOOR_DIV"}
_SIZE_OPS |= {operator.mod: "FLOOR_MOD", torch.sym_max: "MAXIMUM", torch.sym_min: "MINIMUM"}


@writes(*sizes.OPS)
def _size_arithmetic(w: Writer, a: Dim, b: Dim) -> Value:
    bounded = (max(-(2**31), min(dim, 2**31 - 1)) if isinstance(dim, int) else dim for dim in (a, b))
    return w.op(_SIZE_OPS[w.node.op], *map(w.scalar, bounded), like=SIZE)
