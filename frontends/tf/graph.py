"""A TensorFlow graph as plain data, and the parts of it that given results need."""

import heapq
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from bridge._errors import BridgeError
from bridge.frontends.tf import protos

WHILES = ("While", "StatelessWhile")  # their bodies are the condition and the step
BRANCHES = ("If", "StatelessIf", "Case", "StatelessCase")  # input 0 chooses a body for the others
CHECKS = ("Assert", "CheckNumerics", "CheckNumericsV2")  # they test their first input
MARK = "_bridge_training"  # our own attribute: see marks.py
_WRITES = re.compile(
    r"(Resource)?(Assign|StridedSliceAssign|(Sparse)?Apply|CountUpTo|Scatter(?!Nd(NonAliasingAdd)?$))"
)


class Ref(NamedTuple):
    """One output of a node."""

    node: str
    port: int = 0

    @classmethod
    def parse(cls, text: str) -> "Ref":
        name, _, port = text.rpartition(":")
        return cls(name, int(port)) if name and port.isdecimal() and len(port) < 10 else cls(text)

    def __str__(self) -> str:
        return f"{self.node}:{self.port}"


class Gradient(NamedTuple):
    """What a node has in place of its op's gradient."""

    name: str
    # Takes the gradient of each output, then the node's last `captures` inputs. None if it is not known.
    graph: "Graph | None" = None
    captures: int = 0
    targets: Sequence[int] = ()  # the input that each of its results is for


@dataclass(eq=False)
class Node:
    name: str
    op: str
    inputs: Sequence[Ref] = ()
    after: Sequence[str] = ()  # control inputs
    attrs: protos.Attrs = field(default_factory=dict)
    bodies: Sequence["Graph"] = ()
    gradient: Gradient | None = None

    def attr(self, name: str) -> Any:
        return protos.get(self.op, self.attrs, name)

    @cached_property
    def writes(self) -> bool:
        """Whether it changes a variable."""
        return bool(_WRITES.match(self.op)) or any(body.writes for body in self.bodies)

    @cached_property
    def checks(self) -> bool:
        """Whether it is there to stop a call."""
        return self.op in CHECKS or any(body.checks for body in self.bodies)

    @property
    def is_copy(self) -> bool:
        """Whether each output is the input of the same number, in training too."""
        return self.op in ("Identity", "IdentityN", "Print") and MARK not in self.attrs and not self.gradient


Nodes = dict[str, Node]


class Plan(NamedTuple):
    steps: Sequence[tuple[Node, Collection[int], Collection[int]]]  # each with the inputs and outputs in use
    params: frozenset[int]  # those in use


@dataclass(eq=False)
class Graph:
    """A function of `params`. `nodes` is in an order in which they can run."""

    nodes: Nodes
    params: Sequence[Ref]
    results: Sequence[Ref]

    def __post_init__(self) -> None:
        self._plans: dict[tuple[frozenset[int], bool], Plan] = {}

    @cached_property
    def writes(self) -> bool:
        return any(node.writes for node in self.nodes.values())

    @cached_property
    def checks(self) -> bool:
        return any(node.checks for node in self.nodes.values())

    @cached_property
    def size(self) -> int:
        return sum(1 + sum(body.size for body in node.bodies) for node in self.nodes.values())

    def plan(self, wanted: Iterable[int], checked: bool = True) -> Plan:
        """What must run for these results, for the variables to be written, and perhaps for the checks."""
        if (key := (frozenset(wanted), checked and self.checks)) not in self._plans:
            self._plans[key] = self._plan(*key)
        return self._plans[key]

    def _plan(self, wanted: Iterable[int], checked: bool) -> Plan:
        given, used, steps = set(self.params), {self.results[i] for i in wanted}, []
        ports: dict[str, set[int]] = defaultdict(set)
        for ref in used - given:
            ports[ref.node].add(ref.port)
        for node in reversed(self.nodes.values()):
            if node.name in ports or node.writes or (checked and node.checks):
                inputs = _inputs_in_use(node, ports[node.name])
                steps.append((node, inputs, ports[node.name]))
                for ref in (node.inputs[i] for i in inputs):
                    used.add(ref)
                    if ref not in given:
                        ports[ref.node].add(ref.port)
        return Plan(steps[::-1], frozenset(i for i, ref in enumerate(self.params) if ref in used))


def _inputs_in_use(node: Node, outputs: Collection[int]) -> Collection[int]:
    positions: Iterable[int] = range(len(node.inputs))
    if node.op in WHILES:
        positions = _carried_in_use(node.bodies[0], node.bodies[1], outputs)
    elif node.op in BRANCHES:
        plans = (body.plan(i for i in outputs if i < len(body.results)) for body in node.bodies)
        positions = {0, *(i + 1 for plan in plans for i in plan.params)}
    elif node.op in CHECKS:
        positions = [0]
    elif node.is_copy:
        positions = outputs
    return sorted(i for i in positions if i < len(node.inputs))


def _carried_in_use(condition: Graph, body: Graph, outputs: Iterable[int]) -> frozenset[int]:
    live = condition.plan([0]).params | {i for i in outputs if i < len(body.results)}
    while not (more := body.plan(live).params) <= live:
        live |= more
    return live


def origin(nodes: Mapping[str, Node], ref: Ref) -> Ref:
    """The tensor that `ref` is a plain copy of."""
    for _ in range(len(nodes)):  # a damaged file may go round in a circle
        node = nodes.get(ref.node)
        if node is None or not node.is_copy or ref.port >= len(node.inputs):
            break
        ref = node.inputs[ref.port]
    return ref


def reachable(
    nodes: Mapping[str, Node], results: Iterable[Ref], given: Iterable[Ref] = (), targets: Iterable[str] = ()
) -> Nodes:
    """The nodes that `results` and `targets` wait for, short of the `given` tensors, in their old order."""
    given = set(given)
    fed = {ref.node for ref in given}
    pending, found = [*(ref.node for ref in results if ref not in given), *targets], set()
    while pending:
        if (name := pending.pop()) not in found and name in nodes:
            found.add(name)
            pending += (ref.node for ref in nodes[name].inputs if ref not in given)
            pending += (other for other in nodes[name].after if other not in fed)
    return {name: node for name, node in nodes.items() if name in found}


def in_order(nodes: Nodes) -> Nodes:
    """Each node after those it waits for, and otherwise as the source has them."""
    listed = list(nodes.values())
    waiting, followers = [], defaultdict(list)
    for i, node in enumerate(listed):
        before = {name for name in (*(ref.node for ref in node.inputs), *node.after) if name in nodes}
        waiting.append(len(before))
        for name in before:
            followers[name].append(i)
    ready, ordered = [i for i, count in enumerate(waiting) if not count], {}
    while ready:
        node = listed[heapq.heappop(ready)]
        ordered[node.name] = node
        for i in followers[node.name]:
            waiting[i] -= 1
            if not waiting[i]:
                heapq.heappush(ready, i)
    if len(ordered) < len(nodes):
        stuck = next(name for name in nodes if name not in ordered)
        raise BridgeError(f"the graph has a cycle that is not a loop, at or before node {stuck!r}")
    return ordered
