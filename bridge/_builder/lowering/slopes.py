"""Decompositions that keep a call's gradient, where the usual one would lose it. For back ends that train."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch.nn import functional

from bridge._builder.graph.constants import literal
from bridge._builder.graph.nodes import Node, Value
from bridge._builder.lowering.quantization import rounded
from bridge._builder.lowering.table import DECOMPOSITIONS, decomposed
from bridge._builder.lowering.widening import in_float32
from bridge._builder.operations.gradients import stop_gradient, with_slopes
from bridge._builder.operations.tensors import cast
from bridge._builder.operations.variables import variable
from bridge._builder.programs.program import Program, Rewriter, rewrite
from bridge._builder.recorder.record import F, T, call
from bridge._runtime import gradients, int8, precision, quantization

DECOMPOSITIONS[variable] = lambda initial, *_: initial


def with_gradients_kept(program: Program) -> Program:
    """`program` without the calls in `SLOPED`, in simpler ones and those of `vocabulary.REROUTING`."""

    def rule(rewriter: Rewriter, node: Node) -> Value | None:
        return SLOPED[node.op](*rewriter.new(node.args), **node.kwargs) if node.op in SLOPED else None

    return rewrite(program, rule) if any(node.op in SLOPED for node in program.body.walk()) else program


def _rounding(op: Any, x: Value, dims: Sequence[int]) -> Value:
    return with_slopes(decomposed(op, stop_gradient(x), dims), (x, literal(1.0, x.dtype)))


def _fake_quantize(x: Value, scale: Value, zero: Value | None, levels: str, ties: str) -> Value:
    (dtype, lowest, highest), steps = quantization.LEVELS[levels], x / scale
    nearest = steps if dtype.is_floating_point else rounded(steps, ties)
    nearest = nearest if zero is None else nearest + cast(zero, x.dtype)
    q = call(quantization.quantize, stop_gradient(x), stop_gradient(scale), zero, levels, ties=ties)
    inside = cast((nearest >= lowest) & (nearest <= highest), x.dtype)
    return call(quantization.dequantize, with_slopes(cast(q, scale.dtype), (steps, inside)), scale, zero)


def _fake_quantize_range(x: Value, high: Value, low: Value, *grid: Value, **options: str) -> Value:
    y = decomposed(quantization.fake_quantize_range, *map(stop_gradient, (x, high, low, *grid)), **options)
    empty = T.eq(low, high)
    places = (x, ((low <= x) & (x <= high)) | empty), (low, (x < low) & ~empty), (high, (x > high) & ~empty)
    return with_slopes(y, *((source, cast(place, y.dtype)) for source, place in places))


@in_float32
def _log_softmax(x: Value, dim: int) -> Value:
    """A loss near 0 keeps its digits, and so does its gradient."""
    y = T.log_softmax(x, dim)
    others = T.sum(T.where(y > -0.5, 0.0, T.exp(y)), [dim], True)
    return T.where(y > -0.5, T.log1p(-T.clamp(others, None, 0.5)), y)


SLOPED: dict[Any, Callable[..., Value]] = {
    **{op: partial(_rounding, op) for op in int8.ROUNDINGS.values()},
    quantization.fake_quantize: _fake_quantize,
    quantization.fake_quantize_range: _fake_quantize_range,
    precision.log_softmax: _log_softmax,
    functional.hardswish: lambda x: x * (F.relu6(x + 3.0) / 6.0),
    gradients.elu: lambda x, a: F.elu(x, a) if a == 1 else T.where(T.eq(x, 0.0), x, F.elu(x, a)),
}
