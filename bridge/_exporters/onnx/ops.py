"""ONNX for the calls that work element by element, along axes, on sizes, or by moving elements."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bridge._builder import Constant, Dim, T, Value, vocabulary
from bridge._builder.formats.onnx_types import FLOAT8_DTYPES
from bridge._builder.graph import sizes
from bridge._builder.graph.constants import literal
from bridge._builder.lowering import widened
from bridge._builder.lowering.elementwise import in_quadrant, integer_power
from bridge._builder.operations import control, windows
from bridge._builder.operations.indexing import nan_stand_in, slice_axis
from bridge._builder.operations.tensors import cast, full, move_axis
from bridge._errors import Unsupported
from bridge._exporters.onnx.writer import RULES, Writer, onnx_dtype, writes

_END = 2**63 - 1

_SAME_NAME = "Abs Acos Acosh Add Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor Log Mul Neg"
_SAME_NAME += " Reciprocal Relu Round Sigmoid Sign Sin Sinh Sqrt Sub Tan Tanh IsNaN MatMul"
_DIRECT = {getattr(torch, name.lower()): name for name in _SAME_NAME.split()}
_DIRECT |= {functional.softplus: "Softplus", functional.softsign: "Softsign"}
_DIRECT |= {torch.maximum: "Max", torch.minimum: "Min", torch.eq: "Equal"}
_DIRECT |= {torch.lt: "Less", torch.le: "LessOrEqual", torch.gt: "Greater", torch.ge: "GreaterOrEqual"}
_DIRECT |= {torch.bitwise_and: "BitwiseAnd", torch.bitwise_or: "BitwiseOr", torch.bitwise_xor: "BitwiseXor"}
_DIRECT |= {torch.bitwise_not: "BitwiseNot"}
_DIRECT |= {torch.where: "Where"}


def _direct(op_type: str) -> Callable[..., str]:
    return lambda w, *operands: w.op(op_type, *operands)


RULES |= {op: widened(_direct(name)) for op, name in _DIRECT.items()}
RULES |= {getattr(torch, f"logical_{name.lower()}"): _direct(name) for name in ("And", "Or", "Xor", "Not")}
RULES[torch.det] = _direct("Det")
RULES[torch.rand_like], RULES[torch.randn_like] = map(_direct, ("RandomUniformLike", "RandomNormalLike"))
RULES[Tensor.view] = lambda w, x, dtype: w.op("BitCast", x, to=onnx_dtype(dtype))
RULES[functional.gelu] = lambda w, x, **how: w.op("Gelu", x, **how) if w.opset >= 20 else None
RULES[functional.elu] = lambda w, x, alpha: w.op("Elu", x, alpha=float(alpha))
RULES[functional.leaky_relu] = lambda w, x, alpha: w.op("LeakyRelu", x, alpha=float(alpha))
RULES[torch.remainder] = widened(lambda w, a, b: None if a.dtype.is_floating_point else w.op("Mod", a, b))
RULES[torch.pow] = widened(
    lambda w, a, b: w.op("Pow", a, b) if a.dtype.is_floating_point else integer_power(a, b)
)


@writes(*vocabulary.CASTS)
def _cast(w: Writer, x: Value, _: Any) -> str:
    dtype = w.node.dtype
    if {x.dtype, dtype}.isdisjoint(FLOAT8_DTYPES.values()):
        return w.cast(x, dtype)
    w.needs(21, "float8")  # 19 has it, but few ops move it there
    overflows = dtype in FLOAT8_DTYPES.values() and dtype != torch.float8_e4m3fn  # as in torch
    return w.op("Cast", x, to=onnx_dtype(dtype), saturate=0 if overflows else None)


@writes(torch.fmod)
@widened
def _fmod(w: Writer, a: Value, b: Value) -> Any:
    if a.dtype.is_floating_point:
        return w.op("Mod", a, b, fmod=1)
    return a - T.div(a, b, rounding_mode="trunc") * b  # onnxruntime's own goes through a double


@writes(torch.div)
@widened
def _div(w: Writer, a: Value, b: Value, rounding_mode: str | None) -> str | None:
    is_own = rounding_mode == (None if a.dtype.is_floating_point else "trunc")
    return w.op("Div", a, b) if is_own else None


@writes(torch.atan2)
def _atan2(w: Writer, y: Value, x: Value) -> Value:
    slope = T.where(T.eq(y, 0.0), 0.0, T.where(T.eq(T.abs(y), T.abs(x)), 1.0, T.abs(y / x)))
    return in_quadrant(T.atan(slope), y, x)


@writes(torch.clamp)
@widened
def _clamp(w: Writer, x: Value, low: float | None, high: float | None) -> str:
    if x.dtype.is_floating_point:  # a bound that is left out would clip infinities
        low, high = -math.inf if low is None else low, math.inf if high is None else high
    return w.op("Clip", x, *(None if bound is None else literal(bound, x.dtype) for bound in (low, high)))


# Along axes


def _whole_sum(x: Value, axis: int) -> Value:
    padded = windows.pad(x, [(1, 0), *[(0, 0)] * (x.ndim - 1 - axis)])
    return slice_axis(T.cumsum(padded, axis), axis, -1, None)


def _whole_product(x: Value, axis: int) -> Value:
    rows = move_axis(x, axis, 0)
    return control.scan(lambda so_far, row: [so_far * row], [full(rows.shape[1:], 1, x.dtype)], [rows])[0]


# onnxruntime reduces integers in a double. That holds sums of narrow ones, and products of flags.
_WHOLE: dict[str, Any] = {"ReduceSum": (_whole_sum, (torch.bool, torch.int8, torch.uint8, torch.int16))}
_WHOLE |= {"ReduceProd": (_whole_product, (torch.bool,))}


def _reduction(op_type: str) -> Callable[..., Any]:
    def rule(w: Writer, x: Value, dim: Any, keepdim: bool) -> Any:
        axes = [axis % x.ndim for axis in ([dim] if isinstance(dim, int) else dim)]
        if x.dtype == torch.int64 and op_type in _WHOLE:
            whole, small = _WHOLE[op_type]
            if x.op not in vocabulary.CASTS or x.args[0].dtype not in small:
                return T.reshape(functools.reduce(whole, axes, x), w.node.shape)
        if w.opset >= 18 or op_type == "ReduceSum":
            return w.op(op_type, x, w.ints(axes), keepdims=int(keepdim))
        return w.op(op_type, x, axes=axes, keepdims=int(keepdim))

    return widened(rule)


_REDUCTIONS = {torch.sum: "Sum", torch.mean: "Mean", torch.prod: "Prod", torch.amax: "Max", torch.amin: "Min"}
RULES |= {
    op: _reduction(f"Reduce{name}") for op, name in {**_REDUCTIONS, torch.logsumexp: "LogSumExp"}.items()
}
RULES[torch.softmax] = lambda w, x, dim: w.op("Softmax", x, axis=dim)
RULES[torch.log_softmax] = lambda w, x, dim: w.op("LogSoftmax", x, axis=dim)
RULES[torch.cumsum] = lambda w, x, dim: w.op("CumSum", x, literal(dim))
RULES[torch.cumprod] = lambda w, x, dim: w.op("CumProd", x, literal(dim))


@writes(torch.argmax, torch.argmin)
@widened
def _arg_extreme(w: Writer, x: Value, dim: int, keepdim: bool) -> str:
    if x.op is torch.where and x.args[0] is T.isnan(x.args[2]) and isinstance(given := x.args[1], Constant):
        own = nan_stand_in(w.node.op, x, dim, unless_first=True)  # the op treats NaN so by itself
        x = x.args[2] if isinstance(own, Constant) and own.tensor.equal(given.tensor) else x
    return w.op("ArgMax" if w.node.op is torch.argmax else "ArgMin", x, axis=dim, keepdims=int(keepdim))


@writes(torch.einsum)
def _einsum(w: Writer, equation: str, *operands: Value) -> str | None:
    if not w.node.dtype.is_floating_point:  # onnxruntime would sum in a double
        return None
    letters = dict.fromkeys(filter(str.isalpha, equation))
    lower_case = equation.translate({ord(letter): ord("a") + i for i, letter in enumerate(letters)})
    return w.op("Einsum", *operands, equation=lower_case)


@writes(torch.sort)
@widened
def _sort(w: Writer, x: Value, dim: int, descending: bool, stable: bool) -> Any:
    if x.shape[dim] == 0:  # TopK must take something
        return x, cast(x, torch.int64)
    return w.op("TopK", x, w.ints([x.shape[dim]]), axis=dim, largest=int(descending), outputs=2)


# Sizes

_SIZE_OPS = {operator.add: "Add", operator.sub: "Sub", operator.mul: "Mul", operator.mod: "Mod"}
_SIZE_OPS |= {torch.sym_max: "Max", torch.sym_min: "Min"}


@writes(*sizes.OPS)
def _size_arithmetic(w: Writer, a: Dim, b: Dim) -> str:
    left, right = w.ints([a]), w.ints([b])
    if w.node.op is not operator.floordiv:
        return w.op(_SIZE_OPS[w.node.op], left, right)
    exact = sizes.nonnegative(a) and sizes.nonnegative(b)
    return w.op("Div", left if exact else w.op("Sub", left, w.op("Mod", left, right)), right)


RULES[Tensor.size] = lambda w, x, dim: w.op("Gather", w.op("Shape", x), w.ints([dim]))
RULES[Tensor.item] = lambda w, x: w.op("Reshape", x, w.ints([1]))
RULES[torch.arange] = lambda w, end: w.op("Range", literal(0), w.scalar(end), literal(1))
RULES[torch.full] = lambda w, size, fill: (
    w.op("Expand", w.scalar(fill), w.ints(size)) if size else w.scalar(fill)
)


@writes(torch._assert_async)
def _assert(w: Writer, condition: Value, message: str) -> tuple[()]:
    """ONNX has no assertion, but an index out of range stops a runtime too."""
    w.kept.add(w.op("Gather", literal([0]), cast(~condition, torch.int64), doc_string=message))
    return ()


# Movement

RULES[torch.permute] = lambda w, x, dims: w.op("Transpose", x, perm=list(dims))
RULES[torch.unsqueeze] = lambda w, x, dim: w.op("Unsqueeze", x, w.ints([dim]))
RULES[torch.select] = lambda w, x, dim, index: w.op("Gather", x, w.scalar(index), axis=dim)
RULES[torch.cat] = lambda w, tensors, dim: w.op("Concat", *tensors, axis=dim)
RULES[torch.broadcast_to] = lambda w, x, size: w.op("Expand", x, w.ints(size))
RULES[torch.tile] = lambda w, x, dims: w.op("Tile", x, w.ints(dims))
RULES[torch.gather] = lambda w, x, dim, index: w.op("GatherElements", x, index, axis=dim)
RULES[torch.scatter] = lambda w, x, dim, index, src: w.op("ScatterElements", x, index, src, axis=dim)
RULES[torch.nonzero] = lambda w, x: w.op("Transpose", w.op("NonZero", cast(x, torch.bool)), perm=[1, 0])


@writes(torch.reshape)
def _reshape(w: Writer, x: Value, shape: Sequence[Dim]) -> str:
    if 0 in shape:
        w.needs(14, "a reshape to no elements")
    may_be_empty = w.opset >= 14 and any(not isinstance(size, int) or size == 0 for size in shape)
    return w.op("Reshape", x, w.ints(shape), allowzero=1 if may_be_empty and -1 not in shape else None)


@writes(torch.flip)
def _flip(w: Writer, x: Value, dims: Sequence[int]) -> str:
    backwards = w.ints([-1] * len(dims))
    return w.op("Slice", x, backwards, w.ints([-_END] * len(dims)), w.ints(dims), backwards)


@writes(operator.getitem)
def _getitem(w: Writer, x: Value, key: Sequence[Any]) -> Any:
    indices = [part for part in key if isinstance(part, Value)]
    if len(indices) == 1:
        return w.op("Gather", x, indices[0], axis=len(key) - 1)
    if indices:
        return w.op("GatherND", x, _stacked(indices)) if len(indices) == len(key) else None
    parts = {axis: part for axis, part in enumerate(key) if part != slice(None)}
    starts = [0 if part.start is None else part.start for part in parts.values()]
    stops = [_END if part.stop is None else part.stop for part in parts.values()]
    return w.op(
        "Slice", x, *map(w.ints, (starts, stops, list(parts), [part.step or 1 for part in parts.values()]))
    )


def _stacked(indices: Sequence[Value]) -> Value:
    shape = sizes.common_shape(*(index.shape for index in indices))
    return T.stack([T.broadcast_to(index, shape) for index in indices], -1)


@writes(torch.index_put)
def _index_put(w: Writer, x: Value, indices: Sequence[Value], values: Value) -> str:
    stacked = _stacked(indices)
    return w.op(
        "ScatterND", x, stacked, T.broadcast_to(values, [*stacked.shape[:-1], *x.shape[len(indices) :]])
    )


@writes(torch.scatter_reduce)
def _scatter_reduce(w: Writer, x: Value, dim: int, index: Value, src: Value, reduce: str) -> str:
    if (reduction := {"sum": "add", "prod": "mul", "amax": "max", "amin": "min"}.get(reduce)) is None:
        raise Unsupported(f"ONNX cannot scatter with {reduce!r}")
    w.needs(16 if reduction in ("add", "mul") else 18, f"a scatter with {reduction}")
    return w.op("ScatterElements", x, index, src, axis=dim, reduction=reduction)


@writes(functional.pad)
@widened
def _pad(w: Writer, x: Value, pad: Sequence[Dim], mode: str, value: float | None) -> Any:
    if mode == "circular" and w.opset < 19:
        return None
    pads = w.ints([amount for side in zip(*sizes.pad_pairs(x, pad), strict=True) for amount in side])
    mode = {"replicate": "edge", "circular": "wrap"}.get(mode, mode)
    return w.op("Pad", x, pads, literal(value, x.dtype) if value else None, mode=mode)
