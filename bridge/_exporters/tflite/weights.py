"""Finds the 8-bit integers behind a weight, however it has been moved about since it was dequantised."""

from typing import Any, NamedTuple
from weakref import WeakSet

import torch

from bridge._builder import Constant, Value, vocabulary
from bridge._builder.graph.nodes import map_nodes, nodes_in
from bridge._exporters.tflite.graph import Tensor
from bridge._runtime.quantization import dequantize

_MOVES = (*vocabulary.VIEWS, torch.flip, torch.cat, torch.stack)
_PLAIN: WeakSet[Value] = WeakSet()  # or every node of a long chain of moves would search all of it


class _Parts(NamedTuple):
    """All have the weight's shape."""

    values: torch.Tensor
    scale: torch.Tensor
    zero: torch.Tensor
    name: str


def stored(x: Value) -> Tensor | None:
    """The constant that dequantises to `x`, if TFLite can describe its scales."""
    if x.dtype != torch.float32 or not x.static_numel or (parts := _parts(x)) is None:
        return None
    values, scale, zeros, name = parts
    zero, limits = zeros.flatten()[0].item(), torch.iinfo(values.dtype)
    axes = [axis for axis in range(x.ndim) if (scale != scale.narrow(axis, 0, 1)).any()]
    if len(axes) > 1 or (zeros != zero).any() or zero % 1 or not limits.min <= zero <= limits.max:
        return None
    if (axes and (zero or values.dtype != torch.int8)) or not (scale.isfinite() & (scale >= 0)).all():
        return None
    # Runtimes refuse a scale of zero.
    values, scale = torch.where(scale > 0, values, int(zero)), torch.where(scale > 0, scale, 1.0)
    scales = (
        scale.movedim(axes[0], 0).reshape(scale.shape[axes[0]], -1)[:, 0] if axes else scale.flatten()[:1]
    )
    return Tensor.holding(values, name, scales=tuple(scales.tolist()), zero=int(zero), axis=sum(axes))


def _parts(x: Any) -> _Parts | None:
    if x in _PLAIN or (parts := _traced(x)) is None:
        _PLAIN.add(x)
        return None
    return parts


def _traced(x: Any) -> _Parts | None:
    if x.op in _MOVES and x.op is not torch.broadcast_to and isinstance(x.args[0], Value | tuple):
        found: dict[Any, Any] = {source: _parts(source) for source in nodes_in(x.args[0])}
        if not all(found.values()) or list(nodes_in(x.args[1:])):
            return None
        first, *others = found.values()
        if any(parts.values.dtype != first.values.dtype for parts in others):
            return None
        values, scale, zero = (x.op(*map_nodes(x.args, lambda y, i=i: found[y][i])) for i in range(3))  # type: ignore[misc]
        return _Parts(values, scale, zero, first.name)
    if x.op is not dequantize or not all(isinstance(part, Constant) for part in x.inputs):
        return None
    values, scale, zero = (torch.zeros(()) if part is None else part.tensor for part in x.args)
    if values.dtype not in (torch.int8, torch.uint8) or values.shape != x.dims:
        return None
    return _Parts(values, scale.expand(values.shape), zero.float().expand(values.shape), x.args[0].name)


def hybrid(weight: Value, channel_axis: int | None) -> Tensor | None:
    """`weight` as a hybrid kernel takes it: symmetric, with one scale or one for each output channel."""
    tensor = stored(weight)
    fits = tensor and tensor.dtype == torch.int8 and not tensor.zero
    return tensor if tensor and fits and (len(tensor.scales) == 1 or tensor.axis == channel_axis) else None
