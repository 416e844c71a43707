"""Where a tensor holds the batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from bridge._builder import Constant, Dim, T, Value
from bridge._builder.graph.sizes import exact_quotient
from bridge._errors import Unsupported

MIXES = "it mixes the rows of a batch"


class IsTime(Exception):
    """The axis that was taken for the batch is one that a recurrence runs along."""


class Place(NamedTuple):
    """The axis is the batch, or a merger of [outer, batch, inner]."""

    axis: int
    outer: int = 1
    inner: int = 1


@dataclass(frozen=True)
class Rows:
    old: Value
    new: Value
    place: Place | None  # None if all rows share the tensor


@dataclass(frozen=True)
class Batch:
    old: int
    new: Dim

    def shape(self, dims: Sequence[Dim], place: Place) -> list[Dim]:
        return [*dims[: place.axis], self.new * (place.outer * place.inner), *dims[place.axis + 1 :]]

    def at(self, x: Rows, place: Place) -> Rows:
        """`x` with the batch at `place`: a shared tensor is repeated, and a batch of 1 can swap axes."""
        if x.place == place:
            return x
        shape = x.old.shape
        if shape[place.axis] != place.outer * self.old * place.inner:
            raise Unsupported(MIXES)
        if x.place is not None:
            if shape[x.place.axis] != 1 or shape[place.axis] != 1:
                raise Unsupported(MIXES)
            order = list(range(len(shape)))
            order[place.axis], order[x.place.axis] = x.place.axis, place.axis
            return Rows(x.old, T.permute(x.new, order), place)
        before, after = x.new.shape[: place.axis], x.new.shape[place.axis + 1 :]
        split = T.reshape(x.new, [*before, place.outer, self.old, place.inner, *after])
        if self.old > 1 and not _is_uniform(x.new, split, place.axis):
            raise Unsupported("it holds a different value for each row")
        row = T.unsqueeze(T.select(split, place.axis + 1, 0), place.axis + 1)
        repeated = T.broadcast_to(row, [*before, place.outer, self.new, place.inner, *after])
        return Rows(x.old, T.reshape(repeated, self.shape(x.new.shape, place)), place)

    def after_reshape(self, x: Rows, shape: Sequence[Dim]) -> Place:
        assert x.place is not None
        axis, leading = x.place.axis, [*x.old.shape[: x.place.axis], x.place.outer]
        fitting = []
        for i, size in enumerate(shape):
            outer = exact_quotient(leading, shape[:i])
            inner = None if outer is None else exact_quotient([size], [outer, self.old])
            if isinstance(outer, int) and isinstance(inner, int):
                fitting.append(Place(i, outer, inner))
        if not fitting:
            raise Unsupported(MIXES)
        # A batch of 1 fits in several places. It keeps its rank among the axes of size 1, if there are any.
        if alone := [place for place in fitting if place[1:] == (1, 1)]:
            ones = next((n for n in range(axis) if x.old.shape[axis - 1 - n] != 1), axis)
            return alone[min(ones, len(alone) - 1)]
        return fitting[0]


def _is_uniform(x: Value, split: Value, axis: int) -> bool:
    if x.op is torch.broadcast_to:
        source = x.args[0]
        return (at := axis - x.ndim + source.ndim) < 0 or source.shape[at] == 1
    return isinstance(split, Constant) and bool((split.tensor == split.tensor.narrow(axis + 1, 0, 1)).all())
