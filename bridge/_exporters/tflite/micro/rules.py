"""The calls that the writer spells differently for TFLite Micro. Every size is fixed."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from numpy.polynomial import Chebyshev, Polynomial
from torch.nn import functional

from bridge._builder import Constant, T, Value, call, vocabulary
from bridge._builder.graph.constants import literal, number_in
from bridge._builder.lowering import ranks, widened
from bridge._builder.lowering.channels_last import fixed_point_last
from bridge._builder.lowering.elementwise import in_quadrant
from bridge._builder.lowering.movement import puts_rows
from bridge._builder.operations import tensors
from bridge._builder.operations.indexing import gather, split
from bridge._builder.operations.quantization import Grid
from bridge._builder.operations.recurrent import arguments_of
from bridge._builder.operations.tensors import cast
from bridge._builder.recorder.record import computed_in
from bridge._builder.vocabulary.rules import registrar
from bridge._errors import Unsupported
from bridge._exporters.tflite.graph import Tensor
from bridge._exporters.tflite.micro.kernels import DTYPES, MOST_AXES, MOST_JOINED
from bridge._exporters.tflite.writer import RULES, Writer
from bridge._runtime import recurrent_ops
from bridge._runtime.fixed_point import fixed_point, ops, tables
from bridge._runtime.fixed_point.kernel import Operand, parsed
from bridge._runtime.quantization import dequantize

# These come before the writer's own rules. `_plain` passes a call on to those, and None to its decomposition.
MICRO_RULES: dict[Any, Callable[..., Any]] = {}
writes = registrar(MICRO_RULES)
_EXACT_IN_FLOAT = 2**24
_INTEGERS = (torch.int32, torch.int64)


def _plain(w: Writer) -> Any:
    return RULES[w.node.op](w, *w.node.args, **w.node.kwargs)


@writes(torch.sign, functional.gelu, torch.fft.rfft)
def _without_a_kernel(w: Writer, *_: Any, **__: Any) -> None:
    return None


@writes(torch.clamp)
def _clamp(w: Writer, x: Value, low: float | None, high: float | None) -> Value | None:
    return None if low == -1 else _plain(w)


@writes(recurrent_ops.lstm)
def _lstm(w: Writer, *_: Any, **__: Any) -> Any:
    return _plain(w) if fuses(arguments_of(w.node)) else None


def fuses(a: Any) -> bool:
    """Whether Micro's LSTM has all that a float call asks for. An integer call has no other form."""
    is_plain = a.gates == "ifgo" and a.compute == "float" and not (a.peephole or a.w_proj or a.norm_gain)
    return is_plain or bool(a.integers)


@writes(*vocabulary.CASTS)
def _cast(w: Writer, x: Value, _: Any) -> Value:
    if x.dtype != torch.uint8 or w.node.dtype == torch.uint8 or isinstance(x, Constant):
        return _plain(w)
    return cast(call(dequantize, x, literal(1.0), None), w.node.dtype)


@writes(torch.neg)
def _neg(w: Writer, x: Value) -> Value:
    return _plain(w) if x.dtype.is_floating_point else T.sub(literal(0, x.dtype), x)


@writes(torch.add, torch.sub, torch.mul)
def _arithmetic(w: Writer, a: Value, b: Value) -> Value:
    """int64 becomes int32, so a result that would not fit must stop the run."""
    if a.dtype == torch.int64:
        size = T.abs(call(w.node.op, cast(a, torch.float32), cast(b, torch.float32)))
        largest = tensors.reduce(torch.amax, size, range(size.ndim), False)
        tensors.require(largest < 2.0**31 - 2**9, "an int64 does not fit in TFLite Micro's int32")
    return _plain(w)


@writes(torch.div)
@widened
def _div(w: Writer, a: Value, b: Value, rounding_mode: str | None) -> Value | None:
    if a.dtype.is_floating_point:
        return _plain(w)
    return None if rounding_mode == "floor" else w.op("DIV", a, b)


@writes(torch.fmod, torch.remainder)
@widened
def _rest(w: Writer, a: Value, b: Value) -> Value | None:
    if a.dtype.is_floating_point:
        return _plain(w)
    return a - T.div(a, b, rounding_mode="trunc") * b if w.node.op is torch.fmod else None


