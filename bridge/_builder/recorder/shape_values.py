"""Follows sizes through small tensors.

Formats compute shapes with tensor ops: Shape, Gather, Concat, Reshape. Each such tensor gets `items`, its
elements as ints and `Size`s, so that its consumer can take those and the tensor ops become dead code.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bridge._builder import vocabulary
from bridge._builder.graph import sizes
from bridge._builder.graph.constants import literal
from bridge._builder.graph.nodes import Constant, Dim, Size, Value, map_nodes, nodes_in
from bridge._errors import Unsupported

_MOST_ITEMS, _MOST_READ = 64, 1024
_DTYPES = (torch.int64, torch.int32, torch.float32, torch.float64)  # old opsets do shape sums in float

# The arguments whose elements an op moves without changing them.
_MOVED: dict[Any, tuple[int, ...]] = {
    **dict.fromkeys((torch.reshape, torch.permute, torch.unsqueeze, torch.select, torch.flip), (0,)),
    **dict.fromkeys((operator.getitem, torch.gather, torch.broadcast_to, torch.tile, torch.clone), (0,)),
    **dict.fromkeys((torch.cat, torch.stack), (0,)),
    torch.where: (1, 2),
    torch.index_put: (0, 2),
    torch.scatter: (0, 3),
}


def _divide(a: Dim, b: Dim, rounding_mode: str | None) -> Dim | None:
    if not sizes.nonnegative(b) or b == 0:
        return None
    if rounding_mode == "floor" or (rounding_mode and sizes.nonnegative(a)):
        return a // b
    if rounding_mode:
        return sizes.largest(a, 0) // b - sizes.largest(-a, 0) // b
    return sizes.exact_quotient([a], [b])


def _comparison(op: Callable[[int, int], bool]) -> Callable[[Dim, Dim], int | None]:
    def decide(a: Dim, b: Dim) -> int | None:
        if a == b:
            return op(0, 0)
        if any(isinstance(dim, Size) and not dim.nonnegative for dim in (a, b)):
            return None
        if isinstance(a, Size) and isinstance(b, Size):
            return None
        # Against a number, a size is decided if zero, that number and a larger one all agree.
        known = max(0, a if isinstance(a, int) else int(b))
        trials = [[dim if isinstance(dim, int) else size for dim in (a, b)] for size in (0, known, known + 1)]
        outcomes = {op(*trial) for trial in trials}
        return outcomes.pop() if len(outcomes) == 1 else None

    return decide


_ELEMENTWISE: dict[Any, Callable[..., Dim | None]] = {
    torch.add: operator.add,
    torch.sub: operator.sub,
    torch.mul: operator.mul,
    torch.neg: operator.neg,
    torch.div: _divide,
    torch.remainder: lambda a, b: a % b if b != 0 else None,
    torch.fmod: lambda a, b: a % b if sizes.nonnegative(a) and sizes.nonnegative(b) and b != 0 else None,
    torch.maximum: sizes.largest,
    torch.minimum: sizes.smallest,
    torch.relu: lambda a: sizes.largest(a, 0),
    torch.abs: lambda a: a if sizes.nonnegative(a) else sizes.largest(a, -a),
    **dict.fromkeys((torch.floor, torch.ceil, torch.round), lambda a: a),
    **{op: _comparison(getattr(operator, op.__name__)) for op in vocabulary.COMPARISONS},
}


def items_of(x: Value) -> np.ndarray | None:
    if not isinstance(x, Constant):
        return x.items
    if x.dtype not in _DTYPES or x.tensor.numel() > _MOST_ITEMS or not (x.tensor % 1 == 0).all():
        return None
    return _array([int(item) for item in x.tensor.flatten().tolist()], x.tensor.shape)


def read_items(x: Value) -> np.ndarray:
    """The elements of an integer tensor of known shape, read at run time where they must be."""
    from bridge._builder.recorder.record import call

    if (items := items_of(x)) is not None:
        return items
    if x.op in (torch.cat, torch.stack) and (moved := _move(x)) is not None:
        return _array(moved, x.shape)  # its constant parts stay known
    flat = call(torch.reshape, call(Tensor.to, x, torch.int64), [-1])
    if (count := operator.index(flat.shape[0])) > _MOST_READ:
        raise Unsupported(f"it would take {count} sizes from a tensor at run time")
    return _array([call(Tensor.item, call(torch.select, flat, 0, i)) for i in range(count)], x.shape)


def propagate(x: Value) -> Value:
    """`x` with its items, or a constant if they are all known."""
    if x.op is not torch.full and not any(getattr(node, "items", None) is not None for node in x.inputs):
        return x
    numel = x.static_numel
    if numel is None or numel > _MOST_ITEMS or (items := _evaluate(x)) is None or None in items:
        return x
    if not any(isinstance(item, Size) for item in items):
        return literal(torch.tensor(items, dtype=torch.int64).reshape(tuple(map(int, x.shape))).to(x.dtype))
    if x.dtype in _DTYPES:
        x.items = _array(items, x.shape)
    return x


def _evaluate(x: Value) -> list[Any] | None:
    op, args = x.op, x.args
    if op is torch.full:
        return [args[1]] * (x.static_numel or 0)
    if op in _MOVED:
        return _move(x)
    operands: list[Any] = [
        items_of(value) for value in args[: 2 if op in vocabulary.BINARY else 1] if isinstance(value, Value)
    ]
    if not operands or any(items is None for items in operands):
        return None
    if op in vocabulary.CASTS:
        return list(operands[0].flat)
    if op in _ELEMENTWISE:
        columns = zip(*(items.flat for items in np.broadcast_arrays(*operands)), strict=True)
        return [_ELEMENTWISE[op](*column, **x.kwargs) for column in columns]
    if op in (torch.prod, torch.sum) and operands[0].ndim == 1:
        return [(sizes.product if op is torch.prod else sum)(operands[0])]
    return None


def _move(x: Value) -> list[Any] | None:
    """Runs the op on the elements' positions in a pool."""
    moved = [value for i in _MOVED[x.op] for value in nodes_in(x.args[i]) if isinstance(value, Value)]
    others = nodes_in(tuple(arg for i, arg in enumerate(x.args) if i not in _MOVED[x.op]))
    if not all(isinstance(node, Constant) for node in others):
        return None
    for value in moved:
        readable = not value.dtype.is_floating_point and value.static_numel in range(_MOST_ITEMS + 1)
        if items_of(value) is None and not readable:
            return None
    pool: list[Dim] = []

    def positions(value: Value) -> Tensor:
        items = read_items(value)
        pool.extend(items.flat)
        return torch.arange(len(pool) - items.size, len(pool)).reshape(items.shape)

    args = [
        map_nodes(arg, positions if i in _MOVED[x.op] else lambda c: c.tensor) for i, arg in enumerate(x.args)
    ]
    try:
        return [pool[i] for i in x.op(*args).flatten().tolist()]
    except (IndexError, RuntimeError):
        return None  # an index is out of range, and the call will say so if it ever runs


def _array(items: list[Any], shape: Any) -> np.ndarray:
    return np.fromiter(items, object, len(items)).reshape(shape)
