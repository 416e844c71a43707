"""The selects that make a row skip a step, and the proof that a skipped row's values are never read."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from bridge._builder import Node, Value, vocabulary
from bridge._passes.recognition.affine import is_product
from bridge._passes.recognition.contents import INDICES
from bridge._passes.recognition.graph import Users, is_local
from bridge._passes.recognition.spans import (
    Span,
    changes_nothing,
    columns,
    is_one_step,
    joined,
    slices_columns,
    width_of,
)

_MOST_READERS = 2000  # far more than one step of a deep stack of cells
_SWAPPED = {torch.lt: torch.gt, torch.gt: torch.lt, torch.le: torch.ge, torch.ge: torch.le}


class Mask(NamedTuple):
    """A row runs if `value`, which broadcasts along the features, differs from `negated`."""

    value: Value
    negated: bool

    def as_length(self) -> tuple[Value, Value] | None:
        """The scalar `step` and the vector `lengths`, if a row runs when `step < lengths`."""
        x = self.value
        if x.op not in (torch.unsqueeze, torch.reshape) or x.ndim != 2 or x.args[0].dims is None:
            return None
        test = as_less(x.args[0], self.negated)
        return test if test and test[1].ndim == 1 else None


def as_less(test: Value, negated: bool) -> tuple[Value, Value] | None:
    """A scalar integer and what it is compared with, if `test`, or its negation, is that it is less."""
    if test.op in _SWAPPED:
        for op, (step, bound) in ((test.op, test.args), (_SWAPPED[test.op], test.args[::-1])):
            counts = step.dims == () and step.dtype in INDICES
            if counts and op is (torch.ge if negated else torch.lt):
                return step, bound
    return None


class LengthSelect(NamedTuple):
    """`where(step < lengths, chosen, other)`."""

    step: Value
    lengths: Value
    chosen: Value
    other: Value


def select_by_length(x: Value) -> LengthSelect | None:
    if x.op is not torch.where or (mask := _row_mask(x)) is None or x.ndim != 2:
        return None
    if test := mask.as_length():
        return LengthSelect(*test, *x.args[1:])
    test = Mask(mask.value, not mask.negated).as_length()
    return LengthSelect(*test, x.args[2], x.args[1]) if test else None


class Select(NamedTuple):
    span: Span
    mask: Mask
    chosen: Span  # for the rows that run
    other: Span


def selects_at(span: Span) -> list[Select]:
    """Both readings of `span`, if it chooses between two values row by row."""
    x = span.value
    if span.op is not torch.where or not span.width or (mask := _row_mask(x)) is None:
        return []
    if any(operand.dims != () and not width_of(operand) for operand in x.args[1:]):
        return []
    a, b = span.operand(1), span.operand(2)
    return [Select(span, mask, a, b), Select(span, Mask(mask.value, not mask.negated), b, a)]


def selects_of(chosen: Span, users: Users) -> Iterator[Select]:
    """The selects that choose the whole value `chosen`, alone or packed with other state."""
    pending = [(chosen.value, 0)]
    while pending:
        x, offset = pending.pop()
        for user in users[x]:
            if not isinstance(user, Value):
                continue
            pending += [(user, offset + start) for part, start, _ in joined(user) if part is x]
            pending += [(user, offset)] if changes_nothing(user) else []
            if user.op is torch.where and width_of(user) == width_of(x):
                span = columns(user, offset, offset + chosen.width)
                yield from (select for select in selects_at(span) if select.chosen == chosen)


def guard_of(values: list[Value], users: Users) -> Mask | None:
    """The mask, if there is one, whose selects discard all that skipped rows of `values` lead to."""
    reached: set[Node] = set(values)
    pending, guard = list(values), None
    while pending and len(reached) < _MOST_READERS:
        x = pending.pop()
        for user in users[x]:
            if user.op is Tensor.size or user in reached:
                continue
            if not isinstance(user, Value) or not _keeps_rows_apart(user, x):
                return None
            if user.op is torch.where and user.args.count(x) == 1 and (mask := _row_mask(user)):
                mask = Mask(mask.value, mask.negated != (user.args[2] is x))
                if user.args[0] is not x and mask == (guard := guard or mask):
                    continue
            reached.add(user)
            pending.append(user)
    return None if pending else guard


def _row_mask(select: Value) -> Mask | None:
    x, negated = select.args[0], False
    while is_local(x):
        repeats_columns = x.op is torch.tile and all(times == 1 for times in x.args[1][:-1])
        if not (repeats_columns or x.op in (torch.logical_not, torch.broadcast_to) or changes_nothing(x)):
            break
        if x.args[0].dtype != torch.bool:
            break
        x, negated = x.args[0], negated != (x.op is torch.logical_not)
    return Mask(x, negated) if select.dims and (x.dims == () or width_of(x) == 1) else None


def _keeps_rows_apart(user: Value, x: Value) -> bool:
    if user.dims is None or user.ndim != x.ndim:
        return False
    if user.op in vocabulary.ELEMENTWISE or joined(user) or slices_columns(user) or changes_nothing(user):
        return True
    if is_one_step(user):
        return x not in user.args[0].args[0].inputs  # or it is a weight
    if user.op in vocabulary.SOFTMAXES:
        return user.args[1] in (-1, x.ndim - 1)
    along_features = is_product(user) or (user.op is functional.layer_norm and len(user.args[1]) == 1)
    return along_features and x not in user.args[1:]
