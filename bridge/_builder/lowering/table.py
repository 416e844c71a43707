"""The table of decompositions, and the two ways in which a back end uses it."""

from collections.abc import Callable
from typing import Any

import torch

from bridge._builder.graph import scope
from bridge._builder.graph.nodes import Node, Results, nodes_in
from bridge._builder.programs.program import Program, Rewriter, rewrite
from bridge._builder.recorder.record import computed_in
from bridge._builder.vocabulary import CORE
from bridge._builder.vocabulary.rules import registrar
from bridge._errors import BridgeError, Unsupported

# A decomposition takes its call's arguments in canonical form, and records the same result in simpler calls.
# It returns None for a form that it cannot simplify.
DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {}
decomposes = registrar(DECOMPOSITIONS)

_NARROW = (torch.bool, torch.int8, torch.uint8, torch.int16)


def decomposed(op: Any, *args: Any, **kwargs: Any) -> Any:
    """The call's result in simpler calls, or None."""
    return DECOMPOSITIONS[op](*args, **kwargs) if op in DECOMPOSITIONS else None


def lowered(program: Program, accepts: Callable[[Node], bool] = lambda node: False) -> Program:
    """`program` in nodes that the back end `accepts`, and in the simplest forms of the calls in `CORE`.

    Like a writer, it takes a program for inference, with complex values as real pairs.
    """

    def is_wanted(node: Node) -> bool:
        with scope.program_scope():  # what `accepts` records is thrown away
            return isinstance(node.args[0], Results) or accepts(node)

    def rule(rewriter: Rewriter, node: Node) -> Any:
        nonlocal changed
        if node.op not in DECOMPOSITIONS or is_wanted(node):
            return None
        try:
            result = decomposed(node.op, *rewriter.new(node.args), **rewriter.new(node.kwargs))
        except Unsupported as error:
            raise BridgeError(f"cannot lower {node.op_name} at {node.label!r}: {error}") from error
        changed |= result is not None
        return result

    changed = True
    while changed and not all(map(is_wanted, program.body.walk())):
        changed = False
        program = rewrite(program, rule)
    for node in program.body.walk():
        if node.op not in CORE and not is_wanted(node):
            raise BridgeError(f"cannot lower {node.op_name} at {node.label!r}: it has no decomposition")
    return program


def widened(rule: Callable[..., Any]) -> Callable[..., Any]:
    """A writer's rule that computes narrow integers as int32, since runtimes have few kernels for them."""

    def run(w: Any, *args: Any, **kwargs: Any) -> Any:
        operand: Any = next(iter(nodes_in(args[w.node.op is torch.where :])))
        if operand.dtype in _NARROW:
            return computed_in(torch.int32, w.node.op, args, kwargs)
        return rule(w, *args, **kwargs)

    return run
