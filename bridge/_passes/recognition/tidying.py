"""Removes the stacks, joins and reversals that only undo how a fused call's result was handed out."""

from collections.abc import Sequence

import torch

from bridge._builder import Node, T, Value
from bridge._builder.operations.tensors import move_axis
from bridge._builder.programs.program import Rewriter
from bridge._passes.recognition.reversals import row_reversal, unflipped, unreversed_rows
from bridge._passes.recognition.sequences import restack, stack_parts
from bridge._passes.recognition.spans import joined, slices_columns


def tidied(rewriter: Rewriter, node: Node) -> Value | None:
    if node.op not in (torch.stack, torch.cat, torch.flip, torch.select, torch.gather):
        return None
    if not isinstance(node, Value) or not node.dims or not node.dtype.is_floating_point:
        return None
    if node.op in (torch.stack, torch.cat):
        parts, axis = stack_parts(copied := rewriter.copy(node)) or ((), 0)
        if not parts and joined(copied):
            return _rejoined(copied.args[0])
        sequence = restack(parts) if len(set(parts)) > 1 else None
        return None if sequence is None else move_axis(sequence, 0, axis)
    if node.op is torch.gather:
        found = row_reversal(copied := rewriter.copy(node))
        return unreversed_rows(copied.args[0], *found) if found else None
    x, axis, *rest = rewriter.new(node.args)
    if node.op is torch.flip:
        return unflipped(x, axis[0]) if len(axis) == 1 else None
    forwards = unflipped(x, axis) if isinstance(rest[0], int) else None
    return None if forwards is None else T.select(forwards, axis, -1 - rest[0])


def _rejoined(parts: Sequence[Value]) -> Value | None:
    """The tensor that `parts` are all the columns of, in order."""
    first = parts[0]
    if all(x.op is first.op is torch.permute and x.args[1] == first.args[1] for x in parts):
        whole = _rejoined([x.args[0] for x in parts]) if first.args[1][-1] == first.ndim - 1 else None
        return None if whole is None else T.permute(whole, first.args[1])
    if not all(slices_columns(x) and x.args[0] is first.args[0] for x in parts):
        return None
    columns = range(first.args[0].shape[-1])
    return first.args[0] if [i for x in parts for i in columns[x.args[1][-1]]] == list(columns) else None
