"""ONNX for If, Scan and While."""

from collections.abc import Sequence
from typing import Any

import torch

from bridge._builder import Block, Value
from bridge._builder.graph.constants import literal
from bridge._exporters.onnx.writer import Writer, value_info, writes
from bridge._runtime.control_flow import If, Scan, While


def _results(w: Writer, block: Block, params: Sequence[str]) -> list[tuple[str, Value]]:
    return list(zip(w.block(block, params), block.results, strict=True))


@writes(If)
def _if(w: Writer, condition: Value, then: Block, otherwise: Block) -> Any:
    first, second = (
        w.subgraph([], lambda: _results(w, then, [])),
        w.subgraph([], lambda: _results(w, otherwise, [])),
    )
    return w.op("If", condition, then_branch=first, else_branch=second, outputs=len(then.results))


@writes(Scan)
def _scan(w: Writer, body: Block, carried: Sequence[Value], sequences: Sequence[Value]) -> Any:
    operands, count = w.name((*carried, *sequences)), len(carried)
    steady = all(last.dims == first.dims for last, first in zip(w.node.values, carried, strict=False))
    if steady and sequences[0].op is not torch.arange:
        params = list(map(w.param, body.params))
        graph = w.subgraph(params, lambda: _results(w, body, [param.name for param in params]))
        return w.op("Scan", *operands, body=graph, num_scan_inputs=len(sequences), outputs=len(body.results))

    # Only Loop lets a carried value change its shape, or runs no steps.
    (step, again), params = _loop_params(w), list(map(w.param, body.params[:count]))

    def fill() -> list[tuple[str, Value]]:
        elements = [step.name if x.op is torch.arange else w.op("Gather", x, step.name) for x in sequences]
        return [(again.name, literal(True)), *_results(w, body, [*(p.name for p in params), *elements])]

    steps = w.scalar(sequences[0].shape[0])
    graph = w.subgraph([step, again, *params], fill)
    return w.op("Loop", steps, literal(True), *carried, body=graph, outputs=len(body.results))


@writes(While)
def _while(w: Writer, body: Block, condition: Value, carried: Sequence[Value]) -> Any:
    params = list(map(w.param, body.params))
    graph = w.subgraph(
        [*_loop_params(w), *params], lambda: _results(w, body, [param.name for param in params])
    )
    return w.op("Loop", None, condition, *carried, body=graph, outputs=len(body.results) - 1)


def _loop_params(w: Writer) -> list[Any]:
    return [
        value_info(w.namer.unique("step"), torch.int64, ()),
        value_info(w.namer.unique("again"), torch.bool, ()),
    ]
