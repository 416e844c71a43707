"""Walks over a program's nodes, without recursion: an unrolled model is thousands of nodes deep."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any

from bridge._builder import Block, Node, Value
from bridge._builder.graph import scope
from bridge._builder.programs.program import Program, Rewriter, rewrite
from bridge._runtime.control_flow import While

Inputs = Callable[[Node], Iterable[Node]]
Users = dict[Node, list[Node]]


def is_local(node: Node) -> bool:
    """Whether `node` belongs to the block being matched. A match does not look into outer blocks."""
    return node.scope is scope.current.get()


def in_order(targets: Iterable[Node], inputs: Inputs, known: Container[Node] = ()) -> Iterator[Node]:
    """`targets` and all that they need, short of what is `known`, with each node after its inputs."""
    seen: set[Node] = set()
    pending = [(node, False) for node in reversed(list(targets))]
    while pending:
        node, ready = pending.pop()
        if ready:
            yield node
        elif node not in seen and node not in known:
            seen.add(node)
            pending.append((node, True))
            pending += [(needed, False) for needed in reversed(list(inputs(node)))]


def behind(x: Value, ops: Container[Any]) -> Value:
    """The first operand of these calls, as far back as they go."""
    while x.op in ops and isinstance(x.args[0], Value):
        x = x.args[0]
    return x


def carried_by(loop: Node) -> tuple[dict[Value, Value], dict[Value, Value]]:
    """The first value and the next one of each param that a Scan or a While carries."""
    body, is_while = loop.args[0], loop.op is While
    initial = dict(zip(body.params, loop.args[1 + is_while], strict=False))
    return initial, dict(zip(initial, body.results[is_while:], strict=False))


def rebuilt(program: Program, builds: Mapping[Node, Callable[[Rewriter], Any]]) -> Program:
    return rewrite(program, lambda rewriter, node: builds[node](rewriter) if node in builds else None)


def local_inputs(node: Node) -> list[Node]:
    return node.inputs if is_local(node) else []


def blocks_of(program: Program) -> list[Block]:
    inner = (arg for node in program.body.walk() for arg in node.args if isinstance(arg, Block))
    return [program.body, *inner]


def effects(block: Block) -> list[Node]:
    """The block's assertions, which no result depends on."""
    return [node for node in block.nodes if type(node) is Node]


def users_of(nodes: Iterable[Node], results: Iterable[Node], inputs: Inputs) -> Users:
    """Who reads each node. A result is read by a node that has no op."""
    users: Users = defaultdict(list)
    for node in nodes:
        for operand in dict.fromkeys(inputs(node)):
            users[operand].append(node)
    outside = Node()
    for result in results:
        users[result].append(outside)
    return users


def depends_on(nodes: Iterable[Node], source: Node) -> bool:
    return source in in_order(nodes, lambda node: node.inputs if node.serial > source.serial else ())
