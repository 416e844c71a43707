"""Stops loops from stacking rows that nothing reads. Such rows need not even share a shape."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from bridge._builder import Value
from bridge._builder.operations import control
from bridge._builder.programs.program import Program, Rewriter, rewrite
from bridge._runtime.control_flow import Scan, While


def without_unread_stacks(program: Program) -> Program:
    while True:  # an inner loop's stack may have been read only for the outer one's
        live = set(program.body.walk())
        loops = (node for node in live if node.op in (Scan, While))
        if not (unread := {x for node in loops for x in _stacks(node) if x not in live}):
            return program
        program = rewrite(program, partial(_pruned, unread))


def _stacks(loop: Any) -> Sequence[Value]:
    return loop.values[len(loop.args[1 if loop.op is Scan else 2]) :]


def _pruned(unread: set[Value], rewriter: Rewriter, node: Any) -> dict[int, Value] | None:
    if node.op not in (Scan, While):
        return None
    kept, skip = [i for i, x in enumerate(node.values) if x not in unread], int(node.op is While)

    def body(*params: Value) -> list[Value]:
        results = rewriter.inline(node.args[0], params)
        return [*results[:skip], *(results[skip + i] for i in kept)]

    loop: Any = control.scan if node.op is Scan else control.loop
    return dict(zip(kept, loop(body, *rewriter.new(node.args[1:])), strict=True))
