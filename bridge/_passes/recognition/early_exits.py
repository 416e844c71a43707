"""Removes the shortcuts that a source takes at its shortest and longest rows, which selects make needless.

Before: `if t < min(lengths): new`, `if t >= max(lengths): old`, or a loop that stops at `max(lengths)`.
After: `where(t < lengths, new, old)` on every step. Cells then share a block, and no size depends on data.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bridge._builder import Block, Dim, Node, Size, T, Value, vocabulary
from bridge._builder.graph import scope
from bridge._builder.graph.nodes import Results
from bridge._builder.graph.sizes import largest
from bridge._builder.operations import control
from bridge._builder.operations.tensors import cast
from bridge._builder.programs.program import Program, Rewriter
from bridge._builder.recorder.shape_values import items_of
from bridge._passes.recognition.contents import counts_steps, is_all_zero, uncast_counter
from bridge._passes.recognition.graph import blocks_of, effects, rebuilt
from bridge._passes.recognition.masks import as_less, select_by_length
from bridge._runtime.control_flow import If, Scan

_NESTED_EXITS = 2  # the test of the shortest row sits inside that of the longest
_DEEPEST_BOUND = 12
_Build = Callable[[Rewriter], Any]


def without_early_exits(program: Program) -> Program:
    for _ in range(_NESTED_EXITS):
        builds: dict[Node, _Build] = {}
        for block in blocks_of(program):
            with scope.reopened(block.scope):
                builds |= _exits(block)
        if not builds:
            break
        program = rebuilt(program, builds)
    return program


def _exits(block: Block) -> dict[Node, _Build]:
    builds: dict[Node, _Build] = {}
    cut_short: dict[Node, tuple[Dim, Dim]] = {}  # each stack, with the steps that it has and could have
    for node in block.nodes:
        if node.op is If and (general := _general_branch(node)):
            builds[node] = partial(Rewriter.inline, block=general, arguments=[])
        elif isinstance(node, Results) and node.op is Scan and (whole := _whole_sequences(node)):
            builds[node] = partial(_full_scan, node=node, whole=whole)
            lengths = node.args[2][0].shape[0], next(x for x in whole if x is not None).shape[0]
            cut_short |= dict.fromkeys(node.values[len(node.args[1]) :], lengths)
        elif (
            node.op is functional.pad
            and node.args[0] in cut_short
            and _restores(node, *cut_short[node.args[0]])
        ):
            builds[node] = partial(_full_stack, stack=node.args[0])
    return builds


def _general_branch(node: Node) -> Block | None:
    """The branch whose selects give what the other one returns, whenever that one is taken."""
    condition, then, otherwise = node.args
    for negated, shortcut, general in ((False, then, otherwise), (True, otherwise, then)):
        for extreme, all_run in ((torch.amin, True), (torch.amax, False)):
            test = as_less(condition, negated == all_run)
            if test is None or not _is_extreme(test[1], extreme) or effects(shortcut):
                continue
            with scope.reopened(general.scope):
                selects = [select_by_length(x) for x in general.results]
            wanted = test[0], test[1].args[0]
            if all(
                found and found[:2] == wanted and _same(found[2 if all_run else 3], x)
                for found, x in zip(selects, shortcut.results, strict=True)
            ):
                return general
    return None


def _same(a: Value, b: Value) -> bool:
    return a is b or (a.type == b.type and is_all_zero(a) and is_all_zero(b))


def _is_extreme(x: Value, op: Any) -> bool:
    return x.op is op and x.dims == () and x.args[0].ndim == 1


def _whole_sequences(node: Node) -> list[Value | None] | None:
    """What each sequence was cut from, or None for the step's number, if no row runs past the cut."""
    body, carried, sequences = node.args
    steps = sequences[0].shape[0]
    if not isinstance(steps, Size) or effects(body):
        return None
    whole = [None if counts_steps(x) else _uncut(x) for x in sequences]
    cut = [(x, part) for x, part in zip(whole, sequences, strict=True) if x is not None]
    if not cut or any(x is part or x.shape[0] != cut[0][0].shape[0] for x, part in cut):
        return None
    if any(x.shape[0] != steps for x in sequences):
        return None
    counters = [p for p, x in zip(body.params[len(carried) :], whole, strict=True) if x is None]
    with scope.reopened(body.scope):
        selects = [select_by_length(x) for x in body.results]
    for i, select in enumerate(selects):
        if select is None or uncast_counter(select.step) not in counters:
            return None
        if select.other is not body.params[i] if i < len(carried) else not is_all_zero(select.other):
            return None
        if not _covers(steps, cut[0][0].shape[0], select.lengths):
            return None
    return whole


def _uncut(x: Value) -> Value:
    """The tensor whose first rows `x` is, or else `x`."""
    part = x.args[0] if x.op is torch.reshape else x
    if part.op is operator.getitem and isinstance(whole := part.args[0], Value):
        is_prefix = part.args[1] == (slice(None, x.shape[0]),) and whole.shape[1:] == x.shape[1:]
        return whole if is_prefix else x
    return x


def _covers(steps: Any, size: Dim, lengths: Value) -> bool:
    """Whether `steps` lies between `min(size, max(lengths))` and `size`."""

    def bounds(x: Any, depth: int = 0) -> tuple[bool, bool]:
        if isinstance(x, Value) and (items := items_of(x)) is not None and items.size == 1:
            x = items.item()
        if not isinstance(x, Node) or x == size or depth > _DEEPEST_BOUND:
            return x == size, x in (size, 0)
        if x.op in (torch.sym_min, torch.minimum, torch.sym_max, torch.maximum):
            enough, within = zip(*(bounds(arg, depth + 1) for arg in x.args), strict=True)
            smaller = x.op in (torch.sym_min, torch.minimum)
            return (all(enough), any(within)) if smaller else (any(enough), all(within))
        if x.op is Tensor.item or (x.op in vocabulary.CASTS and getattr(x, "dtype", None) == torch.int64):
            return bounds(x.args[0], depth + 1)
        return isinstance(x, Value) and _is_extreme(x, torch.amax) and x.args[0] is lengths, False

    return all(bounds(steps))


def _restores(pad: Node, steps: Dim, size: Dim) -> bool:
    """Whether the call puts back as zeros the steps that were cut."""
    x, amounts, mode, value = pad.args
    wanted = [(*[0] * (2 * x.ndim - 1), amount) for amount in (size - steps, largest(size - steps, 0))]
    return amounts in wanted and mode == "constant" and not value


def _full_stack(rewriter: Rewriter, stack: Value) -> Value:
    return _uncut(rewriter.new(stack))


def _full_scan(rewriter: Rewriter, node: Node, whole: Sequence[Value | None]) -> list[Value]:
    body, carried, cut = node.args
    size = next(rewriter.new(x).shape[0] for x in whole if x is not None)
    sequences = [
        cast(T.arange(size), part.dtype) if x is None else rewriter.new(x)
        for x, part in zip(whole, cut, strict=True)
    ]
    results = control.scan(lambda *params: rewriter.inline(body, params), rewriter.new(carried), sequences)
    steps = rewriter.new(cut[0].shape[0])
    stacks = [T.reshape(y[:steps], [steps, *y.shape[1:]]) for y in results[len(carried) :]]
    return [*results[: len(carried)], *stacks]
