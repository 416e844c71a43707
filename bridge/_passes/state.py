"""Applies the `state=` option to a program as a frontend leaves it."""

from collections.abc import Iterable
from dataclasses import replace

from bridge._builder import Block, Node, T, Value
from bridge._builder.graph import scope
from bridge._builder.graph.constants import literal
from bridge._builder.graph.nodes import Type
from bridge._builder.programs.names import Namer
from bridge._builder.programs.program import Program, Rewriter, placeholder


def with_state_mode(program: Program, mode: str) -> Program:
    """Also drops state that cannot reach an output, and makes the names of the rest unique."""
    if not program.state:
        return program
    signature = program.signature
    kept = set() if mode == "reset" else _live_state(program)
    taken = [*(port.name for port in signature.inputs), *signature.outputs]
    names = Namer([*taken, *(name.removesuffix("_next") for name in taken)])
    with scope.program_scope():
        rewriter = Rewriter()
        params = [placeholder(port) for port in signature.inputs]
        rewriter.replaced.update(zip(program.inputs, params, strict=True))
        arguments, slots = list(params), []
        for i, slot in enumerate(program.state):
            shape = rewriter.new(slot.shape)
            if i in kept:
                slots.append(replace(slot, name=names.unique(slot.name), shape=shape))
                params.append(Value(Type(slot.initial.dtype, shape)))
            arguments.append(params[-1] if i in kept else T.broadcast_to(literal(slot.initial.tensor), shape))
        results = rewriter.inline(program.body, arguments)
        count = len(signature.outputs)
        body = Block(params, [*results[:count], *(results[count + i] for i in sorted(kept))])
    return replace(program, body=body, state=tuple(slots), keeps_state=mode == "keep")


def _live_state(program: Program) -> set[int]:
    index = {param: i for i, param in enumerate(program.body.params[len(program.inputs) :])}
    following = program.body.results[len(program.outputs) :]
    reached: set[Node] = set()
    pending: list[Node] = list(program.outputs)
    while pending:
        if (node := pending.pop()) not in reached:
            reached.add(node)
            more: Iterable[Node] = [following[index[node]]] if node in index else node.inputs
            pending += more
    return {i for param, i in index.items() if param in reached}
