"""TFLite for the calls that make, move or pick elements."""

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bridge._builder import Constant, Dim, Size, T, Value
from bridge._builder.graph.constants import literal
from bridge._builder.graph.nodes import Type
from bridge._builder.graph.sizes import from_start, nonnegative, pad_pairs, with_rank
from bridge._builder.lowering import ranks, widened
from bridge._builder.lowering.movement import puts_rows, scatters_vectors
from bridge._builder.operations import windows
from bridge._builder.operations.indexing import flat_position, gather, wrap_negative
from bridge._builder.operations.tensors import along, cast, full
from bridge._builder.recorder.record import computed_in
from bridge._errors import Unsupported
from bridge._exporters.tflite.writer import RULES, SIZE, Writer, writes

_MOST_AXES = 5  # of a slice or a pad
_MOST_TRANSPOSED_AXES = 6

RULES[torch.rand_like] = lambda w, x: w.op("RANDOM_UNIFORM", w.ints(x.shape))
RULES[torch.randn_like] = lambda w, x: w.op("RANDOM_STANDARD_NORMAL", w.ints(x.shape))
RULES[torch.tile] = lambda w, x, dims: w.op("TILE", x, w.ints(dims))
RULES[torch.nonzero] = lambda w, x: w.op("WHERE", cast(x, torch.bool))
RULES[torch.full] = lambda w, size, fill: T.broadcast_to(cast(w.scalar(fill), torch.int64), size)
RULES[Tensor.item] = lambda w, x: cast(T.clamp(x, -(2**31), 2**31 - 1), torch.int32)


@writes(Tensor.size)
def _size(w: Writer, x: Value, dim: int) -> Value:
    tensor = w.tensor(x)
    tensor = tensor[0] if isinstance(tensor, tuple) else tensor
    if (key := ("shape", tensor)) not in w.written:
        w.written[key] = w.op("SHAPE", tensor, like=Type(torch.int32, [x.ndim]), outType=2)
    return w.op(
        "STRIDED_SLICE", w.written[key], *map(w.ints, ([dim], [dim + 1], [1])), like=SIZE, shrinkAxisMask=1
    )


@writes(torch.arange)
def _arange(w: Writer, end: Dim) -> Value:
    return cast(w.op("RANGE", *map(w.scalar, (0, end, 1)), like=Type(torch.int32, w.node.dims)), torch.int64)


@writes(torch._assert_async)
def _assert(w: Writer, condition: Value, message: str) -> tuple[()]:
    """TFLite has no assertion, but an index out of range stops a runtime too."""
    failed = T.ne(*condition.args) if condition.op is torch.eq else ~condition
    like = w.declare(Type(torch.float32, ()), message)
    check = w.op("GATHER", literal([0.0]), cast(failed, torch.int32), like=like)
    w.graph.effects.append(w.tensor(check))
    return ()


@writes(torch.reshape)
def _reshape(w: Writer, x: Value, shape: Sequence[Dim]) -> Value:
    known = [dim for dim in shape if isinstance(dim, int)]
    if len(known) == len(shape) - 1 and min(known, default=1) > 0:  # a constant shape lets delegates take it
        shape = [dim if isinstance(dim, int) else -1 for dim in shape]
    return w.op("RESHAPE", x, w.ints(shape))


def _has_constant_reshape(x: Value) -> bool:
    return x.dims is not None and sum(isinstance(dim, Size) for dim in x.dims) < 2


@writes(torch.unsqueeze)
def _unsqueeze(w: Writer, x: Value, dim: int) -> Value:
    return _reshape(w, x, w.node.shape) if _has_constant_reshape(x) else w.op("EXPAND_DIMS", x, w.scalar(dim))


@writes(torch.broadcast_to)
def _broadcast_to(w: Writer, x: Value, size: Sequence[Dim]) -> Value:
    if x.dims is not None and with_rank(x.dims, len(size)) == list(size):
        return T.reshape(x, size)
    return w.op("FILL", w.ints(size), x) if x.dims == () else w.op("BROADCAST_TO", x, w.ints(size))


@writes(torch.permute)
def _permute(w: Writer, x: Value, dims: Sequence[int]) -> Value:
    moved = [axis for axis in dims if x.shape[axis] != 1]
    if moved == sorted(moved) and _has_constant_reshape(x):
        return _reshape(w, x, w.node.shape)
    fits = x.ndim <= _MOST_TRANSPOSED_AXES
    return w.op("TRANSPOSE", x, w.ints(dims)) if fits else ranks.permute_in_steps(x, dims)


def _strided_slice(w: Writer, x: Value, key: Sequence[slice], shrunk: int = 0) -> Value:
    key = [*key, *[slice(None)] * (x.ndim - len(key))]
    starts, stops = ([getattr(part, end) for part in key] for end in ("start", "stop"))
    bounds = [w.ints([0 if bound is None else bound for bound in side]) for side in (starts, stops)]
    open_starts, open_stops = (
        sum((bound is None) << i for i, bound in enumerate(side)) for side in (starts, stops)
    )
    steps = w.ints([part.step or 1 for part in key])
    return w.op(
        "STRIDED_SLICE", x, *bounds, steps, beginMask=open_starts, endMask=open_stops, shrinkAxisMask=shrunk
    )


