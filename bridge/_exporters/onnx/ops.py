"""ONNX for the calls that work element by element, along axes, on sizes, or by moving elements."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bridge._builder import Dim, T, Value, call, vocabulary
from bridge._builder.formats.onnx_types import FLOAT8_DTYPES
from bridge._builder.graph import sizes
from bridge._builder.graph.constants import literal
from bridge._builder.lowering.spellings import SPELLINGS
from bridge._builder.operations import windows
from bridge._builder.operations.indexing import gather
from bridge._builder.operations.tensors import cast
from bridge._errors import Unsupported
from bridge._exporters.onnx.writer import RULES, Writer, onnx_dtype, writes

_END = 2**63 - 1
# onnxruntime has few kernels for these, so they are computed as int32.
_NARROW = (torch.bool, torch.int8, torch.uint8, torch.int16)

_SAME_NAME = "Abs Acos Acosh Add Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor Log Mul Neg Pow"
_SAME_NAME += " Reciprocal Relu Round Sigmoid Sign Sin Sinh Sqrt Sub Tan Tanh IsNaN MatMul"
_DIRECT = {getattr(torch, name.lower()): name for name in _SAME_NAME.split()}
_DIRECT |= {functional.softplus: "Softplus", functional.softsign: "Softsign"}
_DIRECT |= {torch.maximum: "Max", torch.minimum: "Min", torch.eq: "Equal"}
_DIRECT |= {torch.lt: "Less", torch.le: "LessOrEqual", torch.gt: "Greater", torch.ge: "GreaterOrEqual"}
_DIRECT |= {torch.bitwise_and: "BitwiseAnd", torch.bitwise_or: "BitwiseOr", torch.bitwise_xor: "BitwiseXor"}
_DIRECT |= {torch.bitwise_not: "BitwiseNot"}
_LOGICAL = {
    torch.logical_and: "And",
    torch.logical_or: "Or",
    torch.logical_xor: "Xor",
    torch.logical_not: "Not",
}


def widened(rule: Callable[..., Any]) -> Callable[..., Any]:
    """Computes narrow integers as int32, and casts the result back."""

    def run(w: Writer, *args: Any, **kwargs: Any) -> Any:
        op = w.node.op
        first = 1 if op is torch.where else 0
        if (dtype := args[first].dtype) not in _NARROW:
            return rule(w, *args, **kwargs)
        wide = [cast(a, torch.int32) if getattr(a, "dtype", None) == dtype else a for a in args[first:]]
        return cast(call(op, *args[:first], *wide, **kwargs), w.node.dtype)

    return run


def _direct(op_type: str) -> Callable[..., str]:
    return lambda w, *operands: w.op(op_type, *operands)


def _spelled(function: Callable[..., Value]) -> Callable[..., Value]:
    return lambda w, *args, **kwargs: function(*args, **kwargs)


def _gelu(x: Value, approximate: str) -> Value:
    if approximate == "none":
        return x * (T.erf(x / math.sqrt(2)) + 1.0) * 0.5
    return x * (T.tanh((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1.0) * 0.5


_SPELLED: dict[Any, Callable[..., Value]] = SPELLINGS | {
    torch.ne: lambda a, b: ~T.eq(a, b),
    torch.rsqrt: lambda x: T.reciprocal(T.sqrt(x)),
    functional.gelu: _gelu,
    functional.hardswish: lambda x: x * T.clamp(x / 6.0 + 0.5, 0.0, 1.0),
}
RULES |= {op: widened(_direct(name)) for op, name in _DIRECT.items()}
RULES |= {op: _direct(name) for op, name in _LOGICAL.items()}
RULES |= {op: _spelled(function) for op, function in _SPELLED.items()}
RULES[torch.where] = widened(_direct("Where"))
RULES[functional.elu] = lambda w, x, alpha: w.op("Elu", x, alpha=float(alpha))
RULES[functional.leaky_relu] = lambda w, x, alpha: w.op("LeakyRelu", x, alpha=float(alpha))
RULES[torch.fmod] = widened(
    lambda w, a, b: w.op("Mod", a, b, fmod=1) if a.dtype.is_floating_point else _int_fmod(a, b)
)


@writes(*vocabulary.CASTS)
def _cast(w: Writer, x: Value, _: Any) -> str:
    dtype = w.node.dtype
    if {x.dtype, dtype}.isdisjoint(FLOAT8_DTYPES.values()):
        return w.cast(x, dtype)
    w.needs(21, "float8")  # 19 has it, but few ops move it there
    overflows = dtype in FLOAT8_DTYPES.values() and dtype != torch.float8_e4m3fn  # as in torch
    return w.op("Cast", x, to=onnx_dtype(dtype), saturate=0 if overflows else None)


def _int_fmod(a: Value, b: Value) -> Value:
    return a - T.div(a, b, rounding_mode="trunc") * b  # onnxruntime's own goes through a double


@writes(torch.remainder)
@widened
def _remainder(w: Writer, a: Value, b: Value) -> Any:
    if not a.dtype.is_floating_point:
        return w.op("Mod", a, b)
    rest = T.fmod(a, b)
    return T.where(T.ne(rest, 0.0) & T.logical_xor(rest < 0.0, b < 0.0), rest + b, rest)


@writes(torch.div)
@widened
def _div(w: Writer, a: Value, b: Value, rounding_mode: str | None) -> Any:
    if not a.dtype.is_floating_point:
        return w.op("Div", a - a % b if rounding_mode == "floor" else a, b)
    if rounding_mode == "floor":
        return T.round((a - a % b) / b)
    return T.sign(a / b) * T.floor(T.abs(a / b)) if rounding_mode else w.op("Div", a, b)


@writes(*vocabulary.SHIFTS)
def _shift(w: Writer, a: Value, b: Value) -> Value:
    powers = literal([*(1 << n for n in range(63)), -(1 << 63), 0])
    wide, count = cast(a, torch.int64), cast(b, torch.int64)  # before opset 28, BitShift takes no signed type
    count = T.where((count < 0) | (count > 64), 64, count)
    if w.node.op is torch.bitwise_left_shift:
        return cast(wide * gather(powers, 0, count), a.dtype)
    shifted = wide // gather(powers, 0, T.minimum(count, 62))
    return cast(T.where(count > 62, -cast(wide < 0, torch.int64), shifted), a.dtype)


@writes(torch.clamp)
@widened
def _clamp(w: Writer, x: Value, low: float | None, high: float | None) -> str:
    if x.dtype.is_floating_point:  # a bound that is left out would clip infinities
        low, high = -math.inf if low is None else low, math.inf if high is None else high
    return w.op("Clip", x, *(None if bound is None else literal(bound, x.dtype) for bound in (low, high)))


# Along axes


def _reduction(op_type: str) -> Callable[..., str]:
    def rule(w: Writer, x: Value, dim: Any, keepdim: bool) -> str:
        axes = [axis % x.ndim for axis in ([dim] if isinstance(dim, int) else dim)]
        if w.opset >= 18 or op_type == "ReduceSum":
            return w.op(op_type, x, w.ints(axes), keepdims=int(keepdim))
        return w.op(op_type, x, axes=axes, keepdims=int(keepdim))

    return widened(rule)


_REDUCTIONS = {torch.sum: "Sum", torch.mean: "Mean", torch.prod: "Prod", torch.amax: "Max", torch.amin: "Min"}
RULES |= {
    op: _reduction(f"Reduce{name}") for op, name in {**_REDUCTIONS, torch.logsumexp: "LogSumExp"}.items()
}
RULES[torch.argmax] = widened(lambda w, x, dim, keep: w.op("ArgMax", x, axis=dim, keepdims=int(keep)))
RULES[torch.argmin] = widened(lambda w, x, dim, keep: w.op("ArgMin", x, axis=dim, keepdims=int(keep)))
RULES[torch.softmax] = lambda w, x, dim: w.op("Softmax", x, axis=dim)
RULES[torch.log_softmax] = lambda w, x, dim: w.op("LogSoftmax", x, axis=dim)
RULES[torch.cumsum] = lambda w, x, dim: w.op("CumSum", x, literal(dim))
RULES[torch.cumprod] = lambda w, x, dim: w.op("CumProd", x, literal(dim))
RULES[torch.einsum] = lambda w, equation, *operands: w.op("Einsum", *operands, equation=_lower_case(equation))


def _lower_case(equation: str) -> str:
    letters = dict.fromkeys(filter(str.isalpha, equation))
    return equation.translate({ord(letter): ord("a") + i for i, letter in enumerate(letters)})


@writes(torch.sort)
def _sort(w: Writer, x: Value, dim: int, descending: bool, stable: bool) -> Any:
    if x.shape[dim] == 0:  # TopK must take something
        return x, cast(x, torch.int64)
    wide = cast(x, torch.int32) if x.dtype in _NARROW else x
    values, order = w.op("TopK", wide, w.ints([x.shape[dim]]), axis=dim, largest=int(descending), outputs=2)
    return values if wide is x else w.cast(values, x.dtype), order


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
RULES[torch.stack] = lambda w, tensors, dim: T.cat([T.unsqueeze(x, dim) for x in tensors], dim)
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
    if len(indices) == len(key):
        return w.op("GatherND", x, _stacked(indices))
    if indices:
        raise Unsupported("several index tensors must index the first axes")
    parts = {axis: part for axis, part in enumerate(key) if part != slice(None)}
    starts = [0 if part.start is None else part.start for part in parts.values()]
    stops = [_END if part.stop is None else part.stop for part in parts.values()]
    return w.op(
        "Slice", x, *map(w.ints, (starts, stops, list(parts), [part.step or 1 for part in parts.values()]))
    )


def _stacked(indices: Sequence[Value]) -> Value:
    zeros = (
        sum((index * 0 for index in indices[1:]), indices[0] * 0)
        if len({i.shape for i in indices}) > 1
        else None
    )
    return T.stack([index if zeros is None else index + zeros for index in indices], -1)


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
        return windows.pad_by_index(x, list(zip(pad[-2::-2], pad[::-2], strict=True)), "wrap")
    untouched: list[Dim] = [0] * (x.ndim - len(pad) // 2)
    pads = w.ints([*untouched, *pad[-2::-2], *untouched, *pad[::-2]])
    mode = {"replicate": "edge", "circular": "wrap"}.get(mode, mode)
    return w.op("Pad", x, pads, literal(value, x.dtype) if value else None, mode=mode)
