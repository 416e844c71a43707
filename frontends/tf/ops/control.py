"""Branches and loops, and the nodes that only pass values on."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

from bridge._builder import Constant, T, Value
from bridge._builder.graph.constants import literal
from bridge._builder.operations import control
from bridge._builder.operations.indexing import require_all
from bridge._builder.operations.tensors import require
from bridge._errors import Unsupported
from bridge.frontends.tf.graph import Graph, Node, origin
from bridge.frontends.tf.lists import TensorList
from bridge.frontends.tf.loops import Loop, as_condition
from bridge.frontends.tf.ops.table import op, refuse

if TYPE_CHECKING:
    from bridge.frontends.tf.translator import Translator
else:
    Translator = Any


@op
def Identity(x: Any) -> Any:
    # A TF1 variable passes unread: the copy shares its memory, and sees later writes.
    return x


@op.also("RefIdentity", "Print", "NoOp", "PrintV2")
def IdentityN(*xs: Any, _node: Node) -> Sequence[Any]:
    return xs


def _failure(what: str, node: Node) -> str:
    return f"{what} at {node.name!r}" + (f": {message!r}" if (message := node.attr("message")) else "")


@op
def Assert(condition: Value, *data: Any, _node: Node) -> Sequence[Value]:
    require(condition, _failure("an assertion fails", _node))
    return ()


@op.also("CheckNumericsV2")
def CheckNumerics(x: Value, *, _node: Node) -> Value:
    require_all(~(T.isnan(x) | T.isinf(x)), _failure("there is a NaN or an infinity", _node))
    return x


@op.also("StatelessWhile")
def While(*initial: Any, _node: Node, _ports: Collection[int], _translator: Translator) -> Sequence[Any]:
    return Loop(_translator, _node, initial, _ports).results()


@op.also("StatelessIf")
def If(condition: Value, *inputs: Any, _node: Node, _ports: Collection[int], _translator: Translator) -> Any:
    if not _ports and (assertion := _guarded_assertion(_node, condition, inputs)):
        return Assert(condition, _node=assertion)
    return _choose([as_condition(condition)], inputs, _node, _ports, _translator)


def _guarded_assertion(node: Node, condition: Value, inputs: Sequence[Any]) -> Node | None:
    """`tf.Assert` puts itself in a branch that is taken only when it fails."""
    then, otherwise = node.bodies
    checks = [inner for inner in otherwise.nodes.values() if inner.checks]
    if (
        node.writes
        or then.checks
        or [(check.op, bool(check.inputs)) for check in checks] != [("Assert", True)]
    ):
        return None
    tested = dict(zip(otherwise.params, inputs, strict=True)).get(
        origin(otherwise.nodes, checks[0].inputs[0])
    )
    return checks[0] if tested is condition else None


@op.also("StatelessCase")
def Case(index: Value, *inputs: Any, _node: Node, _ports: Collection[int], _translator: Translator) -> Any:
    conditions = [T.eq(index, i) for i in range(len(_node.bodies) - 1)]  # the last is the default
    return _choose(conditions, inputs, _node, _ports, _translator)


def _choose(
    conditions: Sequence[Value],
    inputs: Sequence[Any],
    node: Node,
    ports: Collection[int],
    translator: Translator,
) -> Sequence[Any]:
    """Runs the body of the first condition that holds, or else the last body."""
    ports = sorted(port for port in ports if port < len(node.bodies[0].results))
    if all(isinstance(condition, Constant) for condition in conditions):
        chosen = next((i for i, condition in enumerate(conditions) if control.is_true(condition)), -1)
        return translator.run(node.bodies[chosen], inputs, ports)
    store, lists = translator.store, {}
    done = [literal(True)] * (node.checks and not ports)  # a branch without a result in use would be dropped

    def traced(body: Graph) -> Sequence[Value]:
        with store.restored():
            results = translator.run(body, inputs, ports)
            values = {port: translator.as_carried(results[port]) for port in ports}
            lists.update({port: x for port, x in values.items() if isinstance(x, TensorList)})
            tensors = [x.stacked() if isinstance(x, TensorList) else x for x in values.values()]
            return [*tensors, *(store.values() if node.writes else ()), *done]

    def among(first: int, end: int) -> Sequence[Value]:
        if end - first == 1:
            return traced(node.bodies[first])
        middle = (first + end) // 2  # halving keeps a Case with many bodies shallow
        early = conditions[first]
        for condition in conditions[first + 1 : middle]:
            early |= condition
        return control.branch(early, lambda: among(first, middle), lambda: among(middle, end))

    tensors = among(0, len(node.bodies))
    if done:
        *tensors, ran = tensors
        require(ran, f"{node.name!r} has run")
    store.replace(tensors[len(ports) :])
    by_port = {
        port: lists[port].holding(x) if port in lists else x for port, x in zip(ports, tensors, strict=False)
    }
    return [by_port.get(port) for port in range(len(node.bodies[0].results))]


@op.also("RefSwitch")
def Switch(x: Any, condition: Value) -> Sequence[Any]:
    """Without its Merge, the condition must be a constant."""
    if not isinstance(condition, Constant):
        raise Unsupported("it is inside a conditional or loop that the inputs and outputs cut through")
    return [None, x] if control.is_true(condition) else [x, None]


@op.also("RefMerge")
def Merge(x: Any, *others: Any, _node: Node) -> Sequence[Any]:
    if others:
        raise Unsupported("its inputs are not the two sides of one condition")
    return [x]


_FRAME_OPS = ("Enter", "Exit", "NextIteration", "LoopCond", "RefEnter", "RefExit", "RefNextIteration")
refuse("it is inside a loop that the inputs and outputs cut through", *_FRAME_OPS)
refuse("it names no function", "PartitionedCall", "StatefulPartitionedCall")
refuse("the outputs need it, and it is not among the inputs", "Placeholder", "PlaceholderV2")


@op
def PlaceholderWithDefault(x: Value, *, _node: Node) -> Value:
    return x


@op
def Const(*, _node: Node, _translator: Translator) -> Value:
    return _translator.constants.value(_node)
