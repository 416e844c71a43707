"""Finds where two traces of one model compute different things."""

from collections.abc import Iterable, Sequence
from typing import Any

from bridge.frontends.request import Request
from bridge.frontends.tf import writes
from bridge.frontends.tf.graph import Graph, Node, Nodes, Ref, in_order, reachable
from bridge.frontends.tf.model import Model

_IDLE = ("seed", "seed2", "f", "cond", "body", "then_branch", "else_branch", "branches", "output_shapes")


def first(model: Model, other: Model, request: Request) -> str | None:
    """The name of a node of `model` at which the requested part begins to differ, if it does."""
    numbers: dict[Any, int] = {}
    expected = _Part(other, request, numbers)
    known = len(numbers)
    part = _Part(model, request, numbers)
    if part.meaning == expected.meaning:
        return None
    new = (node for node in part.nodes.values() if part.made.get(node.name, 0) >= known)
    return next((node.name for node in new if node.inputs), "")


class _Part:
    """Numbers each tensor by how it is computed, so that names and copies do not count."""

    def __init__(self, model: Model, request: Request, numbers: dict[Any, int]) -> None:
        self._numbers = numbers
        named = {**model.aliases, **(model.outputs or {}), **(model.inputs or {})}
        is_by_layer = all(name in named for name in request.outputs or ())
        wanted = request.outputs if request.outputs and is_by_layer else model.outputs or ()
        results = [named[name] for name in wanted]
        given = {ref: name for name, ref in (model.inputs or {}).items()}
        given |= {named[name]: name for name in request.inputs or () if name in named}
        writers = writes.relevant(model.nodes, results, given, model.variables)
        given |= {Ref(node): variable.name for node, variable in model.variables.items()}
        self.nodes = in_order(reachable(model.nodes, results, given, writers))
        self.meaning, self.made = self._meaning(self.nodes, given, results, writers)

    def _meaning(
        self, nodes: Nodes, given: dict[Ref, Any], results: Sequence[Ref], writers: Iterable[str]
    ) -> tuple[Any, dict[str, int]]:
        values = dict(given)
        made: dict[str, int] = {}

        def value(ref: Ref) -> Any:
            return values[ref] if ref in values else (made.get(ref.node), ref.port)

        for name, node in nodes.items():
            inputs = tuple(map(value, node.inputs))
            if node.op in ("Identity", "IdentityN"):
                values.update(
                    (Ref(name, port), x) for port, x in enumerate(inputs) if Ref(name, port) not in given
                )
            else:
                key = node.op, inputs, _attributes(node), tuple(map(self._body, node.bodies))
                made[name] = self._numbers.setdefault(key, len(self._numbers))
        return (tuple(map(value, results)), tuple(sorted(made[name] for name in writers))), made

    def _body(self, body: Graph) -> Any:
        writers = [name for name, node in body.nodes.items() if node.writes]
        return self._meaning(
            body.nodes, {ref: i for i, ref in enumerate(body.params)}, body.results, writers
        )[0]


def _attributes(node: Node) -> tuple[Any, ...]:
    keys = sorted(key for key in node.attrs if key[0] != "_" and key not in _IDLE)
    return tuple((key, node.attrs[key].SerializeToString(deterministic=True)) for key in keys)
