"""Gives a module the graph that the first release made of its source, for a `state_dict` from then.

`_runtime/former.py` loads it. Where that release read a source differently, this file says how.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from torch import Tensor

from bridge._builder import Block, Constant, Kind, Node, T, Value, call, vocabulary
from bridge._builder.graph.constants import as_stored, plain
from bridge._builder.graph.nodes import map_nodes
from bridge._builder.operations import recurrent
from bridge._builder.operations.gradients import may_have_gradient
from bridge._builder.operations.tensors import cast
from bridge._builder.programs import ties
from bridge._builder.programs.emit import to_former_module
from bridge._builder.programs.program import Program, Rewriter
from bridge._runtime import gradients
from bridge._runtime.former import layout, without_weights
from bridge._runtime.module import ConvertedModule
from bridge._runtime.quantization import LEVELS, dequantize, fake_quantize, fake_quantize_range, quantize

_CHANGED = (*vocabulary.REROUTING, *recurrent.CALLS, quantize, dequantize, fake_quantize, fake_quantize_range)
_UNTRAINABLE = (
    "these weights are from the first release, whose graph for them cannot stop or reroute a gradient as the "
    "source does; use them for inference, and train a new conversion"
)


def may_differ(source: Program, converted: Program) -> bool:
    weights = converted.body.captures
    is_rounded = bool(ties.rounded(source.body))
    return _reroutes(source) or is_rounded or ties.stored(weights) != ties.formerly_stored(weights)


def _reroutes(program: Program) -> bool:
    return any(node.op in vocabulary.REROUTING for node in program.body.walk())


class _FormerReading(Rewriter):
    """No range is learned, a weight is rounded once and for all, and only `reroutes` stops a gradient."""

    def __init__(self, program: Program, reroutes: bool) -> None:
        super().__init__(lambda _, node: plain(self._read(node) if node.op in _CHANGED else self.copy(node)))
        self.replaced.update({x: plain(x) for x in program.body.captures})
        self._reroutes = reroutes
        # Equal calls must give one constant.
        self._fixed, self._as_integers = cache(_fixed), cache(_as_integers)
        self._on_its_range = cache(self._rounded)

    def _read(self, node: Node) -> Any:
        op, (x, *rest), options = node.op, self.new(node.args), self.new(node.kwargs)
        is_weight = isinstance(x, Constant) and all(isinstance(p, Constant | str | None) for p in rest)
        if op in vocabulary.REROUTING:
            return self.copy(node) if self._reroutes and not isinstance(x, Constant) else x
        if op in recurrent.CALLS:  # recording takes apart a weight that has become int8
            given = recurrent.CALLS[op](x, *rest, **options)._asdict()
            return getattr(recurrent, node.op_name.partition(".")[0])(**given)
        if op is fake_quantize_range and is_weight:
            return self._on_its_range(x, *rest, **options)
        if op is fake_quantize_range:
            return call(op, x, *map(self._fixed, rest), **options)
        if not is_weight:
            return self.copy(node)
        q = x if op is dequantize else self._as_integers(x, *rest)
        return q if op is quantize else call(dequantize, as_stored(q), *rest[:2])

    def _rounded(self, weight: Constant, *grid: Constant, **options: Any) -> Constant:
        if weight.view and not any(part.dims for part in grid):  # its other views must share the result
            op, (base, *rest) = weight.view
            return call(op, self._on_its_range(base, *grid, **options), *rest)
        tensor = fake_quantize_range(*(x.tensor for x in (weight, *grid)), **options)
        result = Constant(tensor, weight.name, weight.kind)
        result.origin = Node(fake_quantize_range, (weight, *grid), options)
        return result


def _fixed(x: Any) -> Value:
    is_weight = isinstance(x, Constant) and x.kind >= Kind.FROZEN
    return Constant(x.tensor, x.name, Kind.STORED) if is_weight else x


def _as_integers(weight: Constant, scale: Constant, zero: Constant | None, levels: str) -> Value:
    if zero is not None and zero.dtype.itemsize == 1:  # folding stopped at the zero point's cast
        dtype, lowest, highest = LEVELS[levels]
        return cast(T.clamp(T.round(weight / scale) + cast(zero, weight.dtype), lowest, highest), dtype)
    return Constant(quantize(*map_nodes((weight, scale, zero), lambda x: x.tensor), levels), weight.name)


def keep_former(module: ConvertedModule, program: Program) -> None:
    """`module` keeps the graph of `program` if that stores other tensors, or would after `quantize`."""
    former = to_former_module(program)
    is_same = layout(former.state_dict()) == layout(module.state_dict())
    if is_same and former._parameters.keys() == module._parameters.keys():
        # An optimiser's own state_dict goes by position.
        module._parameters = {key: module._parameters[key] for key in former._parameters}
    if not is_same or any(getattr(x, "is_held", False) for x in program.body.captures):
        vars(module)["_former"] = without_weights(former)


def keep_former_of(module: ConvertedModule, source: Program, passes: Callable[[Program], Program]) -> None:
    """That release stopped no gradient, and its wrong ones must not come back with its weights."""
    keep_former(module, exact := passes(_FormerReading(source, reroutes=False).program(source)))
    if module._former and _reroutes(source):
        mended = passes(_FormerReading(source, reroutes=True).program(source))
        own, its = (to_former_module(program).state_dict() for program in (mended, exact))
        fits = list(own) == list(its) and all(map(Tensor.equal, own.values(), its.values()))
        keep_former(module, mended if fits else _WithoutGradients(exact).program(exact))


class _WithoutGradients(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__()
        self._body = program.body

    def inline(self, block: Block, arguments: Sequence[Value]) -> Sequence[Value]:
        results = super().inline(block, arguments)
        if block is not self._body:
            return results
        return [call(gradients.refuse, y, [y], _UNTRAINABLE) if may_have_gradient(y) else y for y in results]
