"""The table of decompositions, and the two ways in which a back end uses it."""

from collections.abc import Callable
from typing import Any

from bridge._builder.graph import scope
from bridge._builder.graph.nodes import Node, Results
from bridge._builder.programs.program import Program, Rewriter, rewrite
from bridge._builder.vocabulary import CORE
from bridge._builder.vocabulary.rules import registrar
from bridge._errors import BridgeError, Unsupported

# A decomposition takes its call's arguments in canonical form, and records the same result in simpler calls.
# It returns None for a form that it cannot simplify.
DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {}
decomposes = registrar(DECOMPOSITIONS)
_MOST_ROUNDS = 32  # a decomposition that leads back to its own call would go on for ever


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

    changed = False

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

    for _ in range(_MOST_ROUNDS):
        changed = False
        program = program if all(map(is_wanted, program.body.walk())) else rewrite(program, rule)
        if not changed:
            break
    for node in program.body.walk():
        if node.op not in CORE and not is_wanted(node):
            raise BridgeError(f"cannot lower {node.op_name} at {node.label!r}: it has no decomposition")
    return program
