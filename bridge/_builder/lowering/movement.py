"""The calls that move or pick elements, in simpler calls and in simpler forms of their own."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional

from bridge._builder.graph.nodes import Dim, Value
from bridge._builder.graph.sizes import axis_of, common_shape, largest, nonnegative, pad_pairs, product
from bridge._builder.lowering.table import decomposes
from bridge._builder.operations import windows
from bridge._builder.operations.indexing import flat_position, gather, slice_axis
from bridge._builder.operations.tensors import along
from bridge._builder.recorder.record import T


@decomposes(torch.unsqueeze)
def _unsqueeze(x: Value, dim: int) -> Value:
    dim = axis_of(dim, x.ndim + 1)
    return T.reshape(x, [*x.shape[:dim], 1, *x.shape[dim:]])


@decomposes(torch.stack)
def _stack(tensors: Sequence[Value], dim: int) -> Value:
    return T.cat([T.unsqueeze(x, dim) for x in tensors], dim)


@decomposes(torch.tile)
def _tile(x: Value, dims: Sequence[Dim]) -> Value:
    spaced = T.reshape(x, [dim for size in x.shape for dim in (1, size)])
    copies = T.broadcast_to(spaced, [dim for pair in zip(dims, x.shape, strict=True) for dim in pair])
    return T.reshape(copies, list(map(operator.mul, x.shape, dims)))


@decomposes(functional.pad)
def _pad(x: Value, pad: Sequence[Dim], mode: str, value: float | None) -> Value | None:
    pairs = pad_pairs(x, pad)
    if mode != "constant":
        return windows.pad_by_index(x, pairs, {"replicate": "edge", "circular": "wrap"}.get(mode, mode))
    if all(map(nonnegative, pad)):
        return None
    x = windows.pad(x, [(largest(a, 0), largest(b, 0)) for a, b in pairs], value=value or 0)
    for axis, (before, after) in enumerate(pairs):
        x = slice_axis(x, axis, largest(-before, 0), x.shape[axis] - largest(-after, 0))
    return x


def _flat_position(indices: Sequence[Value], shape: Sequence[Dim]) -> Value:
    return indices[0] if len(indices) == 1 else flat_position(indices, shape)


@decomposes(operator.getitem)
def _getitem(x: Value, key: Sequence[Any]) -> Value | None:
    if len(indices := [part for part in key if isinstance(part, Value)]) < 2:
        return None
    first = len(key) - len(indices)
    merged = [*x.shape[:first], product(x.shape[first : len(key)]), *x.shape[len(key) :]]
    return gather(T.reshape(x, merged), first, _flat_position(indices, x.shape[first:]))


def puts_rows(x: Value, indices: Sequence[Value], values: Value) -> bool:
    return len(indices) == indices[0].ndim == 1 and values.dims == (*indices[0].shape, *x.shape[1:])


@decomposes(torch.index_put)
def _index_put(x: Value, indices: Sequence[Value], values: Value) -> Value | None:
    if puts_rows(x, indices, values):
        return None
    places, row = common_shape(*(index.shape for index in indices)), x.shape[len(indices) :]
    # Constants that are too large to fold once they are broadcast still add up at conversion time.
    indices = [index.args[0] if index.op is torch.broadcast_to else index for index in indices]
    rows = T.reshape(T.broadcast_to(_flat_position(indices, x.shape), places), [product(places)])
    values = T.reshape(T.broadcast_to(values, [*places, *row]), [*rows.shape, *row])
    table = T.reshape(x, [product(x.shape[: len(indices)]), *row])
    return T.reshape(T.index_put(table, [rows], values), x.shape)


def _positions_along(x: Value, dim: int, index: Value) -> Value:
    """Where in the flattened `x` each element of a gather's or a scatter's index points."""
    flat = index * product(x.shape[dim % x.ndim + 1 :])
    for axis in range(x.ndim):
        if axis != dim % x.ndim:
            flat = flat + along(T.arange(index.shape[axis]) * product(x.shape[axis + 1 :]), axis, x.ndim)
    return flat


@decomposes(torch.gather)
def _gather(x: Value, dim: int, index: Value) -> Value:
    return gather(T.reshape(x, [-1]), 0, _positions_along(x, dim, index))


def scatters_vectors(index: Value, src: Value) -> bool:
    return index.ndim == 1 and index.dims == src.dims


@decomposes(torch.scatter, torch.scatter_reduce)
def _scatter(x: Value, dim: int, index: Value, src: Value, reduce: str | None = None) -> Value | None:
    if reduce and scatters_vectors(index, src):
        return None
    flat, positions = T.reshape(x, [-1]), T.reshape(_positions_along(x, dim, index), [-1])
    updates = T.reshape(src[tuple(slice(size) for size in index.shape)], positions.shape)
    if reduce:
        return T.reshape(T.scatter_reduce(flat, 0, positions, updates, reduce), x.shape)
    return T.reshape(T.index_put(flat, [positions], updates), x.shape)
