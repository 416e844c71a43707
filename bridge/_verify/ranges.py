"""Finds what a model does with each input's numbers, so that generated ones are valid."""

import operator
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from bridge._builder import Block, Constant, Dim, Node, Value, vocabulary
from bridge._builder.graph.nodes import nodes_in
from bridge._builder.operations.quantization import grid_of
from bridge._builder.programs.program import Program
from bridge._runtime import quantization, recurrent_ops
from bridge._runtime.control_flow import Scan

# Their results hold an operand's numbers, perhaps rearranged.
_MOVES = (
    *vocabulary.VIEWS,
    *vocabulary.CASTS,
    torch.flip,
    torch.tile,
    torch.clone,
    torch.gather,
    torch.clamp,
)
_MERGES = (torch.cat, torch.stack, torch.where, torch.maximum, torch.minimum, torch.remainder, torch.fmod)
_LENGTHS = {recurrent_ops.lstm: 6, recurrent_ops.gru: 6}  # the position of the argument


@dataclass
class Uses:
    tables: list[Dim] = field(default_factory=list)  # the sizes of the axes that it indexes
    lengths: list[Dim] = field(default_factory=list)  # the sizes of the axes whose steps it counts
    special: list[float] = field(default_factory=list)  # what it is tested for: a mask value, a sample rate
    zero: int | None = None  # if it holds quantised numbers


def uses_of_inputs(program: Program) -> list[Uses]:
    uses = [Uses() for _ in program.inputs]
    holders: dict[Node, set[int]] = defaultdict(set, {x: {i} for i, x in enumerate(program.inputs)})
    for node in program.body.walk():
        for operand, size in _indices(node):
            for i in holders[operand]:
                uses[i].tables.append(size)
        if len(node.args) > _LENGTHS.get(node.op, len(node.args)):
            for i in holders[node.args[_LENGTHS[node.op]]]:
                uses[i].lengths.append(node.args[0].shape[0])
        if node.op in (torch.eq, torch.ne):
            for x, other in (node.args, node.args[::-1]):
                for i in holders[x] if isinstance(other, Constant) and other.static_numel == 1 else ():
                    uses[i].special.append(other.tensor.item())
        if node.op is quantization.dequantize and isinstance(node, Value) and (grid := grid_of(node)):
            for i in holders[node.args[0]]:
                uses[i].zero = grid.zero
        if node.op in _MOVES:
            holders[node] = holders[node.args[0]]
        elif node.op in _MERGES:
            holders[node] = {i for x in nodes_in(node.args) for i in holders[x]}
        elif node.op is Scan:
            body: Block = node.args[0]
            holders.update(
                zip(body.params, [holders[x] for x in (*node.args[1], *node.args[2])], strict=True)
            )
    return uses


def _indices(node: Node) -> Iterator[tuple[Value, Dim]]:
    """Each operand that holds indices, with the size that they must stay under."""
    if node.op is torch.eq:  # a one-hot
        classes = node.args[1]
        count = classes.tensor.numel() if isinstance(classes, Constant) else 0
        if count > 1 and torch.equal(classes.tensor.flatten(), torch.arange(count)):
            yield node.args[0], count
    elif not node.args or getattr(node.args[0], "dims", None) is None:
        return
    elif node.op in (operator.getitem, torch.index_put):
        pairs = zip(node.args[1], node.args[0].shape, strict=False)
        yield from ((index, size) for index, size in pairs if isinstance(index, Value))
    elif node.op in (torch.gather, torch.scatter, torch.scatter_reduce):
        yield node.args[2], node.args[0].shape[node.args[1]]
