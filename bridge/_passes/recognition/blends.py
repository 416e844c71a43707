"""Restates a choice between rows that is spelled as arithmetic, as tf2onnx spells every select.

Before: `float(k) * a + float(not k) * b`. After: `where(k, a, b)`.
"""

from collections.abc import Iterator

import torch

from bridge._builder import Node, T, Value, call, vocabulary
from bridge._builder.programs.program import Program, Rewriter, rewrite
from bridge._passes.recognition.contents import number
from bridge._passes.recognition.masks import Mask
from bridge._passes.recognition.spans import width_of

_SPREADS = (torch.reshape, torch.unsqueeze, torch.broadcast_to, torch.tile)
_DEEPEST_MASK = 8


def with_selects(program: Program) -> Program | None:
    """None if it has no blend."""
    blends = {node: found for node in program.body.walk() if (found := _blend(node))}
    masks = {_origin(factor) for factor, _, _ in blends.values()}

    def rule(rewriter: Rewriter, node: Node) -> Value | None:
        found = blends.get(node) or next(((m, x, 0.0) for m, x in _masked(node) if _origin(m) in masks), None)
        if found is None:
            return None
        factor, chosen, other = rewriter.new(found)
        return T.where(_condition(factor), chosen, other)

    return rewrite(program, rule) if blends else None


def _blend(node: Node) -> tuple[Value, Value, Value] | None:
    """The factor of ones and zeros, what it keeps, and what its opposite keeps."""
    for factor, chosen in _masked(node.args[0]) if node.op is torch.add else ():
        for opposite, other in _masked(node.args[1]):
            (mask, moves), (its_mask, its_moves) = _parts(factor), _parts(opposite)
            if (mask.value, not mask.negated, moves) == (*its_mask, its_moves):
                return factor, chosen, other
    return None


def _masked(node: Node) -> Iterator[tuple[Value, Value]]:
    if node.op is torch.mul and isinstance(node, Value) and node.dtype.is_floating_point and width_of(node):
        for factor, x in (node.args, node.args[::-1]):
            if _origin(factor).dtype == torch.bool:
                yield factor, x


def _parts(x: Value) -> tuple[Mask, list[tuple]]:
    """What `x` is a cast of, and the calls that spread it, from the last."""
    negated, moves = False, []
    for _ in range(_DEEPEST_MASK):
        is_complement = x.op is torch.sub and x.args[0].dims == () and number(x.args[0]) == 1
        if x.op in _SPREADS:
            moves.append((x.op, *x.args[1:]))
        elif not (is_complement or x.op in vocabulary.CASTS or x.op is torch.logical_not):
            break
        negated ^= is_complement or x.op is torch.logical_not
        x = x.args[is_complement]
    return Mask(x, negated), moves


def _origin(x: Value) -> Value:
    return _parts(x)[0].value


def _condition(factor: Value) -> Value:
    (x, negated), moves = _parts(factor)
    for op, *args in reversed(moves):
        x = call(op, x, *args)
    return ~x if negated else x
