"""A TensorList or TensorArray, held as one tensor with a row for each element, or as a ragged one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from bridge._builder import Constant, Dim, Size, T, Value
from bridge._builder.graph.scope import Scope
from bridge._builder.graph.sizes import largest
from bridge._builder.operations import windows
from bridge._builder.operations.indexing import gather, unwrapped
from bridge._builder.operations.tensors import cast, full, to_sizes
from bridge._errors import Unsupported


@dataclass(frozen=True, eq=False)
class TensorList:
    dtype: torch.dtype
    length: Dim
    element: Sequence[Dim | None] | None = None  # the shape that the source declares
    rows: Value | None = None  # None until something is written
    grows: bool = False  # when written past its end

    def holding(self, rows: Value) -> "TensorList":
        return replace(self, length=rows.shape[0], rows=rows)

    @property
    def has_shape(self) -> bool:
        return self.rows is not None or (self.element is not None and None not in self.element)

    @property
    def parts(self) -> Sequence[Value]:
        """What a loop carries, and then passes to `holding`."""
        return [self.stacked()]

    def shaped_like(self, after: "TensorList", step: Scope) -> "TensorList":
        """`after` is what a trial step of a loop has made of it."""
        return replace(self, element=_element(after.stacked(), step))

    def stacked(self, like: Sequence[Any] | None = None) -> Value:
        """Elements that were never written are zeros, shaped as declared or else `like` that."""
        if self.rows is not None:
            return self.rows
        shape: Any = self.element if self.has_shape else like
        if shape is None or None in shape:
            raise Unsupported(
                "it needs the shape of a list's elements; give the TensorArray an element_shape"
            )
        return full([self.length, *shape], 0, self.dtype)

    def read(self, index: Value) -> Value:
        return gather(self.stacked(), 0, unwrapped(index))

    def write(self, indices: Value, rows: Value) -> "TensorList":
        """`rows` at the positions in the vector `indices`."""
        old = self.stacked(rows.shape[1:])
        if self.grows:
            old = _lengthened(old, to_sizes(T.amax(indices, [0]))[0] + 1)
        rows = T.reshape(rows, [rows.shape[0], *old.shape[1:]])  # or another shape might broadcast
        if old.shape[0] == 1 and isinstance(indices, Constant) and indices.tensor.tolist() == [0]:
            return self.holding(rows)  # so that a loop which keeps its last result does not read the list
        return self.holding(T.index_put(old, [cast(unwrapped(indices), torch.int64)], rows))

    def write_from(self, start: Dim, rows: Value) -> "TensorList":
        """`rows` at consecutive positions."""
        if self.rows is None and start == 0:
            return self.holding(_lengthened(rows, self.length))
        old, end = _lengthened(self.stacked(rows.shape[1:]), start), start + rows.shape[0]
        parts = [part for part in (old[:start], old[end:]) if part.shape[0] != 0]
        parts.insert(start != 0, rows)
        return self.holding(T.reshape(T.cat(parts), [largest(self.length, end), *rows.shape[1:]]))

    def resized(self, length: Dim) -> "TensorList":
        if self.rows is None:
            return replace(self, length=length)
        return self.holding(
            T.reshape(_lengthened(self.rows, length)[:length], [length, *self.rows.shape[1:]])
        )


@dataclass(frozen=True, eq=False)
class RaggedList:
    """Elements of several lengths, as the rows of one ragged tensor. A single variant is a list of one."""

    parts: Sequence[Value] = ()  # each ragged axis's splits, and then the values

    def holding(self, *parts: Value) -> "RaggedList":
        return RaggedList(parts)

    @property
    def has_shape(self) -> bool:
        return bool(self.parts)

    @property
    def length(self) -> Dim:
        return self.parts[0].shape[0] - 1 if self.parts else 0

    def shaped_like(self, after: "RaggedList", step: Scope) -> "RaggedList":
        *levels, values = after.parts
        nothing = TensorList(values.dtype, 0, _element(values, step)).stacked()
        return RaggedList([*(full([1], 0, torch.int64) for _ in levels), nothing])


def _element(rows: Value, step: Scope) -> list[Dim | None]:
    return [None if isinstance(dim, Size) and dim.scope is step else dim for dim in rows.shape[1:]]


def _lengthened(rows: Value, length: Dim) -> Value:
    missing = largest(length - rows.shape[0], 0)
    padded = windows.pad(rows, [(0, missing), *[(0, 0)] * (rows.ndim - 1)])
    return T.reshape(padded, [largest(length, rows.shape[0]), *rows.shape[1:]])
