"""What matching hands to rewriting: the nodes to replace, and a rewriter that can reorder the rest."""

import operator
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, NamedTuple

from bridge._builder import Block, Node, Value
from bridge._builder.programs.program import Rewriter
from bridge._passes.recognition.graph import effects, in_order
from bridge._passes.recognition.steps import Step
from bridge._passes.recognition.tidying import tidied


class Replacement(NamedTuple):
    needs: Sequence[Node]  # the old nodes that `build` reads, in place of the node's inputs
    build: Callable[["PlannedRewriter"], Any]


class Plan(dict[Node, Replacement]):
    def __init__(self) -> None:
        self.steps: list[Step] = []  # those that its calls stand for

    def needs(self, node: Node) -> Sequence[Node]:
        return self[node].needs if node in self else node.inputs


class PlannedRewriter(Rewriter):
    """Records only what the results need, in the old order except where a replacement needs a later node.

    An unrolled layer's first output needs its last input.
    """

    def __init__(self, plan: Plan) -> None:
        super().__init__(lambda _, node: plan[node].build(self) if node in plan else tidied(self, node))
        self.plan = plan

    def inline(self, block: Block, arguments: Sequence[Value]) -> Sequence[Value]:
        self.replaced.update(zip(block.params, arguments, strict=True))
        self.record(block, [*effects(block), *block.results], set(block.params))
        return self.new(block.results)

    def record(self, block: Block, targets: Iterable[Node], known: Container[Node]) -> None:
        def local(nodes: Iterable[Node]) -> list[Node]:
            return [node for node in nodes if node.scope is block.scope]

        def needs(node: Node) -> list[Node]:
            return local(self.plan.needs(node))

        live = sorted(in_order(local(targets), needs, known), key=operator.attrgetter("serial"))
        for node in in_order(live, needs, known):
            self.record_one(node)

    def record_one(self, node: Node) -> None:
        self.replaced[node] = self._visit(node)
