"""Calls on views with fewer axes, for the back ends whose kernels take only a few."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

from bridge._builder.graph.nodes import Value
from bridge._builder.graph.sizes import common_shape, product
from bridge._builder.recorder.record import T, call


def on_vectors(op: Any, *operands: Value, **kwargs: Any) -> Value:
    """For a call that works element by element."""
    shape = common_shape(*(x.shape for x in operands))
    flat = [T.reshape(x if x.static_numel == 1 else T.broadcast_to(x, shape), [-1]) for x in operands]
    return T.reshape(call(op, *flat, **kwargs), shape)


def on_axis(x: Value, axis: int, function: Callable[[Value], Value]) -> Value:
    """`function` changes the middle axis of a view of three."""
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    y = function(T.reshape(x, [product(before), x.shape[axis], product(after)]))
    return T.reshape(y, [*before, y.shape[1], *after])


def slice_in_steps(x: Value, key: Sequence[slice]) -> Value:
    for axis, part in enumerate(key):
        x = x if part == slice(None) else on_axis(x, axis, itemgetter((slice(None), part)))
    return x


def permute_in_steps(x: Value, dims: Sequence[int]) -> Value:
    """Moves one axis at a time, in a view of four."""
    order = list(range(x.ndim))
    for place, axis in enumerate(dims):
        at, shape = order.index(axis), x.shape
        view = [product(shape[:place]), product(shape[place:at]), shape[at], product(shape[at + 1 :])]
        order.insert(place, order.pop(at))
        moved = T.permute(T.reshape(x, view), [0, 2, 1, 3])
        x = T.reshape(moved, [*shape[:place], shape[at], *shape[place:at], *shape[at + 1 :]])
    return x


def matmul_in_one_batch(a: Value, b: Value) -> Value:
    batch = common_shape(a.shape[:-2], b.shape[:-2])
    a, b = (T.broadcast_to(x, [*batch, *x.shape[-2:]]) for x in (a, b))
    a, b = (T.reshape(x, [product(batch), *x.shape[-2:]]) for x in (a, b))
    return T.reshape(a @ b, [*batch, a.shape[1], b.shape[2]])
