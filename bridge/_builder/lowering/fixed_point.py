"""TFLite's integer ops in the core's integer arithmetic, or as float ops for a runtime's own kernels."""

from collections.abc import Sequence
from typing import Any

import torch

from bridge._builder.graph.nodes import Dim, Node, Value, map_nodes
from bridge._builder.lowering.table import decomposes
from bridge._builder.operations import recurrent
from bridge._builder.operations.fixed_point import grid_behind, high_half, integer_operands, known
from bridge._builder.operations.quantization import Grid, grid_of
from bridge._builder.operations.tensors import cast
from bridge._builder.programs.layout import cancel_transposes
from bridge._builder.programs.program import Program, Rewriter, rewrite
from bridge._builder.recorder.record import T, call
from bridge._runtime import quantization
from bridge._runtime.fixed_point import fixed_point, lstm, ops
from bridge._runtime.fixed_point.kernel import parsed


def _real(q: Value, grid: Any, like: Value) -> Value:
    return cast(call(quantization.dequantize, cast(q, grid.dtype), *Grid(*grid).operands), like.dtype)


@decomposes(fixed_point)
def _exactly(operands: Sequence[Value], weight_scale: Value | None, sizes: Sequence[Dim], text: str) -> Value:
    y = ops.exactly(kernel := parsed(text), integer_operands(operands, weight_scale, kernel), sizes)
    return y if kernel.output is None else _real(y, kernel.output, operands[0])


@decomposes(high_half)
def _high_half(a: Value, b: Value) -> Value:
    return cast((cast(a, torch.int64) * cast(b, torch.int64)) >> 32, torch.int32)


def integer_lstm(arguments: Any) -> tuple[Value, ...]:
    *_, h, c, ys, _ = lstm.sequences(type(arguments)(*map_nodes(arguments, known)))
    kernel, x = parsed(arguments.integers), arguments.x
    y = _real(T.flip(ys, [0] if arguments.reverse else []), kernel.output, x)
    return y, _real(h[None], kernel.output, x), _real(c[None], kernel.inputs[2], x)


def in_floats(operands: Sequence[Value], _: Any, sizes: Sequence[Dim], text: str) -> Value:
    """The call as its float op, and then a rounding."""
    y, grid = ops.in_floats(parsed(text), operands, sizes), parsed(text).output
    return y if grid is None else Grid(*grid).dequantize(Grid(*grid).quantize(y))


def with_float_kernels(program: Program) -> Program:
    """For a runtime with integer kernels of its own, which round in their own ways."""

    def is_exact(node: Node) -> bool:
        return node.op is fixed_point or "integers" in node.kwargs or node.kwargs.get("ties") == "away"

    def rule(rewriter: Rewriter, node: Any) -> Any:
        if node.op is quantization.quantize and (x := node.args[0]).op is fixed_point:
            again = rewriter.new(x).args if grid_behind(x) == grid_of(node) else rewriter.new(node.args)
            return call(node.op, *again, ties="any")  # one rounding, where both are to one grid
        if not is_exact(node):
            return None
        args, kwargs = rewriter.new(node.args), rewriter.new(node.kwargs)
        if node.op is fixed_point:
            return in_floats(*args)
        if node.op in recurrent.CALLS:
            return recurrent.record(node.op, recurrent.CALLS[node.op](*args, **kwargs)._replace(integers=""))
        return call(node.op, *args, ties="any")

    return cancel_transposes(rewrite(program, rule)) if any(map(is_exact, program.body.walk())) else program
