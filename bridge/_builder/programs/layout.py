"""Cancels the transposes that a change of layout puts around each convolution.

Before: `conv(permute(relu(permute(conv(x)))))`. After: `conv(relu(conv(x)))`. A transpose moves down through
every op that can work in either layout, until it meets its inverse or an op that cannot.
"""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional

from bridge._builder import vocabulary
from bridge._builder.graph.nodes import Constant, Node, Value, nodes_in
from bridge._builder.graph.sizes import pad_pairs, with_rank
from bridge._builder.operations import windows
from bridge._builder.operations.tensors import is_weight
from bridge._builder.programs.program import Program, Rewriter, rewrite
from bridge._builder.recorder.record import T, call
from bridge._runtime import training
from bridge._runtime.fixed_point import fixed_point, ops
from bridge._runtime.fixed_point.kernel import parsed

Order = Sequence[int]
_REDUCTIONS = (*vocabulary.REDUCTIONS, torch.prod, torch.argmax, torch.argmin)


def cancel_transposes(program: Program) -> Program:
    """Moving a transpose past a fork copies it, so the result is used only if it has fewer."""
    if (before := _count(program)) < 2:
        return program
    result = rewrite(program, _sink)
    return result if _count(result) < before else program


def _count(program: Program) -> int:
    """Those of a vector, such as a gain that is no constant, move nothing."""
    moved = (
        node.args[0] for node in program.body.walk() if node.op is torch.permute and _is_layout(node.args[1])
    )
    return sum(
        not (x.op is torch.reshape and x.args[0].dims is not None and x.args[0].ndim == 1) for x in moved
    )


def _is_layout(order: Order) -> bool:
    return len(order) > 2 and order[0] == 0


def _sink(rewriter: Rewriter, node: Node) -> Value | None:
    if not isinstance(node, Value) or node.dims is None or node.op in (torch.permute, torch.reshape):
        return None
    operands = [rewriter.new(x) for x in nodes_in(node.args) if isinstance(x, Value)]
    rank = max((len(x.dims or ()) for x in operands), default=0)
    moved = [x for x in operands if x.op is torch.permute and x.ndim == rank and _is_layout(x.args[1])]
    if not moved:
        return None
    order, op, args = moved[0].args[1], node.op, rewriter.new(node.args)
    inverse = [order.index(axis) for axis in range(rank)]

    def undone(x: Any) -> Any:
        if not isinstance(x, Value) or x.dims == ():
            return x
        return T.permute(T.reshape(x, with_rank(x.shape, rank)), inverse)

    if op in vocabulary.ELEMENTWISE:
        count = 1 if op in vocabulary.CASTS else len(args)
        if all(_is_cheap(x, order) for x in args[:count] if isinstance(x, Value)):
            return T.permute(call(op, *map(undone, args[:count]), *args[count:], **node.kwargs), order)
    elif op is fixed_point:
        if (kernel := parsed(args[3])).name in ops.ELEMENTWISE and all(_is_cheap(x, order) for x in args[0]):
            return T.permute(call(op, [undone(x) for x in args[0]], *args[1:]), order)
        if kernel.name in ("MEAN", "SUM"):
            axes, keeps = (
                sorted(order[axis] for axis in kernel.options["axes"]),
                kernel.options.get("keep_dims"),
            )
            text = str(kernel._replace(options={**kernel.options, "axes": axes}))
            return _without(call(op, moved[0].args[:1], None, (), text), order, [] if keeps else axes)
    elif op is training.dropout:
        return T.permute(call(op, undone(args[0]), args[1], sorted(order[axis] for axis in args[2])), order)
    elif op is torch.cat:
        if sum(not _is_cheap(x, order) for x in args[0]) <= 1:
            return T.permute(T.cat([undone(x) for x in args[0]], order[args[1]]), order)
    elif args[0] is moved[0]:
        return _through_axes(op, args[0].args[0], order, args[1:])
    return None


def _is_cheap(x: Value, order: Order) -> bool:
    """Whether `x` can be had in the other layout without moving its elements at run time."""
    if x.dims is None:
        return False
    same = x.op is torch.permute and tuple(x.args[1]) == tuple(order)
    # An input has usually been transposed already, for the first convolution.
    return same or x.op is None or isinstance(x, Constant) or is_weight(x) or sum(d != 1 for d in x.shape) < 2


def _without(result: Value, order: Order, dropped: Sequence[int]) -> Value:
    kept = [axis for axis in order if axis not in dropped]
    return T.permute(result, [sorted(kept).index(axis) for axis in kept])


def _through_axes(op: Any, x: Value, order: Order, rest: Sequence[Any]) -> Value | None:
    """`op(permute(x, order), *rest)`, with the permute last."""

    def by_source_axis(entries: Sequence[Any]) -> list[Any]:
        return [entries[order.index(axis)] for axis in range(x.ndim)]

    if op is operator.getitem and all(isinstance(part, slice) for part in rest[0]):
        key = [*rest[0], *[slice(None)] * (x.ndim - len(rest[0]))]
        return T.permute(call(op, x, by_source_axis(key)), order)
    if op is functional.pad and rest[1] == "constant":
        return T.permute(windows.pad(x, by_source_axis(pad_pairs(x, rest[0])), value=rest[2] or 0), order)
    if op is torch.flip:
        return T.permute(T.flip(x, [order[axis] for axis in rest[0]]), order)
    if op is torch.select:
        return _without(T.select(x, order[rest[0]], rest[1]), order, [order[rest[0]]])
    if op is torch.unsqueeze and (axis := rest[0] % (x.ndim + 1)) > 0:
        # The new axis is spatial, so it goes beside a spatial neighbour.
        at = order[axis] if axis < x.ndim - 1 else order[axis - 1] + 1
        shifted = [source + (source >= at) for source in order]
        return T.permute(T.unsqueeze(x, at), [*shifted[:axis], at, *shifted[axis:]])
    if op in _REDUCTIONS:
        axes = [order[axis] for axis in ([rest[0]] if isinstance(rest[0], int) else rest[0])]
        result = call(op, x, axes[0] if isinstance(rest[0], int) else sorted(axes), rest[1])
        return _without(result, order, [] if rest[1] else axes)
    return None
