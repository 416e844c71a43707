"""ONNX for If, Scan and While."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from onnx import GraphProto, helper

from bridge._builder import Block, Size, Value
from bridge._builder.graph.constants import literal
from bridge._builder.operations import recurrent
from bridge._builder.operations.control import truth
from bridge._exporters.onnx.writer import Writer, live_nodes, value_info, writes
from bridge._runtime.control_flow import If, Scan, While


def _subgraph(w: Writer, block: Block, loops: bool = False, sequences: Sequence[Value] = ()) -> GraphProto:
    """A Loop's body first takes the step and a condition. It reads that step of any `sequences` itself."""
    step, again = literal(0), literal(True)
    taken = [*[step, again] * loops, *block.params[: len(block.params) - len(sequences)]]
    names = [w.namer.unique("x") for _ in taken]
    inputs = [value_info(name, x.dtype, x.dims) for name, x in zip(names, taken, strict=True)]
    outer, w.nodes, w.names = w.nodes, [], w.names.new_child()
    rows = [names[0] if x.op is torch.arange else w.op("Gather", x, names[0]) for x in sequences]
    results = [*zip(w.block(block, names[2 * loops :] + rows), block.results, strict=True)]
    results = [(names[1], again), *results] if sequences else results
    outputs = [value_info(w.op("Identity", name), x.dtype, x.dims) for name, x in results]
    nodes = live_nodes(w.nodes, {output.name for output in outputs} | w.kept)[0]
    w.nodes, w.names = outer, w.names.parents
    return helper.make_graph(nodes, w.namer.unique("body"), inputs, outputs)


@writes(If)
def _if(w: Writer, condition: Value | Size, then: Block, otherwise: Block) -> Any:
    first, second = _subgraph(w, then), _subgraph(w, otherwise)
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
        graph = _subgraph(w, body)
        return w.op("Scan", *operands, body=graph, num_scan_inputs=len(sequences), outputs=len(body.results))
    graph = _subgraph(w, body, True, sequences)  # only Loop lets a carried shape change, or runs no steps
    results = w.op("Loop", w.scalar(steps), literal(True), *carried, body=graph, outputs=len(body.results))
    return _with_shapes(w, results, count)


@writes(While)
def _while(w: Writer, body: Block, condition: Value, carried: Sequence[Value], **_: Any) -> Any:
    graph = _subgraph(w, body, loops=True)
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
