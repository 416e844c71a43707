"""Finds the product with the input weights where a source computes it for all steps at once.

`linear(x, w)[t]` is read as `linear(x[t], w)`. The nodes made for that are added to the old program's
scopes, where nothing reads them unless the cell is fused.
"""

import operator

import torch
from torch.nn import functional

from bridge._builder import Node, T, Value, call
from bridge._builder.graph import scope
from bridge._builder.graph.nodes import Type
from bridge._passes.recognition.contents import is_all_zero
from bridge._passes.recognition.graph import is_local
from bridge._passes.recognition.spans import static_rows, width_of
from bridge._runtime import int8

_MOST_MOVES = 8


class Projections:
    def __init__(self, sequences: dict[Value, Value] | None = None) -> None:
        """In a scan's body, `sequences` maps each element to its sequence."""
        self.sequences = dict(sequences or {})  # gains an element for each product's input
        self.zeroed: dict[Value, Value] = {}  # an element's product holds only where this sequence is true
        self.captures: list[Node] = []  # what the products read of the outer block
        self._elements: dict[Value, Value] = {}

    def behind(self, x: Value) -> Value | None:
        """`x` as a product in the current block, if it is rows of an earlier one."""
        moves, source = _peeled(x, masks=False)
        if _is_product(source):
            product, rows = source, source.args[0]
        elif (found := self._outside(source)) is not None:
            product, rows = found
        else:
            return None
        return Value(x.type, product.op, (_repeated(moves, rows)[0], *product.args[1:]))

    def _outside(self, x: Value) -> tuple[Value, Value] | None:
        """The product ahead of the loop that `x` is rows of, and the same rows of its input."""
        outer, is_element = scope.current.get().parent, x in self.sequences
        if not self.sequences or outer is None:
            return None
        with scope.reopened(outer):
            moves, product = _peeled(self.sequences.get(x, x), masks=is_element)
            if not _is_product(product):
                return None
            rows, mask = _repeated(moves, product.args[0])
        self.captures += [rows, *product.inputs]
        if is_element and x not in self._elements:
            element = self._elements[x] = Value(Type(rows.dtype, rows.shape[1:]))
            self.sequences[element] = rows
            self.zeroed |= {} if mask is None else {element: mask}
        return product, self._elements.get(x, rows)


def _is_product(x: Value) -> bool:
    return x.op in (functional.linear, int8.linear) and is_local(x) and bool(width_of(x.args[0]))


def _peeled(x: Value, masks: bool) -> tuple[list[Value], Value]:
    """The calls that only pick, move or zero rows on the way to `x`, in order, and what they start from."""
    moves: list[Value] = []
    while is_local(x) and len(moves) < _MOST_MOVES:
        zeroes = masks and x.op is torch.where and _zeroes_rows(x)
        if not zeroes and not _moves_rows(x):
            break
        masks = masks and x.op is torch.flip  # a mask is followed through flips only
        moves.append(x)
        x = x.args[1 if zeroes else 0]
    return moves[::-1], x


def _repeated(moves: list[Value], rows: Value) -> tuple[Value, Value | None]:
    """The same moves on `rows`, and the mask of the one that zeroes some."""
    mask = None
    for move in moves:
        if move.op is torch.where:
            mask = move.args[0]
        elif move.op is torch.reshape:
            rows = T.reshape(rows, [*move.args[1][:-1], rows.shape[-1]])
        else:
            rows = call(move.op, rows, *move.args[1:])
            mask = None if mask is None else T.flip(mask, *move.args[1:])
    return rows, mask


def _zeroes_rows(x: Value) -> bool:
    mask, chosen, other = x.args
    if None in (x.dims, mask.dims, chosen.dims) or not mask.ndim == chosen.ndim == x.ndim:
        return False
    same_size = static_rows(chosen) == static_rows(x) and width_of(chosen) == width_of(x)
    return same_size and width_of(mask) == 1 and is_all_zero(other)


def _moves_rows(x: Value) -> bool:
    """Whether the call leaves the last axis alone."""
    if not x.args or not isinstance(source := x.args[0], Value) or not width_of(source):
        return False
    last = source.ndim - 1
    if x.op is torch.reshape:
        return width_of(x) == width_of(source)
    if x.op is torch.permute:
        return x.args[1][-1] == last
    if x.op is torch.flip:
        return all(axis % source.ndim != last for axis in x.args[1])
    if x.op is torch.select:
        return x.args[1] % source.ndim != last
    return x.op is operator.getitem and len(x.args[1]) <= last
