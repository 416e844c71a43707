"""Keeps the assignments that can change a graph's results in a later call, and drops the rest."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from bridge.frontends.tf.graph import Node, Nodes, Ref, origin

_PASS_HANDLES = (
    "Enter",
    "RefEnter",
    "Switch",
    "RefSwitch",
    "RefIdentity",
    "Assign",
    "AssignAdd",
    "AssignSub",
)


def relevant(
    nodes: Nodes, results: Sequence[Ref], inputs: Collection[Ref], variables: Collection[str]
) -> list[str]:
    """The nodes that write a variable which the results, or other such nodes, depend on."""
    writers: dict[str | None, list[Node]] = defaultdict(list)
    for writer in (node for node in nodes.values() if node.writes):
        for name in _written(writer, nodes, variables):
            writers[name].append(writer)
    pending = [*results, *(Ref(node.name) for node in writers.pop(None, ()))]
    reached: set[Ref] = set(inputs)
    found: dict[str, None] = {}
    while pending:
        if (ref := pending.pop()) in reached or (ref.node not in nodes and ref.node not in writers):
            continue
        reached.add(ref)
        pending += (Ref(node.name) for node in writers.pop(ref.node, ()))
        if (node := nodes.get(ref.node)) and (node.op == "IdentityN" or node.name not in found):
            found[node.name] = None
            pending += node.inputs[ref.port : ref.port + 1] if node.op == "IdentityN" else node.inputs
    return [name for name in found if nodes[name].writes]


def only(nodes: Nodes, kept: Collection[str]) -> Nodes:
    """Any other write becomes a node that does nothing, in the same place in the order."""
    return {
        name: Node(name, "NoOp", node.inputs, node.after) if node.writes and name not in kept else node
        for name, node in nodes.items()
    }


def _written(node: Node, nodes: Nodes, variables: Collection[str]) -> Iterable[str | None]:
    """None stands for a variable that cannot be told."""
    sources = {_source(ref, nodes) for ref in (node.inputs if node.bodies else node.inputs[:1])}
    return [name for name in sources if name in variables] or [None]


def _source(ref: Ref, nodes: Nodes) -> str:
    for _ in range(len(nodes)):
        node = nodes.get((ref := origin(nodes, ref)).node)
        if node is None or node.op not in _PASS_HANDLES or not node.inputs:
            break
        ref = node.inputs[0]
    return ref.node
