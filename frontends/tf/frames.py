"""Turns TF1's control flow, which is wired from single nodes, into While and If nodes with bodies.

A loop is Enter, Merge, Switch, NextIteration and Exit around one LoopCond. A conditional is a Switch on
each way in and a Merge on each way out. What fits neither is left, and refused if it is needed.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from bridge._builder.graph import limits
from bridge._errors import BridgeError
from bridge.frontends.tf.graph import Graph, Node, Nodes, Ref, in_order, origin

_Sides = tuple[tuple[Ref, int], ...]  # each predicate that a tensor is under, and its value there


def structured(nodes: Nodes, params: Sequence[Ref], results: Sequence[Ref]) -> Graph:
    return _Loops(nodes).graph(params, results)


def _is(node: Node | None, op: str, inputs: int = 1) -> bool:
    return node is not None and node.op.removeprefix("Ref") == op and len(node.inputs) >= inputs


def _before(node: Node) -> list[str]:
    return [*(ref.node for ref in node.inputs), *node.after]


class _Loops:
    def __init__(self, nodes: Nodes) -> None:
        self.nodes, self.position = dict(nodes), {name: i for i, name in enumerate(nodes)}
        self.readers: dict[str, list[Node]] = defaultdict(list)
        for node in nodes.values():
            for name in dict.fromkeys(ref.node for ref in node.inputs):
                self.readers[name].append(node)
        self.in_bodies: set[str] = set()
        self.loop_of: dict[str, Node] = {}  # by Exit, the LoopCond that is yet to be replaced
        for condition in (node for node in nodes.values() if _is(node, "LoopCond")):
            for switch in self.readers[condition.name]:
                self.loop_of |= {node.name: condition for node in self._read_by(switch, "Exit")}

    def _read_by(self, node: Node, op: str) -> list[Node]:
        return [reader for reader in self.readers[node.name] if _is(reader, op)]

    def graph(self, params: Sequence[Ref], results: Sequence[Ref]) -> Graph:
        nodes = self.nodes
        if self.loop_of:
            roots = [ref.node for ref in results]
            self._region(roots, depth=0)
            acting = (name for name, node in nodes.items() if node.writes or node.checks)
            roots += [name for name in acting if name not in self.in_bodies]
            nodes = self._region(roots, depth=0)[0]
        return _with_conditionals(nodes, params, results)

    def _region(self, roots: Iterable[str], depth: int) -> tuple[Nodes, list[Node]]:
        """The nodes of one frame that `roots` wait for, and the Enters and loop Merges where it starts."""
        pending, found, edge = list(roots), set(), {}
        while pending:
            if (name := pending.pop()) in found or name not in self.nodes:
                continue
            if name in self.loop_of:
                self._replace(self.loop_of[name], depth + 1)
            node = self.nodes[name]
            if depth and (_is(node, "Enter") or self._is_loop_merge(node)):
                edge[name] = node
            else:
                found.add(name)
                pending += _before(node)
        return {name: self.nodes[name] for name in sorted(found, key=self.position.__getitem__)}, [
            *edge.values()
        ]

    def _is_loop_merge(self, node: Node) -> bool:
        ends = [self.nodes.get(ref.node) for ref in node.inputs]
        fits = _is(node, "Merge") and len(ends) == 2
        return fits and all(any(_is(end, op) for end in ends) for op in ("Enter", "NextIteration"))

    def _replace(self, condition: Node, depth: int) -> None:
        limits.check_depth(depth)
        switches = self._read_by(condition, "Switch")
        exits = {node.name: switch for switch in switches for node in self._read_by(switch, "Exit")}
        for name in exits:
            self.loop_of.pop(name, None)
        for switch in switches:
            self.nodes[switch.name] = Node(switch.name, "IdentityN", [switch.inputs[0]] * 2)
        # A value that only the condition reads may have lost its Switch when the graph was pruned.
        test, test_edge = self._region([condition.inputs[0].node], depth)
        merged = [self.nodes.get(switch.inputs[0].node) for switch in switches]
        merges = [node for node in dict.fromkeys([*merged, *test_edge]) if node and self._is_loop_merge(node)]
        if not set(merged) <= set(merges):
            raise BridgeError(f"the loop around {condition.name!r} is not complete")
        ends = [
            sorted((self.nodes[ref.node] for ref in m.inputs), key=lambda n: _is(n, "Enter")) for m in merges
        ]
        step, step_edge = self._region([name for last, _ in ends for name in _before(last)], depth)
        self.in_bodies.update(test, step)
        invariants = [node for node in dict.fromkeys([*test_edge, *step_edge]) if _is(node, "Enter")]
        params = [Ref(node.name) for node in (*merges, *invariants)]
        following = [*(last.inputs[0] for last, _ in ends), *params[len(merges) :]]
        enters = [*(enter for _, enter in ends), *invariants]
        bodies = [
            _with_conditionals(test, params, condition.inputs[:1]),
            _with_conditionals(step, params, following),
        ]
        inputs, after = [node.inputs[0] for node in enters], [name for node in enters for name in node.after]
        self.nodes[condition.name] = Node(condition.name, "While", inputs, after, bodies=bodies)
        ports = {merge.name: i for i, merge in enumerate(merges)}
        for name, switch in exits.items():
            self.nodes[name] = Node(name, "Identity", [Ref(condition.name, ports[switch.inputs[0].node])])


def _with_conditionals(nodes: Nodes, params: Sequence[Ref], results: Sequence[Ref]) -> Graph:
    nodes = in_order(nodes)
    if any(_is(node, "Merge") for node in nodes.values()):
        nodes = _Conditionals(nodes).replaced()
    return Graph(nodes, params, results)


class _Conditionals:
    def __init__(self, nodes: Nodes) -> None:
        self.nodes, self.position = dict(nodes), {name: i for i, name in enumerate(nodes)}
        self.sides: dict[str, _Sides] = {}
        self.enclosed: set[str] = set()  # writes and checks that now run in a branch, and only there
        self.merges: dict[int, list[Node]] = defaultdict(list)  # by depth
        for node in nodes.values():
            found = [*map(self._sides_of, node.inputs), *(self.sides.get(name, ()) for name in node.after)]
            sides = max(found, key=len, default=())
            limits.check_depth(len(sides))
            if _is(node, "Merge") and self._closes(node):
                self.merges[len(sides)].append(node)
                sides = sides[:-1]
            self.sides[node.name] = sides

    def _sides_of(self, ref: Ref) -> _Sides:
        node, sides = self.nodes.get(ref.node), self.sides.get(ref.node, ())
        return (*sides, (self._predicate(node), ref.port)) if node and _is(node, "Switch", 2) else sides

    def _predicate(self, switch: Node) -> Ref:
        return origin(self.nodes, switch.inputs[1])

    def _closes(self, merge: Node) -> bool:
        """Whether its inputs are the two sides of one predicate."""
        found = sorted(map(self._sides_of, merge.inputs))
        if len(found) != 2 or not found[0]:
            return False
        *outer, (predicate, _) = found[0]
        return found == [(*outer, (predicate, side)) for side in (0, 1)]

    def replaced(self) -> Nodes:
        for depth in sorted(self.merges, reverse=True):
            for merges in self._groups(self.merges[depth], depth):
                self._replace(merges, depth)
        return in_order({name: node for name, node in self.nodes.items() if name not in self.enclosed})

    def _groups(self, merges: list[Node], depth: int) -> Iterable[list[Node]]:
        """Merges that share work become one If. Those that share only a predicate may feed each other."""
        group_of = {merge: [merge] for merge in merges}
        owners: dict[str, Node] = {}
        for merge in merges:
            pending = _before(merge)
            while pending:
                if len(self.sides.get(name := pending.pop(), ())) < depth or self._is_pivot(name):
                    continue
                if name not in owners:
                    owners[name] = merge
                    pending += _before(self.nodes[name])
                elif (theirs := group_of[owners[name]]) is not (ours := group_of[merge]):
                    theirs += ours
                    group_of |= dict.fromkeys(ours, theirs)
        return {id(group): group for group in group_of.values()}.values()

    def _is_pivot(self, name: str) -> bool:
        node = self.nodes[name]
        return _is(node, "Identity") and not node.after and _is(self.nodes.get(node.inputs[0].node), "Switch")

    def _replace(self, merges: list[Node], depth: int) -> None:
        name, (predicate, _) = f"{merges[0].name}/(if)", self._sides_of(merges[0].inputs[0])[-1]
        pairs = [sorted(merge.inputs, key=self._sides_of, reverse=True) for merge in merges]
        results = [[pair[side] for pair in pairs] for side in (0, 1)]
        regions = [self._region(refs, depth) for refs in results]
        inside = [node for region in regions for node in region.values()]
        read = [*results[0], *results[1], *(ref for node in inside for ref in node.inputs)]
        params = [ref for ref in dict.fromkeys(read) if len(self.sides.get(ref.node, ())) < depth]
        switched = [ref for ref in params if len(self._sides_of(ref)) == depth]
        sources = {ref: self.nodes[ref.node].inputs[0] for ref in switched}
        waits = [*merges, *inside, *(self.nodes[ref.node] for ref in switched)]
        after = [other for node in waits for other in node.after if len(self.sides.get(other, ())) < depth]
        bodies = [
            Graph(in_order(region), params, refs) for region, refs in zip(regions, results, strict=True)
        ]
        inputs = [predicate, *(sources.get(ref, ref) for ref in params)]
        self.nodes[name] = Node(name, "If", inputs, after, bodies=bodies)
        self.sides[name], self.position[name] = self.sides[merges[0].name], self.position[merges[0].name]
        self.enclosed |= {node.name for node in inside if node.writes or node.checks}
        for port, merge in enumerate(merges):
            self.nodes[merge.name] = Node(merge.name, "Identity", [Ref(name, port)])

    def _region(self, results: Sequence[Ref], depth: int) -> Nodes:
        pending, found = [ref.node for ref in results], set()
        while pending:
            if (name := pending.pop()) not in found and len(self.sides.get(name, ())) >= depth:
                found.add(name)
                pending += _before(self.nodes[name])
        return {name: self.nodes[name] for name in sorted(found, key=self.position.__getitem__)}
