"""Ranges of columns, followed back through the slices and concatenations that pack gates and states."""

import itertools
import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from bridge._builder import Dim, T, Value, vocabulary
from bridge._builder.graph.sizes import with_rank
from bridge._builder.operations.indexing import slice_axis
from bridge._builder.operations.recurrent import CALLS
from bridge._passes.recognition.findings import Refusal
from bridge._passes.recognition.graph import is_local

_WHOLE = slice(None)
_UNKNOWN_WIDTH = "the number of features of one of its tensors is known only at run time"


class Span(NamedTuple):
    """`value[..., start:stop]`. An empty range is a value that broadcasts along the last axis."""

    value: Value
    start: int
    stop: int

    @property
    def width(self) -> int:
        return self.stop - self.start

    @property
    def op(self) -> Any:
        return self.value.op if is_local(self.value) else None

    @property
    def is_whole(self) -> bool:
        return self.width == width_of(self.value)

    def operand(self, index: int) -> "Span":
        """The matching columns of an operand of this elementwise call."""
        x = self.value.args[index]
        if x.dims == () or width_of(x) == 1 != width_of(self.value):
            return Span(x, 0, 0)
        if width_of(x) is None:
            raise Refusal(_UNKNOWN_WIDTH)
        return columns(x, self.start, self.stop)

    def operands(self, op: Any) -> list[tuple["Span", "Span"]]:
        """Both orders of the operands, if this is a call of the commutative `op`."""
        if self.op is not op or not self.width:
            return []
        a, b = self.operand(0), self.operand(1)
        return [(a, b), (b, a)]

    def of(self, x: Value) -> Value:
        """These columns of `x`, which stands for `value`."""
        return x if self.is_whole or not self.width else slice_axis(x, -1, self.start, self.stop)


def width_of(x: Value) -> int | None:
    return x.dims[-1] if x.dims and isinstance(x.dims[-1], int) else None


def span_of(x: Value) -> Span:
    if not (width := width_of(x)):
        raise Refusal(_UNKNOWN_WIDTH)
    return columns(x, 0, width)


def columns(x: Value, start: int, stop: int) -> Span:
    """The earliest value that holds these columns of `x`."""
    while is_local(x) and (found := _source(x, start, stop)):
        x, offset = found
        start, stop = start + offset, stop + offset
    return Span(x, start, stop)


def pieces(span: Span) -> list[Span]:
    """`span`, cut where it was concatenated."""
    found, pending = [], [span]
    while pending:
        span = pending.pop()
        if not (parts := joined(span.value) if is_local(span.value) else []):
            found.append(span)
        for part, offset, width in reversed(parts):
            start, stop = max(span.start - offset, 0), min(span.stop - offset, width)
            pending += [columns(part, start, stop)] if start < stop else []
    return found


def joined(x: Value) -> list[tuple[Value, int, int]]:
    """Each part with its offset and width, if `x` is a concatenation of columns."""
    if x.op is not torch.cat or not width_of(x) or x.args[1] not in (-1, x.ndim - 1):
        return []
    parts, offset = [], 0
    for part in x.args[0]:
        parts.append((part, offset, part.shape[-1]))
        offset += part.shape[-1]
    return parts


def slices_columns(x: Value) -> bool:
    if x.op is not operator.getitem or not isinstance(x.args[0], Value) or not width_of(x.args[0]):
        return False
    *rows, last = x.args[1]
    plain = isinstance(last, slice) and last.step is None and width_of(x) is not None
    return plain and rows == [_WHOLE] * (x.args[0].ndim - 1)


def changes_nothing(x: Value) -> bool:
    if x.op is torch.reshape:
        before = x.args[0]
        same_rank = before.dims is not None and before.ndim == x.ndim > 1
        return same_rank and before.shape[1:] == x.shape[1:]  # so the rows are the same too
    return x.op is torch.clone or (x.op in vocabulary.CASTS and x.args[0].dtype == x.dtype)


def _changes_leading_ones(x: Value) -> bool:
    """Broadcasting does not see such a change, so a span may differ from its source in rank."""
    if x.op not in (torch.reshape, torch.unsqueeze, torch.select) or not x.dims or not x.args[0].dims:
        return False
    return rows_of(x) == rows_of(x.args[0]) and x.shape[-1] == x.args[0].shape[-1]


def is_one_step(x: Value) -> bool:
    """Whether `x` is a result of a recurrent op that runs a single step, less that axis."""
    call = x.args[0].args[0] if x.op is torch.select and x.args[0].op is operator.getitem else None
    return call is not None and call.op in CALLS and x.args[1:] == (0, 0) and call.args[0].shape[0] == 1


def rows_of(x: Value) -> tuple[Dim, ...]:
    """The sizes before the last, less any leading ones."""
    return tuple(itertools.dropwhile(lambda size: size == 1, x.shape[:-1]))


def static_rows(x: Value) -> list[int | None]:
    return [dim if isinstance(dim, int) else None for dim in (x.dims or ())[:-1]]


def of_rank(x: Value, rank: int, kept: int = 0) -> Value:
    """`x` with leading ones added or removed, after its first `kept` axes, so that `rank` axes follow."""
    shape = with_rank(x.shape[kept:], rank)
    return T.reshape(x, [*x.shape[:kept], *shape[len(shape) - rank :]])


def _source(x: Value, start: int, stop: int) -> tuple[Value, int] | None:
    if (changes_nothing(x) or (_changes_leading_ones(x) and not is_one_step(x))) and width_of(x.args[0]):
        return x.args[0], 0
    if slices_columns(x):
        return x.args[0], range(x.args[0].shape[-1])[x.args[1][-1]].start
    for part, offset, width in joined(x):
        if offset <= start and stop <= offset + width:
            return part, -offset
    if x.op is torch.select and x.ndim == 2 and x.args[1] in (1, -2) and isinstance(x.args[2], int):
        blocks = x.args[0]  # [rows, gates, cells]
        if blocks.op is torch.reshape and is_local(blocks) and isinstance(count := blocks.shape[1], int):
            flat, cells = blocks.args[0], width_of(x)
            if cells and flat.dims and flat.dims[1:] == (count * cells,):
                return flat, x.args[2] % count * cells
    return None


def tiles(spans: Iterable[Span]) -> bool:
    """Whether `spans` of one value cover each of its columns once."""
    ordered = sorted(spans, key=lambda span: span.start)
    return [span.start for span in ordered] + [width_of(ordered[0].value)] == [0] + [s.stop for s in ordered]
