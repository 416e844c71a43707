"""Long attention becomes loops over heads and blocks of rows, so that its scores never leave the cache."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from bridge._builder import vocabulary
from bridge._builder.graph.nodes import Dim, Node, Value
from bridge._builder.graph.sizes import ceil_div, largest
from bridge._builder.operations import control
from bridge._builder.operations.tensors import move_axis
from bridge._builder.programs.program import Program, Rewriter, rewrite
from bridge._builder.recorder.record import F, T
from bridge._native.scheduling.rules import why_not_held, why_not_native

_LEAST_SCORES = 2**21  # of one layer; fewer stay in the last cache anyway
_LEAST_HEAD_SCORES, _BLOCK_SCORES = 2**16, 2**18  # a step of less would not be worth sharing between threads
_LEAST_ROWS = 48

Operands = dict[Node, Any]  # what each of a chain's operands has become


def in_blocks(program: Program) -> Program:
    """`program` is lowered, so that a softmax is reductions and elementwise calls."""
    nodes = list(program.body.walk())
    chains = {node: chain for node in nodes if (chain := _chain_to(node))}
    for last, chain in list(chains.items()):
        read = {x for node in nodes if node not in chain for x in node.inputs} | set(program.body.results)
        if not read.isdisjoint(chain[:-1]):
            del chains[last]
    if not chains:
        return program
    return rewrite(
        program, lambda rewriter, node: _looped(rewriter, chains[node]) if node in chains else None
    )


def _chain_to(last: Any) -> list[Any]:
    """The calls from a product of many scores to the one that weighs by them. Each keeps the rows apart."""
    if (
        last.op is not torch.matmul
        or why_not_native(last)
        or not _are_many(scores := last.args[0])
        or scores.ndim != last.ndim
    ):
        return []
    chain, pending = {last}, [scores]
    while pending:
        node = pending.pop()
        is_near = node not in chain and node.scope is last.scope and not why_not_held(node)
        if is_near and _is_by_row(node) and node.shape[:-1] == last.shape[:-1]:
            chain.add(node)
            pending += () if node.op is torch.matmul else node.inputs
    products = [node for node in chain if node.op is torch.matmul]
    rows = {x for node in chain for x in (node.args[:1] if node in products else node.inputs)}
    is_attention = len(products) == 2 and not any(node.args[1] in rows | chain for node in products)
    is_sound = all(_is_matrix(x) for node in products for x in node.args) and not any(
        map(why_not_native, chain)
    )
    return sorted(chain, key=lambda node: node.serial) if is_attention and is_sound else []


def _is_matrix(x: Value) -> bool:
    return x.dims is not None and x.ndim > 1


def _are_many(scores: Any) -> bool:
    if not _is_matrix(scores):
        return False
    if free := sum(not isinstance(size, int) for size in scores.shape[-2:]):
        return free == 2  # or the arena would grow with the square of the length
    if math.prod(scores.shape[-2:]) < _LEAST_HEAD_SCORES:
        return False
    return math.prod(size for size in scores.shape if isinstance(size, int)) >= _LEAST_SCORES


def _is_by_row(node: Any) -> bool:
    if node.op in (torch.sum, torch.amax):
        return node.args[2] and np.ravel(node.args[1]).tolist() in ([-1], [node.ndim - 1])
    return node.op is torch.matmul or node.op in vocabulary.ELEMENTWISE


def _looped(rewriter: Rewriter, chain: list[Any]) -> Value:
    operands = {x: rewriter.new(x) for node in chain for x in node.inputs if x not in chain}
    matrices = {node.args[1]: node.args[1].shape[-2:] for node in chain if node.op is torch.matmul}
    *heads, rows, columns = chain[-1].args[0].shape

    def block(operands: Operands) -> Value:
        inner = Rewriter()
        inner.replaced |= operands
        for x, shape in matrices.items():
            inner.replaced[x] = T.reshape(operands[x], [*operands[x].shape[:-2], *shape])
        for node in chain:
            inner.replaced[node] = inner.copy(node)
        return inner.replaced[chain[-1]]

    # Keys and values go in flat, which lays each head's out in one piece.
    operands |= {x: T.reshape(operands[x], [*x.shape[:-2], 1, math.prod(x.shape[-2:])]) for x in matrices}
    if not isinstance(rows, int):
        return _in_padded_blocks(rows, block, operands, list(matrices))
    sizes = (n for n in range(_BLOCK_SCORES // columns, _LEAST_ROWS - 1, -1) if rows % n == 0)
    body: Callable[[Operands], Value] = partial(_along, -2, next(sizes, rows), block)
    for axis in range(len(heads)):
        body = partial(_along, -3 - axis, 1, body)
    return body(operands)


def _in_padded_blocks(
    rows: Dim, body: Callable[[Operands], Value], operands: Operands, flat: list[Node]
) -> Value:
    """For a dynamic length, of which a short one is one block."""
    size = ceil_div(rows, count := largest(rows // (2 * _LEAST_ROWS), 1))
    # As sequences, they stay flat until they are in the loop.
    blocks = {node: T.broadcast_to(operands[node], [count, *operands[node].shape]) for node in flat}
    for node, x in operands.items():
        if getattr(x, "shape", ())[-2:-1] not in ((), (1,)):
            padded = F.pad(x, [0, 0, 0, count * size - rows])
            blocks[node] = move_axis(T.reshape(padded, [*x.shape[:-2], count, size, x.shape[-1]]), -3, 0)
    (y,) = control.scan(
        lambda *parts: [body(operands | dict(zip(blocks, parts, strict=True)))], [], list(blocks.values())
    )
    y = move_axis(y, 0, y.ndim - 3)
    y = T.reshape(y, [*y.shape[:-3], count * size, y.shape[-1]])[..., :rows, :]
    return T.broadcast_to(y, [*y.shape[:-2], rows, y.shape[-1]])  # which it is, though not provably


def _along(axis: int, size: int, body: Callable[[Operands], Value], operands: Operands) -> Value:
    """Runs the body on blocks of this size, and joins its results."""
    cut = {
        node: x
        for node, x in operands.items()
        if len(getattr(x, "shape", ())) >= -axis and x.shape[axis] not in (1, size)
    }
    if not cut:
        return body(operands)

    def resized(x: Value, removed: int, *sizes: Dim) -> Value:
        return T.reshape(x, [*x.shape[: x.ndim + axis + 1 - removed], *sizes, *x.shape[x.ndim + axis + 1 :]])

    blocks = [move_axis(resized(x, 1, x.shape[axis] // size, size), x.ndim + axis, 0) for x in cut.values()]
    (y,) = control.scan(lambda *parts: [body(operands | dict(zip(cut, parts, strict=True)))], [], blocks)
    return resized(move_axis(y, 0, y.ndim + axis - 1), 2, y.shape[0] * size)
