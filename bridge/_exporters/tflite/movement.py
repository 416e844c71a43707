"""TFLite for the calls that make, move or pick elements."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bridge._builder import Constant, Dim, Size, T, Value, call
from bridge._builder.graph.constants import literal
from bridge._builder.graph.nodes import Type
from bridge._builder.graph.sizes import largest, nonnegative, product
from bridge._builder.operations import windows
from bridge._builder.operations.indexing import gather, slice_axis, wrap_negative
from bridge._builder.operations.tensors import along, cast
from bridge._errors import Unsupported
from bridge._exporters.tflite.elementwise import common_shape, widened
from bridge._exporters.tflite.writer import RULES, SIZE, Writer, spelled, writes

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
    check = w.op("GATHER", w.ints([0]), cast(~condition, torch.int32), like=w.declare(SIZE, message))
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
    if (
        x.dims is not None
        and tuple(size[len(size) - x.ndim :]) == x.dims
        and set(size[: len(size) - x.ndim]) <= {1}
    ):
        return T.reshape(x, size)
    return w.op("FILL", w.ints(size), x) if x.dims == () else w.op("BROADCAST_TO", x, w.ints(size))


@writes(torch.permute)
def _permute(w: Writer, x: Value, dims: Sequence[int]) -> Value:
    moved = [axis for axis in dims if x.shape[axis] != 1]
    if moved == sorted(moved) and _has_constant_reshape(x):
        return _reshape(w, x, w.node.shape)
    if x.ndim <= _MOST_TRANSPOSED_AXES:
        return w.op("TRANSPOSE", x, w.ints(dims))
    order = list(range(x.ndim))
    for place, axis in enumerate(dims):  # one axis at a time, in a view of four
        at, shape = order.index(axis), x.shape
        view = [product(shape[:place]), product(shape[place:at]), shape[at], product(shape[at + 1 :])]
        order.insert(place, order.pop(at))
        x = T.reshape(
            T.permute(T.reshape(x, view), [0, 2, 1, 3]),
            [*shape[:place], shape[at], *shape[place:at], *shape[at + 1 :]],
        )
    return x


def _on_axis(x: Value, axis: int, function: Callable[[Value], Value]) -> Value:
    """`function` changes the middle axis of a view of three."""
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    y = function(T.reshape(x, [product(before), x.shape[axis], product(after)]))
    return T.reshape(y, [*before, y.shape[1], *after])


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
        return (
            _reshape(w, x, w.node.shape)
            if _has_constant_reshape(x)
            else w.op("SQUEEZE", x, squeezeDims=[dim])
        )
    if isinstance(size, int) and isinstance(index, int) and x.ndim <= _MOST_AXES:
        return _strided_slice(w, x, [*[slice(None)] * dim, slice(index % size, index % size + 1)], 1 << dim)
    if not nonnegative(index):  # unlike a slice, GATHER checks its index
        index = index + size if isinstance(index, int) else index + size * -T.sym_max(T.sym_min(index, 0), -1)
    return w.op("GATHER", x, w.scalar(index), axis=dim)


@writes(operator.getitem)
def _getitem(w: Writer, x: Value, key: Sequence[Any]) -> Value:
    indices = [part for part in key if isinstance(part, Value)]
    if len(indices) == 1:
        return w.op("GATHER", x, _position(indices[0], x.shape[len(key) - 1]), axis=len(key) - 1)
    if indices:
        first = len(key) - len(indices)
        merged = [*x.shape[:first], product(x.shape[first : len(key)]), *x.shape[len(key) :]]
        return gather(T.reshape(x, merged), first, _flat_position(indices, x.shape[first:]))
    if x.ndim <= _MOST_AXES:
        return _strided_slice(w, x, key)
    for axis, part in enumerate(key):
        x = x if part == slice(None) else _on_axis(x, axis, operator.itemgetter((slice(None), part)))
    return x


def _position(indices: Value, size: Dim) -> Value:
    wrapped = wrap_negative(indices, size)
    return cast(wrapped, torch.int32) if isinstance(wrapped, Constant) else wrapped


def _flat_position(indices: Sequence[Value], shape: Sequence[Dim]) -> Value:
    flat = wrap_negative(indices[0], shape[0])
    for index, size in zip(indices[1:], shape[1:], strict=False):
        flat = flat * size + wrap_negative(index, size)
    return flat


def _positions_along(x: Value, dim: int, index: Value) -> Value:
    """Where in the flattened `x` each element of a gather's or a scatter's index points."""
    axes = range(x.ndim)
    return _flat_position(
        [index if i == dim % x.ndim else along(T.arange(index.shape[i]), i, x.ndim) for i in axes], x.shape
    )


def _overwritten(w: Writer, table: Value, rows: Value, updates: Value) -> Value:
    """SCATTER_ND would add updates that meet, so each row looks up the last that is meant for it."""
    numbers = cast(T.arange(rows.shape[0]), torch.int32) + 1
    last = T.maximum(_segments(w, "MAX", numbers, rows, table.shape[0]), 0)
    updates = T.cat([T.broadcast_to(literal(0, table.dtype), [1, *table.shape[1:]]), updates])
    return T.where(along(last > 0, 0, table.ndim), gather(updates, 0, last), table)


def _segments(w: Writer, how: str, x: Value, segments: Value, count: Dim) -> Value:
    if x.dtype not in (torch.float32, torch.int32):
        raise Unsupported(f"TFLite's UNSORTED_SEGMENT_{how} does not take {x.dtype}")
    inputs = x, cast(segments, torch.int32), w.scalar(count)
    return w.op(f"UNSORTED_SEGMENT_{how}", *inputs, like=Type(x.dtype, [count]))


RULES[torch.gather] = spelled(
    lambda x, dim, index: gather(T.reshape(x, [-1]), 0, _positions_along(x, dim, index))
)


@writes(torch.scatter, torch.scatter_reduce)
@widened
def _scatter(w: Writer, x: Value, dim: int, index: Value, src: Value, reduce: str | None = None) -> Value:
    src = src[tuple(slice(size) for size in index.shape)]
    flat, positions, updates = (T.reshape(t, [-1]) for t in (x, _positions_along(x, dim, index), src))
    if reduce is None:
        return T.reshape(_overwritten(w, flat, positions, updates), x.shape)
    if (how := {"sum": "SUM", "prod": "PROD", "amax": "MAX", "amin": "MIN"}.get(reduce)) is None:
        raise Unsupported(f"TFLite cannot scatter with {reduce!r}")
    segments = T.cat([T.arange(flat.shape[0]), positions])
    return T.reshape(_segments(w, how, T.cat([flat, updates]), segments, flat.shape[0]), x.shape)


@writes(torch.index_put)
def _index_put(w: Writer, x: Value, indices: Sequence[Value], values: Value) -> Value:
    rows, width = _flat_position(indices, x.shape), product(x.shape[len(indices) :])
    values = T.broadcast_to(values, [*common_shape(*(i.shape for i in indices)), *x.shape[len(indices) :]])
    table = T.reshape(x, [product(x.shape[: len(indices)]), width])
    return T.reshape(_overwritten(w, table, T.reshape(rows, [-1]), T.reshape(values, [-1, width])), x.shape)


@writes(torch.flip)
def _flip(w: Writer, x: Value, dims: Sequence[int]) -> Value:
    for axis in dims:
        x = x if x.shape[axis] == 1 else w.op("REVERSE_V2", x, w.ints([axis % x.ndim]))
    return x


@writes(torch.cat, torch.stack)
def _join(w: Writer, tensors: Sequence[Value], dim: int) -> Value:
    if w.node.dtype in (torch.int8, torch.uint8, torch.int16):  # the kernels would compare or apply scales
        return cast(call(w.node.op, [cast(x, torch.int32) for x in tensors], dim), w.node.dtype)
    if w.node.op is torch.stack and w.node.dtype != torch.float32 and w.node.dtype != torch.bool:
        return w.op("PACK", *tensors, valuesCount=len(tensors), axis=dim % w.node.ndim)
    parts = [T.unsqueeze(x, dim) for x in tensors] if w.node.op is torch.stack else tensors
    parts = [x for x in parts if x.shape[dim] != 0] or parts[:1]
    return parts[0] if len(parts) == 1 else w.op("CONCATENATION", *parts, axis=dim % w.node.ndim)


def pad_pairs(x: Value, pad: Sequence[Dim]) -> list[tuple[Dim, Dim]]:
    """The amounts of an `F.pad`, for every axis in order."""
    return [*[(0, 0)] * (x.ndim - len(pad) // 2), *zip(pad[-2::-2], pad[::-2], strict=True)]


@writes(functional.pad)
@widened
def _pad(w: Writer, x: Value, pad: Sequence[Dim], mode: str, value: float | None) -> Value:
    pairs, grows = pad_pairs(x, pad), all(map(nonnegative, pad))
    if mode != "constant" and (mode != "reflect" or not grows or x.ndim > _MOST_AXES):
        return windows.pad_by_index(x, pairs, {"replicate": "edge", "circular": "wrap"}.get(mode, mode))
    if not grows:
        x = windows.pad(x, [(largest(a, 0), largest(b, 0)) for a, b in pairs], value=value or 0)
        for axis, (before, after) in enumerate(pairs):
            x = slice_axis(x, axis, largest(-before, 0), x.shape[axis] - largest(-after, 0))
        return x
    if x.ndim > _MOST_AXES:
        for axis, pair in enumerate(pairs):
            x = _on_axis(x, axis, lambda view, pair=pair: windows.pad(view, [pair, (0, 0)], value=value or 0))  # type: ignore[misc]
        return x
    amounts = T.reshape(w.ints([amount for pair in pairs for amount in pair]), [x.ndim, 2])
    if mode == "reflect":
        return w.op("MIRROR_PAD", x, amounts)
    return w.op("PADV2", x, amounts, literal(value, x.dtype)) if value else w.op("PAD", x, amounts)