@writes(torch.select)
def _select(w: Writer, x: Value, dim: int, index: Dim) -> Value:
    dim, size = dim % x.ndim, x.shape[dim]
    if size == 1 and isinstance(index, int):
        is_reshape = _has_constant_reshape(x)
        return _reshape(w, x, w.node.shape) if is_reshape else w.op("SQUEEZE", x, squeezeDims=[dim])
    if isinstance(size, int) and isinstance(index, int) and x.ndim <= _MOST_AXES:
        return _strided_slice(w, x, [*[slice(None)] * dim, slice(index % size, index % size + 1)], 1 << dim)
    return w.op("GATHER", x, w.scalar(from_start(index, size)), axis=dim)  # a slice would not check its index


@writes(operator.getitem)
def _getitem(w: Writer, x: Value, key: Sequence[Any]) -> Value | None:
    if len(indices := [part for part in key if isinstance(part, Value)]) > 1:
        return None
    if indices:
        at = wrap_negative(indices[0], x.shape[len(key) - 1])
        return w.op("GATHER", x, cast(at, torch.int32) if isinstance(at, Constant) else at, axis=len(key) - 1)
    return _strided_slice(w, x, key) if x.ndim <= _MOST_AXES else ranks.slice_in_steps(x, key)


def _segments(w: Writer, how: str, x: Value, segments: Value, count: Dim) -> Value:
    if x.dtype not in (torch.float32, torch.int32):
        raise Unsupported(f"TFLite's UNSORTED_SEGMENT_{how} does not take {x.dtype}")
    inputs = x, cast(segments, torch.int32), w.scalar(count)
    return w.op(f"UNSORTED_SEGMENT_{how}", *inputs, like=Type(x.dtype, [count]))


@writes(torch.scatter_reduce)
@widened
def _scatter_reduce(w: Writer, x: Value, dim: int, index: Value, src: Value, reduce: str) -> Value | None:
    if (how := {"sum": "SUM", "prod": "PROD", "amax": "MAX", "amin": "MIN"}.get(reduce)) is None:
        raise Unsupported(f"TFLite cannot scatter with {reduce!r}")
    if not scatters_vectors(index, src):
        return None
    return _segments(w, how, T.cat([x, src]), T.cat([T.arange(x.shape[0]), index]), x.shape[0])


@writes(torch.index_put)
def _index_put(w: Writer, x: Value, indices: Sequence[Value], values: Value) -> Value | None:
    """SCATTER_ND would add updates that meet, so each row looks up the last that is meant for it."""
    if not puts_rows(x, indices, values):
        return None
    numbers, rows = cast(T.arange(values.shape[0]), torch.int32) + 1, flat_position(indices, x.shape)
    last = T.maximum(_segments(w, "MAX", numbers, rows, x.shape[0]), 0)
    values = T.cat([full([1, *x.shape[1:]], 0, x.dtype), values])
    return T.where(along(last > 0, 0, x.ndim), gather(values, 0, last), x)


@writes(torch.flip)
def _flip(w: Writer, x: Value, dims: Sequence[int]) -> Value:
    for axis in dims:
        axis %= x.ndim
        if x.shape[axis] == 1:
            continue
        # REVERSE_V2 ends the process if a later axis is empty.
        if all(isinstance(size, int) and size for size in x.shape[axis + 1 :]) or x.ndim > _MOST_AXES:
            x = w.op("REVERSE_V2", x, w.ints([axis]))
        else:
            x = _strided_slice(w, x, [*[slice(None)] * axis, slice(None, None, -1)])
    return x


@writes(torch.cat)
def _cat(w: Writer, tensors: Sequence[Value], dim: int) -> Value:
    if w.node.dtype in (torch.int8, torch.uint8, torch.int16):  # the kernel would compare or apply scales
        return computed_in(torch.int32, torch.cat, w.node.args, {})
    parts = [x for x in tensors if x.shape[dim] != 0] or tensors[:1]
    return parts[0] if len(parts) == 1 else w.op("CONCATENATION", *parts, axis=dim % w.node.ndim)


@writes(torch.stack)
def _stack(w: Writer, tensors: Sequence[Value], dim: int) -> Value | None:
    packs = w.node.dtype in (torch.int32, torch.int64)  # XNNPACK has only CONCATENATION
    return w.op("PACK", *tensors, valuesCount=len(tensors), axis=dim % w.node.ndim) if packs else None


@writes(functional.pad)
@widened
def _pad(w: Writer, x: Value, pad: Sequence[Dim], mode: str, value: float | None) -> Value | None:
    pairs, has_mode = pad_pairs(x, pad), mode == "constant" or (mode == "reflect" and x.ndim <= _MOST_AXES)
    if not has_mode or not all(map(nonnegative, pad)):
        return None
    if x.ndim > _MOST_AXES:
        for axis, pair in enumerate(pairs):
            x = ranks.on_axis(x, axis, partial(windows.pad, pads=[pair, (0, 0)], value=value or 0))
        return x
    amounts = T.reshape(w.ints([amount for pair in pairs for amount in pair]), [x.ndim, 2])
    if mode == "reflect":
        return w.op("MIRROR_PAD", x, amounts)
    return w.op("PADV2", x, amounts, literal(value, x.dtype)) if value else w.op("PAD", x, amounts)
