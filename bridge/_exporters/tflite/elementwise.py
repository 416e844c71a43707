"""TFLite for the calls that work element by element, and for arithmetic on sizes."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bridge._builder import Constant, Dim, T, Value, call, vocabulary
from bridge._builder.graph import sizes
from bridge._builder.graph.constants import number_in
from bridge._builder.graph.nodes import Type
from bridge._builder.lowering import ranks, widened
from bridge._builder.lowering.elementwise import integer_power
from bridge._builder.operations import tensors
from bridge._builder.operations.tensors import cast
from bridge._builder.recorder.record import computed_in
from bridge._exporters.tflite.writer import RULES, SIZE, Writer, writes

_WITH_INT64 = {"ADD", "SUB", "MUL", "NEG", "FLOOR_MOD", "MAXIMUM", "MINIMUM", "SELECT_V2"}
_COMPARISONS = {torch.eq: "EQUAL", torch.ne: "NOT_EQUAL", torch.lt: "LESS", torch.le: "LESS_EQUAL"}
_COMPARISONS |= {torch.gt: "GREATER", torch.ge: "GREATER_EQUAL"}
_LOGICAL = {torch.bitwise_and: "LOGICAL_AND", torch.bitwise_or: "LOGICAL_OR"}
_CLAMPS: dict[Any, str] = {(0, None): "RELU", (0, 6): "RELU6", (-1, 1): "RELU_N1_TO_1"}
BROADCAST_RANK = 4  # some kernels abort the process above it


def elementwise(w: Writer, type: str, *operands: Value) -> Value:
    node, most_axes = w.node, 6 if type in ("ADD", "SUB", "MUL") else BROADCAST_RANK
    if len(operands) > 1 and node.ndim > most_axes:
        return ranks.on_vectors(node.op, *node.args, **node.kwargs)
    if operands[0].dtype != torch.int64 or type in (*_WITH_INT64, *_COMPARISONS.values()):
        return w.op(type, *operands)
    for x in operands:
        fits = tensors.reduce(torch.amin, T.eq(cast(cast(x, torch.int32), x.dtype), x), range(x.ndim), False)
        tensors.require(fits, f"TFLite's {type} takes only numbers that fit in int32")
    return computed_in(torch.int32, node.op, node.args, node.kwargs)


def _direct(type: str) -> Callable[..., Value]:
    return lambda w, *operands: elementwise(w, type, *operands)


@writes(torch.erf)
def _erf(w: Writer, x: Value) -> Value:
    """Abramowitz and Stegun's formula 7.1.26, which is within 1.5e-7."""
    t = T.reciprocal(T.abs(x) * 0.3275911 + 1.0)
    series = t * 1.061405429
    for coefficient in (-1.453152027, 1.421413741, -0.284496736, 0.254829592):
        series = (series + coefficient) * t
    return T.sign(x) * (1.0 - series * T.exp(-(x * x)))


@writes(torch.fmod)
@widened
def _fmod(w: Writer, a: Value, b: Value) -> Value:
    if a.dtype.is_floating_point:
        rest = T.abs(a) % T.abs(b)
        return T.where(a < 0, -rest, rest)
    rest = a % (b := T.abs(b))  # which leaves the lowest integer negative
    return T.where(T.ne(rest, 0) & T.ne(a < 0, b < 0), rest - b, rest)


_SAME_NAME = "add sub mul neg maximum minimum exp log sqrt rsqrt sin cos tanh floor ceil round"
_DIRECT = {getattr(torch, name): name.upper() for name in _SAME_NAME.split()} | _COMPARISONS
_DIRECT |= {torch.where: "SELECT_V2"}
_DIRECT |= {torch.sigmoid: "LOGISTIC", functional.hardswish: "HARD_SWISH", torch.remainder: "FLOOR_MOD"}
RULES |= {op: widened(_direct(type)) for op, type in _DIRECT.items()}
RULES[torch.relu] = lambda w, x: w.op("RELU", x) if x.dtype.is_floating_point else None
RULES[torch.sign] = lambda w, x: w.op("SIGN", x) if x.dtype.is_floating_point else None
RULES[torch.abs] = widened(lambda w, x: w.op("ABS", x) if x.dtype.is_floating_point else T.maximum(x, -x))
RULES[functional.leaky_relu] = lambda w, x, alpha: w.op("LEAKY_RELU", x, alpha=alpha)
RULES[functional.gelu] = lambda w, x, approximate: w.op("GELU", x, approximate=approximate == "tanh")
RULES[functional.elu] = lambda w, x, alpha: w.op("ELU", x) if alpha == 1 else None
RULES[torch.bitwise_right_shift] = widened(
    lambda w, a, b: elementwise(w, "RIGHT_SHIFT", a, T.where(b < 0, 31, b))
)
RULES[torch.logical_not] = lambda w, x: w.op("LOGICAL_NOT", x)


