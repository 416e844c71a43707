"""ONNX for If, Scan and While."""

import operator
from collections.abc import Sequence
from typing import Any

import torch

from bridge._builder import Block, Size, Value
from bridge._builder.graph.constants import literal
from bridge._builder.operations import recurrent
from bridge._builder.operations.control import truth
from bridge._exporters.onnx.writer import Writer, value_info, writes
from bridge._runtime.control_flow import If, Scan, While


def _results(w: Writer, block: Block, params: Sequence[str]) -> list[tuple[str, Value]]:
    return list(zip(w.block(block, params), block.results, strict=True))


@writes(If)
def _if(w: Writer, condition: Value | Size, then: Block, otherwise: Block) -> Any:
    first, second = (
        w.subgraph([], lambda: _results(w, then, [])),
        w.subgraph([], lambda: _results(w, otherwise, [])),
    )
    return w.op("If", truth(condition), then_branch=first, else_branch=second, outputs=len(then.results))


def declared_dims(x: Any) -> Sequence[Any]:
    """A model's output must declare a rank, and runtimes only warn of another. An unknown one is guessed."""
    if x.dims is not None:
        return x.dims
    if x.op is operator.getitem and x.args[0].op is If:
        return [None] * len(declared_dims(x.args[0].args[1].results[x.args[1]]))
    unranked = [source for source in x.inputs if isinstance(source, Value) and source.dims is None]
    return [None] * (len(declared_dims(unranked[0])) if unranked else 1)


@writes(Scan)
def _scan(w: Writer, body: Block, carried: Sequence[Value], sequences: Sequence[Value], **_: Any) -> Any:
    operands, count, steps = w.name((*carried, *sequences)), len(carried), sequences[0].shape[0]
    steady = all(last.dims == first.dims for last, first in zip(w.node.values, carried, strict=False))
    is_layer = any(getattr(node, "op", None) in recurrent.CALLS for node in w.unfinished)
    if steady and (steps > 0 if isinstance(steps, int) else is_layer) and sequences[0].op is not torch.arange:
        params = list(map(w.param, body.params))
        graph = w.subgraph(params, lambda: _results(w, body, [param.name for param in params]))
        return w.op("Scan", *operands, body=graph, num_scan_inputs=len(sequences), outputs=len(body.results))

    # Only Loop lets a carried value change its shape, or runs no steps.
    (step, again), params = _loop_params(w), list(map(w.param, body.params[:count]))

    def fill() -> list[tuple[str, Value]]:
        elements = [step.name if x.op is torch.arange else w.op("Gather", x, step.name) for x in sequences]
        return [(again.name, literal(True)), *_results(w, body, [*(p.name for p in params), *elements])]

    graph = w.subgraph([step, again, *params], fill)
    results = w.op("Loop", w.scalar(steps), literal(True), *carried, body=graph, outputs=len(body.results))
    return _with_shapes(w, results, count)


@writes(While)
def _while(w: Writer, body: Block, condition: Value, carried: Sequence[Value], **_: Any) -> Any:
    params = list(map(w.param, body.params))
    graph = w.subgraph(
        [*_loop_params(w), *params], lambda: _results(w, body, [param.name for param in params])
    )
    results = w.op("Loop", None, condition, *carried, body=graph, outputs=len(body.results) - 1)
    return _with_shapes(w, results, len(carried))


def _with_shapes(w: Writer, results: Sequence[str], carried: int) -> list[str]:
    """After no steps, onnxruntime makes every dynamic size of a stack 0."""

    def shaped(name: str, stack: Value) -> str:
        dims = stack.dims or ()
        own = [axis == 0 or (isinstance(dim, Size) and dim.args[0] is stack) for axis, dim in enumerate(dims)]
        if w.opset < 14 or all(is_own or isinstance(dim, int) for is_own, dim in zip(own, dims, strict=True)):
            return name
        known = w.ints([0 if is_own else dim for is_own, dim in zip(own, dims, strict=True)])
        return w.op("Reshape", name, w.op("Where", literal(own), w.op("Shape", name), known), allowzero=1)

    return [*results[:carried], *map(shaped, results[carried:], w.node.values[carried:])]


def _loop_params(w: Writer) -> list[Any]:
    return [
        value_info(w.namer.unique("step"), torch.int64, ()),
        value_info(w.namer.unique("again"), torch.bool, ()),
    ]