@writes(torch.pow)
def _pow(w: Writer, x: Value, exponent: Value) -> Value:
    power = number_in(exponent) if exponent.ndim <= x.ndim else None
    is_float = x.dtype.is_floating_point
    if power is not None and 0 < abs(power) <= 8 and power % 1 == 0 and (power > 0 or is_float):
        y = reduce(operator.mul, [x] * int(abs(power)))
        return y if power > 0 else 1.0 / y
    if power in (0.5, -0.5):
        return T.sqrt(x) if power > 0 else T.rsqrt(x)
    is_positive = isinstance(x, Constant) and bool((x.tensor > 0).all())
    if is_float and (is_positive or (power is not None and power % 1)):
        return T.exp(T.log(x) * exponent)
    raise Unsupported("TFLite Micro has no POW, and neither operand is a constant that allows another form")


@writes(torch.atan2)
def _atan2(w: Writer, y: Value, x: Value) -> Value:
    """A polynomial for the first octant, within 1e-7 of its size."""
    rise, run = T.abs(y), T.abs(x)
    slope = T.where(T.eq(rise, run), cast(rise > 0.0, x.dtype), T.minimum(rise, run) / T.maximum(rise, run))
    fit = Chebyshev.interpolate(lambda t: np.arctan(t**0.5) / t**0.5, 9, [0, 1]).convert(kind=Polynomial)
    angle = slope * reduce(lambda total, term: slope * slope * total + term, fit.coef[::-1].tolist())
    angle = T.where(rise > run, math.pi / 2 - angle, angle)
    return in_quadrant(T.where(T.isnan(y), y, angle), y, x)


@writes(torch.where)
def _where(w: Writer, condition: Value, a: Value, b: Value) -> Value:
    if a.dtype == torch.bool:
        return (condition & a) | (~condition & b)
    if a.dtype.is_floating_point:
        return _plain(w)
    mask = cast(condition, torch.int32)
    return cast(cast(a, torch.int32) * mask + cast(b, torch.int32) * (1 - mask), a.dtype)


_PAIRWISE = {torch.sum: T.add, torch.prod: T.mul, torch.amax: T.maximum, torch.amin: T.minimum}


