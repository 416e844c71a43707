"""Turns calls on one step into calls on all the steps, which lie along a new first axis."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional

from bridge._builder import Constant, Dim, Node, T, Value, call, vocabulary
from bridge._builder.graph.nodes import nodes_in
from bridge._builder.graph.sizes import exact_quotient
from bridge._builder.operations.indexing import gather
from bridge._builder.operations.tensors import move_axis
from bridge._passes.recognition.affine import is_product
from bridge._passes.recognition.contents import counts_steps
from bridge._passes.recognition.reversals import flipped
from bridge._passes.recognition.spans import of_rank

_DEEPEST_RESTACK = 12


class Varying(Node):
    """An argument that differs between the steps."""

    def __init__(self, sequence: Value) -> None:
        super().__init__()
        self.sequence = sequence


def over_time(node: Value, args: tuple[Any, ...], steps: Dim) -> Value | None:
    """Every step of the call `node` at once, or None if there is no rule for it."""
    op = node.op
    if node.dims is None or any(x.dims is None for x in node.inputs if isinstance(x, Value)):
        return None

    def shifted(axis: int, rank: int = node.ndim) -> int:
        return axis % rank + 1

    if op in vocabulary.ELEMENTWISE:
        if op in vocabulary.CASTS and not isinstance(args[0], Varying):
            return None
        ranked = [of_rank(x.sequence, node.ndim, 1) if isinstance(x, Varying) else x for x in args]
        return call(op, *ranked, **node.kwargs)
    if op in (torch.cat, torch.stack):
        parts = [x.sequence if isinstance(x, Varying) else repeated(x, steps) for x in args[0]]
        return call(op, parts, shifted(args[1]))
    first, *rest = args
    if not isinstance(first, Varying) or any(isinstance(x, Varying) for x in nodes_in(tuple(rest))):
        return None
    x, rank = first.sequence, first.sequence.ndim - 1
    if is_product(node) or op is functional.layer_norm:
        return call(op, x, *rest)
    if op is torch.reshape:
        inferred = exact_quotient(x.shape[1:], [dim for dim in rest[0] if dim != -1])
        shape = [inferred if dim == -1 else dim for dim in rest[0]]
        return None if None in shape else T.reshape(x, [steps, *shape])
    if op is torch.broadcast_to:
        return T.broadcast_to(of_rank(x, node.ndim, 1), [steps, *rest[0]])
    if op is torch.tile:
        return T.tile(x, [1, *rest[0]])
    if op is operator.getitem:
        return call(op, x, [slice(None), *rest[0]])
    if op is torch.unsqueeze:
        return T.unsqueeze(x, shifted(rest[0]))
    if op is torch.permute:
        return T.permute(x, [0, *map(shifted, rest[0])])
    if rank and op in (torch.select, *vocabulary.SOFTMAXES):
        return call(op, x, shifted(rest[0], rank), *rest[1:])
    if rank and op in (torch.flip, *vocabulary.REDUCTIONS) and rest[0]:
        return call(op, x, [shifted(axis, rank) for axis in rest[0]], *rest[1:])
    return None


def repeated(x: Value, steps: Dim) -> Value:
    return T.broadcast_to(x, [steps, *x.shape])


def taken(x: Value, axis: int, indices: Value) -> Value:
    """The slices of `x` at a vector of indices, along a first axis."""
    x = move_axis(x, axis, 0)
    if counts_steps(indices):
        count = indices.shape[0]
        if count == x.shape[0] or (
            isinstance(count, int) and isinstance(x.shape[0], int) and count < x.shape[0]
        ):
            return x[:count]
    if isinstance(indices, Constant) and indices.shape == x.shape[:1]:
        backwards = indices.tensor.tolist() == list(range(len(indices.tensor)))[::-1]
        if backwards:
            return T.flip(x, [0])
    return gather(x, 0, indices)


def stack_parts(x: Value) -> tuple[Sequence[Value], int] | None:
    """The parts and the axis, if `x` is a stack, or a concatenation of parts with that axis added."""
    if x.op not in (torch.stack, torch.cat) or x.dims is None:
        return None
    parts, axis = x.args[0], x.args[1] % x.ndim
    if x.op is torch.stack:
        return parts, axis
    added = all(part.op is torch.unsqueeze and part.args[1] % x.ndim == axis for part in parts)
    return ([part.args[0] for part in parts], axis) if added else None


def stacked(values: Sequence[Value]) -> Value:
    restacked = restack(values) if len(values) > 1 else None
    return T.stack(values) if restacked is None else restacked


def restack(values: Sequence[Value]) -> Value | None:
    """The stack of `values` without a call for each, if they are the same calls on slices of tensors."""
    done: dict[tuple[Any, ...], Any] = {}

    def argument(column: tuple[Any, ...], depth: int) -> Any:
        first = column[0]
        if all(x is first or (not isinstance(x, Node) and x == first) for x in column):
            return first
        if all(isinstance(x, tuple) and len(x) == len(first) for x in column):
            return tuple(argument(parts, depth) for parts in zip(*column, strict=True))
        if not all(isinstance(x, Value) for x in column):
            raise _NotAlike
        if column not in done:
            done[column] = Varying(sequence(column, depth + 1))
        return done[column]

    def sequence(column: Sequence[Value], depth: int) -> Value:
        first = column[0]
        if depth > _DEEPEST_RESTACK or first.op is None:
            raise _NotAlike
        if any(x.op is not first.op or x.kwargs != first.kwargs for x in column):
            raise _NotAlike
        if (whole := _sliced_from(column)) is not None:
            return whole
        args = argument(tuple(x.args for x in column), depth)
        if (result := over_time(first, args, len(column))) is None:
            raise _NotAlike
        return result

    if len(set(values)) == 1:
        return None if values[0].dims is None else repeated(values[0], len(values))
    try:
        return sequence(values, 0)
    except _NotAlike:
        return None


class _NotAlike(Exception):
    pass


def _sliced_from(values: Sequence[Value]) -> Value | None:
    """The stack, if `values` are neighbouring slices of one tensor in either order."""
    picks = [_picked(x) for x in values]
    if len({pick and pick[:2] for pick in picks}) > 1 or picks[0] is None:
        return None
    source, axis, _ = picks[0]
    indices, size = [pick[2] for pick in picks if pick], source.shape[axis]
    if not isinstance(size, int) or not all(isinstance(index, int) for index in indices):
        return None
    indices = [index % size for index in indices]
    wanted = list(range(min(indices), min(indices) + len(indices)))
    if wanted not in (indices, indices[::-1]):
        return None
    x = move_axis(source, axis, 0)[wanted[0] : wanted[-1] + 1]
    x = x if indices == wanted else flipped(x, 0)
    return x if values[0].op is torch.select else T.unsqueeze(x, axis + 1)


def _picked(x: Value) -> tuple[Value, int, Any] | None:
    """The tensor, the axis and the index, if `x` is one slice of it, with that axis kept or not."""
    if x.op is torch.select:
        return x.args[0], x.args[1], x.args[2]
    if x.op is not operator.getitem or not isinstance(x.args[0], Value):
        return None
    *whole, last = x.args[1]
    axis = len(whole)
    if whole != [slice(None)] * axis or not isinstance(last, slice) or x.shape[axis] != 1:
        return None
    return x.args[0], axis, range(x.args[0].shape[axis])[last][0]
