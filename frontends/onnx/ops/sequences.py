"""Sequences and optionals. They exist only during conversion: the module sees their tensors."""

from collections.abc import Sequence
from typing import Any

import torch

from bridge._builder import Constant, T, Value
from bridge._builder.graph.constants import contents, literal, number_in
from bridge._builder.graph.sizes import agree, axis_of, ceil_div, product
from bridge._builder.operations import control, indexing
from bridge._builder.operations.control import Body
from bridge._builder.operations.tensors import as_value, cast, move_axis, require, to_sizes
from bridge._errors import Invalid, Unsupported
from bridge.frontends.onnx.ops.table import op
from bridge.frontends.onnx.values import Absent, Growing, Listed, Sliced, Stacked, tensors_only


def _index(position: int, length: int, slack: int = 0) -> int:
    if not -length <= position < length + slack:
        raise Invalid(f"position {position} is outside a sequence of {length}")
    return position + length if position < 0 else position


@op
def SequenceEmpty(*, dtype: int = 1) -> Listed:
    return Listed()


@op
def SequenceConstruct(*items: Value) -> Listed:
    return Listed(items)


@op
def SequenceInsert(
    sequence: Listed | Stacked | Growing, x: Value, position: int | None = None
) -> Listed | Stacked | Growing:
    """A loop of dynamic length may only append: tensors of one shape, unless they are just concatenated."""
    if isinstance(sequence, Growing):
        if position is not None:
            raise Unsupported(f"it can only append to {sequence}")
        return Growing(sequence.origin, (*sequence.added, x))
    if isinstance(sequence, Stacked) and position is None and sequence.value.shape[1:] == x.dims:
        return Stacked(T.cat([sequence.value, x[None]]))
    items = sequence.items
    at = len(items) if position is None else _index(position, len(items), slack=1)
    return Listed((*items[:at], x, *items[at:]))


@op
def SequenceErase(sequence: Listed | Stacked, position: int = -1) -> Listed:
    items = sequence.items
    at = _index(position, len(items))
    return Listed(items[:at] + items[at + 1 :])


@op
def SequenceAt(sequence: Listed | Stacked | Sliced, position: Value) -> Value:
    """A position that is known only at run time needs tensors of one shape, or a dynamic split."""
    position = T.reshape(position, [])
    if isinstance(sequence, Sliced):
        edges = sequence.bounds[:-1], sequence.bounds[1:]
        (start,), (stop,) = (to_sizes(indexing.gather(x, 0, position)) for x in edges)
        return indexing.slice_axis(sequence.value, sequence.axis, start, stop)
    if isinstance(sequence, Stacked):
        return indexing.gather(sequence.value, 0, position)
    if isinstance(position, Constant) or len({x.dims for x in sequence.items}) != 1:
        return sequence.items[_index(contents(position, "'position'"), len(sequence.items))]
    return indexing.gather(T.stack(sequence.items), 0, position)


@op
def SequenceLength(sequence: Listed | Stacked | Sliced) -> Value:
    if isinstance(sequence, Sliced):
        return as_value(sequence.bounds.shape[0] - 1, torch.int64)
    return as_value(
        sequence.value.shape[0] if isinstance(sequence, Stacked) else len(sequence.items), torch.int64
    )


@op
def SplitToSequence(
    x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1
) -> Listed | Stacked | Sliced:
    """A dynamic number of parts that may differ in size goes only to SequenceAt and SequenceLength."""
    axis = axis_of(axis, x.ndim)
    size = x.shape[axis]
    if split is not None and split.ndim:
        if split.static_numel is not None:
            return Listed(tuple(indexing.split(x, axis, to_sizes(split))))
        bounds = T.cumsum(T.cat([literal([0]), cast(split, torch.int64)]), 0)
        require(T.eq(bounds[-1], size), "the parts of a split must add up to its axis")
        if split.op is torch.broadcast_to and number_in(split.args[0]) == 1:
            return Stacked(T.unsqueeze(move_axis(x, axis, 0), axis + 1))
        return Sliced(x, axis, bounds)
    if (step := 1 if split is None else contents(split, "a scalar 'split'")) < 1:
        raise Invalid(f"it cannot make parts of size {step}")
    if step > 1:
        if isinstance(size, int):
            return Listed(tuple(indexing.slice_axis(x, axis, i, i + step) for i in range(0, size, step)))
        return Sliced(x, axis, T.arange(ceil_div(size, step) + 1) * step)
    rows = move_axis(x, axis, 0)
    # The specification ignores keepdims beside a split of 1. PyTorch's unbind and onnxruntime do not.
    return Stacked(T.unsqueeze(rows, axis + 1) if keepdims else rows)


@op
def ConcatFromSequence(sequence: Listed | Stacked, *, axis: int, new_axis: int = 0) -> Value:
    if isinstance(sequence, Listed):
        if not sequence.items:
            raise Invalid("the sequence is empty")
        return (T.stack if new_axis else T.cat)(sequence.items, axis)
    axis = axis_of(axis, sequence.value.ndim - (not new_axis))
    x = move_axis(sequence.value, 0, axis)
    return (
        x
        if new_axis
        else T.reshape(x, [*x.shape[:axis], product(x.shape[axis : axis + 2]), *x.shape[axis + 2 :]])
    )


@op
def SequenceMap(
    sequence: Listed | Stacked, *others: Listed | Stacked | Value, body: Body, _outputs: int
) -> Sequence[Listed | Stacked]:
    inputs, step = (sequence, *others), tensors_only(body)
    if not any(isinstance(x, Listed) for x in inputs):

        def row(*elements: Value) -> Sequence[Value]:
            rest = iter(elements)
            return step(*(x if isinstance(x, Value) else next(rest) for x in inputs))

        return list(map(Stacked, control.scan(row, [], [x.value for x in inputs if isinstance(x, Stacked)])))
    length = int(
        agree(*(len(x.items) for x in inputs if not isinstance(x, Value)), what="the sequences' lengths")
    )
    columns = [[x] * length if isinstance(x, Value) else x.items for x in inputs]
    rows = list(map(step, *columns))
    return [Listed(tuple(results[i] for results in rows)) for i in range(_outputs)]


@op
def Optional(x: Any = None, *, type: Any = None) -> Any:
    return Absent() if x is None else x


@op
def OptionalHasElement(x: Any = None) -> Value:
    return literal(x is not None and not isinstance(x, Absent))


@op
def OptionalGetElement(x: Any) -> Any:
    if isinstance(x, Absent):
        raise Invalid("the optional is empty")
    return x
