"""Keeps a custom gradient that scales each element, and makes any other refuse the backward pass."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

import torch

from bridge._builder import Block, T, Value
from bridge._builder.graph import scope
from bridge._builder.graph.constants import is_zero, literal
from bridge._builder.operations.gradients import may_have_gradient, with_slopes
from bridge._builder.programs.program import Rewriter
from bridge._builder.recorder.record import rerouted
from bridge._errors import Unsupported
from bridge._runtime import gradients
from bridge.frontends.tf.graph import Gradient, Node
from bridge.frontends.tf.variables import Variable

if TYPE_CHECKING:
    from bridge.frontends.tf.translator import Translator

_Slopes = list[tuple[Value, Value]]


def applied(
    node: Node,
    inputs: Sequence[Any],
    results: Sequence[Any],
    ports: Collection[int],
    translator: "Translator",
) -> Sequence[Any]:
    """The node's results, with the gradient that it names."""
    gradient: Any = node.gradient
    tensors = [translator.store.read(x) if isinstance(x, Variable) else x for x in inputs]
    sources = {i: x for i, x in enumerate(tensors) if isinstance(x, Value) and may_have_gradient(x)}

    def routed(y: Any, port: int) -> Any:
        if not (sources and isinstance(y, Value) and (y.dtype.is_floating_point or y.dtype.is_complex)):
            return y
        try:
            return with_slopes(y, *_slopes(gradient, inputs, sources, results, port, translator))
        except Unsupported as error:
            message = f"no gradient can pass {node.name!r}: its custom gradient {gradient.name!r} {error}"
            return rerouted(gradients.refuse, y, list(dict.fromkeys(sources.values())), message)

    return [routed(y, port) if port in ports else y for port, y in enumerate(results)]


def _slopes(
    gradient: Gradient,
    inputs: Sequence[Any],
    sources: dict[int, Value],
    results: Sequence[Any],
    port: int,
    translator: "Translator",
) -> _Slopes:
    """Each input that gets a gradient from one result, with the factor."""
    y, graph = results[port], gradient.graph
    if any(x.dtype != y.dtype or x.dtype.is_complex for x in sources.values()):
        raise Unsupported("is between tensors of different types, or complex ones")
    if gradient.name == "Identity":  # straight through
        return [(x, literal(1, y.dtype)) for i, x in sources.items() if i == 0]
    if graph is None:
        raise Unsupported("is not stored in the model, or cannot be traced")
    count = len(graph.params) - gradient.captures
    if graph.writes or not port < count <= len(results) or len(graph.results) != len(gradient.targets):
        raise Unsupported("changes variables, or does not fit the node")
    wanted = [i for i, target in enumerate(gradient.targets) if target in sources]
    with scope.nested_scope():
        given = [Value(x.type) if isinstance(x, Value) else None for x in results[:count]]
        values = translator.values(graph, [*given, *inputs[len(inputs) - gradient.captures :]], wanted)
        if None in (found := [values.get(graph.results[i]) for i in wanted]):
            raise Unsupported("cannot be converted")
        block = Block([x for x in given if x is not None], found)  # type: ignore[arg-type]
    _check_scaling(block)
    rewriter = Rewriter()
    rewriter.replaced.update({x: x for x in block.captures})
    factors = rewriter.inline(block, [literal(int(x is given[port]), x.dtype) for x in block.params])
    targets = [sources[gradient.targets[i]] for i in wanted]
    return [
        (x, slope if None in (x.dims, y.dims) or x.dims == y.dims else T.broadcast_to(slope, x.shape))
        for x, slope in zip(targets, factors, strict=True)
        if not _is_nothing(slope)
    ]


def _is_nothing(x: Value) -> bool:
    return is_zero(x) and not may_have_gradient(x)


def _check_scaling(block: Block) -> None:
    """Each result must be a sum of the params, each times something that does not depend on them."""
    scaled: set[Any] = set(block.params)

    def is_term(x: Any) -> bool:
        return x in scaled or _is_nothing(x)

    for node in (node for node in block.nodes if not scaled.isdisjoint(node.inputs)):
        if node.op is torch.mul:
            fits = not scaled.issuperset(node.args)
        elif node.op is torch.div:
            fits = node.args[1] not in scaled and not any(node.kwargs.values())
        else:
            fits = node.op in (torch.neg, torch.add, torch.sub, torch.where) and all(
                map(is_term, node.args[-2:])
            )
        if not fits:
            raise Unsupported("does more than scale each element")
        scaled.add(node)
    if not all(map(is_term, block.results)):
        raise Unsupported("does not depend on the gradient that it is given")
