"""Finds where a sequence was reversed, so that a call can run backwards instead and both reversals go."""

import operator

import torch

from bridge._builder import T, Value, call, vocabulary
from bridge._passes.recognition.contents import counts_steps, number, unwidened
from bridge._passes.recognition.graph import behind

_DEEPEST_FLIP = 12


def flipped(x: Value, axis: int) -> Value:
    undone = unflipped(x, axis)
    return T.flip(x, [axis]) if undone is None else undone


def unflipped(x: Value, axis: int, depth: int = 0) -> Value | None:
    """`x` reversed along `axis`, if that only undoes an earlier flip."""
    if x.dims is None or x.op is None or depth > _DEEPEST_FLIP:
        return None
    axis %= x.ndim
    if x.op is torch.flip:
        axes = [other % x.ndim for other in x.args[1]]
        return T.flip(x.args[0], [other for other in axes if other != axis]) if axis in axes else None
    if (before := _axis_before(x, axis)) is None or (
        source := unflipped(x.args[0], before, depth + 1)
    ) is None:
        return None
    return call(x.op, source, *x.args[1:])


def _axis_before(x: Value, axis: int) -> int | None:
    """Which axis of its first operand the call passes through as `axis`."""
    if x.op is torch.permute:
        return x.args[1][axis]
    if x.op is torch.unsqueeze:
        added = x.args[1] % x.ndim
        return None if axis == added else axis - (axis > added)
    if x.op is torch.select:
        return axis + (axis >= x.args[1] % (x.ndim + 1))
    if x.op is operator.getitem and isinstance(x.args[0], Value):
        key = x.args[1]
        sliced = all(isinstance(part, slice) for part in key)
        return axis if sliced and key[axis : axis + 1] in ((), (slice(None),)) else None
    if x.op is torch.reshape:
        same = x.args[0].dims is not None and x.args[0].shape[: axis + 1] == x.shape[: axis + 1]
        return axis if same else None
    return axis if x.op in (torch.logical_not, *vocabulary.CASTS) else None


def unreversed_rows(x: Value, lengths: Value, time_axis: int, batch_axis: int) -> Value | None:
    """`x` with each row's first `lengths` steps reversed, if that only undoes an earlier reversal."""
    if x.op is torch.permute:
        order = x.args[1]
        source = unreversed_rows(x.args[0], lengths, order[time_axis], order[batch_axis])
        return None if source is None else T.permute(source, order)
    found = row_reversal(x)
    return x.args[0] if found and found == (unwidened(lengths), time_axis, batch_axis) else None


def row_reversal(x: Value) -> tuple[Value, int, int] | None:
    """The lengths, the time axis and the batch axis, if `x` is the builder's `reverse_sequence`."""
    if x.op is not torch.gather or (index := behind(x.args[2], [torch.broadcast_to])).op is not torch.where:
        return None
    within, mirrored, steps = index.args
    if within.op is not torch.lt or mirrored.op is not torch.sub or mirrored.args[0].op is not torch.sub:
        return None
    (last, subtracted), lengths = mirrored.args, within.args[1]
    if (within.args[0], subtracted, last.args[0], number(last.args[1])) != (steps, steps, lengths, 1):
        return None
    time_axis, source = x.args[1] % x.ndim, x.args[0]
    found = _vector_along(steps, time_axis, x.ndim), _vector_along(lengths, 1 - time_axis, x.ndim)
    if time_axis > 1 or found[0] is None or found[1] is None or x.shape[2:] != source.shape[2:]:
        return None
    every_step = counts_steps(found[0]) and found[0].shape[0] == source.shape[time_axis]
    return (unwidened(found[1]), time_axis, 1 - time_axis) if every_step else None


def _vector_along(x: Value, axis: int, rank: int) -> Value | None:
    if x.dims is None or x.ndim != rank - axis or any(size != 1 for size in x.shape[1:]):
        return None
    vector = x.args[0] if x.op is torch.reshape else T.reshape(x, [-1])
    return vector if vector.dims is not None and vector.ndim == 1 else None