@writes(*vocabulary.BITWISE)
def _bitwise(w: Writer, a: Value, b: Value) -> Value:
    op = w.node.op
    if a.dtype == torch.bool:
        return T.ne(a, b) if op is torch.bitwise_xor else elementwise(w, _LOGICAL[op], a, b)
    if a.dtype == torch.int64:  # as pairs of int32
        pairs = (w.op("BITCAST", x, like=Type(torch.int32, [*x.shape, 2])) for x in (a, b))
        return w.op("BITCAST", call(op, *pairs))
    if a.dtype != torch.int32:
        return computed_in(torch.int32, op, (a, b), {})
    if op is torch.bitwise_xor:
        return elementwise(w, "BITWISE_XOR", a, b)
    # TFLite has only xor. a + b is (a ^ b) + 2 * (a & b), and halving first keeps that from overflowing.
    differing = T.bitwise_xor(a, b)
    half_a, half_b, half_differing = (T.bitwise_right_shift(x, 1) for x in (a, b, differing))
    both = half_a + half_b - half_differing + (a % 2) * (b % 2)
    return both if op is torch.bitwise_and else T.bitwise_xor(both, differing)


@writes(Tensor.to, Tensor.type_as)
def _cast(w: Writer, x: Value, _: Any) -> Value:
    if isinstance(x, Constant) and x.dtype.itemsize > 1:  # such as a float16 weight
        return Constant(x.tensor.to(w.node.dtype), x.name)
    return x if x.dtype == w.node.dtype else T.ne(x, 0) if w.node.dtype == torch.bool else w.op("CAST", x)


RULES[Tensor.view] = lambda w, x, dtype: w.op("BITCAST", x)


@writes(torch.atan2)
def _atan2(w: Writer, y: Value, x: Value) -> Value:
    shape = sizes.common_shape(y.shape, x.shape)  # the kernel does not broadcast
    return w.op("ATAN2", T.broadcast_to(y, shape), T.broadcast_to(x, shape))


@writes(torch.pow)
@widened
def _pow(w: Writer, x: Value, exponent: Value) -> Value:
    if number_in(exponent) == 2 and exponent.ndim <= x.ndim:
        return x * x
    return elementwise(w, "POW", x, exponent) if x.dtype.is_floating_point else integer_power(x, exponent)


@writes(torch.div)
@widened
def _div(w: Writer, a: Value, b: Value, rounding_mode: str | None) -> Value | None:
    if a.dtype.is_floating_point and rounding_mode:
        return None
    return elementwise(w, "FLOOR_DIV" if rounding_mode == "floor" else "DIV", a, b)


@writes(torch.clamp)
def _clamp(w: Writer, x: Value, low: float | None, high: float | None) -> Value | None:
    return w.op(_CLAMPS[low, high], x) if (low, high) in _CLAMPS and x.dtype.is_floating_point else None


_SIZE_OPS = {operator.add: "ADD", operator.sub: "SUB", operator.mul: "MUL", operator.floordiv: "FLOOR_DIV"}
_SIZE_OPS |= {operator.mod: "FLOOR_MOD", torch.sym_max: "MAXIMUM", torch.sym_min: "MINIMUM"}


@writes(*sizes.OPS)
def _size_arithmetic(w: Writer, a: Dim, b: Dim) -> Value:
    bounded = (max(-(2**31), min(dim, 2**31 - 1)) if isinstance(dim, int) else dim for dim in (a, b))
    return w.op(_SIZE_OPS[w.node.op], *map(w.scalar, bounded), like=SIZE)
