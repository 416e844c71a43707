"""Removes the stacks and flips that only undo how a fused call's result was handed out."""

import torch

from bridge._builder import Node, T, Value
from bridge._builder.program import Rewriter
from bridge._builder.tensors import move_axis
from bridge._passes.recognition.reversals import row_reversal, unflipped, unreversed_rows
from bridge._passes.recognition.sequences import restack, stack_parts


def tidied(rewriter: Rewriter, node: Node) -> Value | None:
    if node.op not in (torch.stack, torch.cat, torch.flip, torch.select, torch.gather):
        return None
    if not isinstance(node, Value) or not node.dims or not node.dtype.is_floating_point:
        return None
    if node.op in (torch.stack, torch.cat):
        parts, axis = stack_parts(rewriter.copy(node)) or ((), 0)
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
