"""Gives a module the graph that the first release made of its source, for a `state_dict` from then.

`_runtime/former.py` loads it. Where that release stored other tensors, this is the one place that says how.
"""

from functools import cache, partial
from typing import Any

from bridge._builder import Constant, Kind, Node, Value, call, vocabulary
from bridge._builder.graph.constants import plain
from bridge._builder.programs import ties
from bridge._builder.programs.emit import to_module
from bridge._builder.programs.program import Program, Rewriter
from bridge._runtime.former import layout, without_weights
from bridge._runtime.module import ConvertedModule
from bridge._runtime.quantization import fake_quantize_range


def may_differ(source: Program, converted: Program) -> bool:
    weights = converted.body.captures
    return any(map(_has_changed, source.body.walk())) or ties.stored(weights) != ties.formerly_stored(weights)


def _has_changed(node: Node) -> bool:
    return node.op in vocabulary.REROUTING or node.op is fake_quantize_range


def as_formerly_read(program: Program) -> Program:
    """No gradient is stopped or rerouted, no range is learned, and a weight is rounded once and for all."""

    @cache
    def fixed(x: Any) -> Value:
        is_weight = isinstance(x, Constant) and x.kind >= Kind.FROZEN
        return Constant(x.tensor, x.name, Kind.STORED) if is_weight else x

    @cache
    def rounded(weight: Constant, *grid: Constant, **options: Any) -> Constant:
        if weight.view and not any(part.dims for part in grid):  # its other views must share the result
            op, (base, *rest) = weight.view
            return call(op, rounded(base, *grid, **options), *rest)
        tensor = fake_quantize_range(weight.tensor, *(part.tensor for part in grid), **options)
        result = Constant(tensor, weight.name, weight.kind)
        result.origin = Node(fake_quantize_range, (weight, *grid), options)
        return result

    def rule(rewriter: Rewriter, node: Node) -> Any:
        if not _has_changed(node):
            return plain(rewriter.copy(node))
        x, *grid = rewriter.new(node.args)
        if node.op in vocabulary.REROUTING:
            return x
        is_constant = all(isinstance(part, Constant) for part in (x, *grid))
        return (rounded if is_constant else partial(call, node.op))(x, *map(fixed, grid), **node.kwargs)

    rewriter = Rewriter(rule)
    rewriter.replaced.update({x: plain(x) for x in program.body.captures})
    return rewriter.program(program)


def keep_former(module: ConvertedModule, program: Program) -> None:
    """`module` keeps the graph of `program` if that stores other tensors, or would after `quantize`."""
    former = to_module(program, ties.formerly_unfolded)
    is_same = layout(former.state_dict()) == layout(module.state_dict())
    if is_same and former._parameters.keys() == module._parameters.keys():
        # An optimiser's own state_dict goes by position.
        module._parameters = {key: module._parameters[key] for key in former._parameters}
    if not is_same or any(getattr(x, "is_held", False) for x in program.body.captures):
        vars(module)["_former"] = without_weights(former)