@writes(*_PAIRWISE)
def _reduction(w: Writer, x: Value, dim: Any, keepdim: bool) -> Value:
    op, axes = w.node.op, [dim] if isinstance(dim, int) else dim
    if not x.static_numel:
        return _plain(w)
    if op is not torch.prod:
        if x.dtype.is_floating_point:
            return _plain(w)
        if _largest(x) * (x.static_numel if op is torch.sum else 1) <= _EXACT_IN_FLOAT:
            return computed_in(torch.float32, op, w.node.args, {})
    for axis in axes:
        while (size := int(x.shape[axis])) > 1:
            first, second, *odd = split(x, axis, [size // 2] * 2 + [1] * (size % 2))
            x = T.cat([_PAIRWISE[op](first, second), *odd], axis)
    return T.reshape(x, w.node.shape)


def _largest(x: Value) -> float:
    """A bound on the magnitude of integers."""
    if isinstance(x, Constant):
        return float(x.tensor.double().abs().max()) if x.tensor.numel() else 0
    source = x.args[0] if x.op in (*vocabulary.CASTS, *vocabulary.VIEWS) else None
    if isinstance(source, Value) and not source.dtype.is_floating_point:
        return min(_largest(source), 256**x.dtype.itemsize)
    return 1 if x.dtype == torch.bool else 256**x.dtype.itemsize


@writes(torch.argmax, torch.argmin, torch.cumsum)
def _along_an_axis(w: Writer, x: Value, dim: int, *rest: Any) -> Value:
    count = int(x.shape[dim]) if w.node.op is torch.cumsum else 1
    if x.dtype.is_floating_point or _largest(x) * count > _EXACT_IN_FLOAT:
        return _plain(w)
    return cast(call(w.node.op, cast(x, torch.float32), dim, *rest), w.node.dtype)


@writes(torch.cat)
def _cat(w: Writer, parts: Sequence[Value], dim: int) -> Value:
    if len(parts) <= MOST_JOINED:
        return _plain(w)
    size = math.ceil(len(parts) / MOST_JOINED)
    return T.cat([T.cat(parts[i : i + size], dim) for i in range(0, len(parts), size)], dim)


@writes(torch.tile)
def _tile(w: Writer, x: Value, dims: Sequence[int]) -> Value | None:
    if 0 in dims:
        return None
    for axis, count in enumerate(dims):
        x = T.cat([x] * count, axis)
    return x


def _moved_in_floats(move: Callable[[Value], Value], x: Value) -> Value:
    """Micro transposes and gathers no int32, and a float holds half of one."""
    if _largest(x) <= _EXACT_IN_FLOAT:
        return cast(move(cast(x, torch.float32)), x.dtype)
    whole = cast(x, torch.int32)
    high = T.div(whole, 2**16, rounding_mode="trunc")
    high, low = (cast(move(cast(half, torch.float32)), torch.int32) for half in (high, whole - high * 2**16))
    return cast(high * 2**16 + low, x.dtype)


@writes(torch.permute)
def _permute(w: Writer, x: Value, dims: Sequence[int]) -> Value:
    moved = [axis for axis in dims if x.shape[axis] != 1]
    if moved == sorted(moved):
        return _plain(w)
    if x.dtype in (*_INTEGERS, torch.bool):
        return _moved_in_floats(lambda x: T.permute(x, dims), x)
    return ranks.permute_in_steps(x, dims) if x.ndim > MOST_AXES["TRANSPOSE"] else _plain(w)


@writes(operator.getitem)
def _getitem(w: Writer, x: Value, key: Sequence[Any]) -> Value | None:
    if any(isinstance(part, Value) for part in key):
        is_integer = x.dtype in (*_INTEGERS, torch.bool)
        return _moved_in_floats(lambda x: call(operator.getitem, x, key), x) if is_integer else _plain(w)
    return _plain(w) if x.ndim <= MOST_AXES["STRIDED_SLICE"] else ranks.slice_in_steps(x, key)


@writes(torch.select)
def _select(w: Writer, x: Value, dim: int, index: Any) -> Value:
    if not isinstance(index, int) and x.dtype in (*_INTEGERS, torch.bool):
        return _moved_in_floats(lambda x: T.select(x, dim, index), x)
    if x.ndim <= MOST_AXES["STRIDED_SLICE"] or x.shape[dim] == 1:
        return _plain(w)
    view = ranks.on_axis(x, dim % x.ndim, lambda x: T.select(x, 1, index)[:, None])
    return T.reshape(view, w.node.shape)


@writes(torch.index_put)
def _index_put(w: Writer, x: Value, indices: Sequence[Value], values: Value) -> Value | None:
    """Micro cannot scatter, so each row is gathered: the last value that is meant for it, or its own."""
    if not puts_rows(x, indices, values):
        return None
    rows, new = torch.arange(count := int(x.shape[0])), torch.arange(int(values.shape[0])) + count
    if isinstance(index := indices[0], Constant):
        rows.numpy()[index.tensor.numpy()] = new.numpy()
        return gather(T.cat([x, values]), 0, literal(rows))
    hits = T.eq(T.where(index < 0, index + count, index)[:, None], literal(rows))
    sources = T.amax(T.where(hits, literal(new.float()[:, None]), literal(rows.float())), [0], False)
    return gather(T.cat([x, values]), 0, cast(sources, torch.int32))


@writes(torch.sort)
def _sort(w: Writer, x: Value, dim: int, descending: bool, stable: bool) -> Any:
    """A vector of integers, such as a packed sequence's lengths. A place is the count of those before it."""
    if x.ndim != 1 or x.dtype not in _INTEGERS:
        return _plain(w)
    at, own = T.arange(x.shape[0]), x[:, None]
    before = (x > own if descending else x < own) | (T.eq(x, own) & (at < at[:, None]))
    order = T.index_put(at, [T.sum(cast(before, torch.int64), [1], False)], at)
    return gather(x, 0, order), order


@writes(fixed_point, fixed_point_last)
def _fixed_point(w: Writer, floats: Sequence[Value], scale: Any, sizes: Any, text: str) -> Value:
    """An op of one byte that Micro lacks is a table."""
    kernel = parsed(text)
    is_table = kernel.name in tables.FLOATS and kernel.inputs[0].dtype == torch.int8
    if not is_table or torch.int8 in DTYPES.get(kernel.name, ()):
        return _plain(w)
    source, result = Grid(*kernel.inputs[0]), Grid(*kernel.output)
    table = ops.exactly(kernel, [Operand(tables.every(torch.int8), source.scale, source.zero)], ())
    rows = Tensor.holding(table, scales=(result.scale,), zero=result.zero)
    index = cast(source.quantize(floats[0]), torch.int32) + 128
    return w.op("DEQUANTIZE", w.op("GATHER", rows, index, like=w.declare(w.node.type).like(result)))
