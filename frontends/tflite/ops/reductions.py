"""Ops that work along axes: reductions, cumulative sums, top-k and segments."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from bridge._builder import T, Value, call
from bridge._builder.formats import tf_semantics as tf
from bridge._builder.graph.sizes import largest
from bridge._builder.operations import indexing
from bridge._builder.operations.fixed_point import grid_behind
from bridge._builder.operations.tensors import cast, reduce, to_sizes
from bridge._runtime import gradients
from bridge.frontends.registry import Ints, SizeArg
from bridge.frontends.tflite.ops.table import op
from bridge.frontends.tflite.storage import dtype_of


def _reduction(function: object) -> Callable[..., Value]:
    def run(x: Value, axes: Ints, *, keep_dims: bool = False) -> Value:
        return reduce(function, x, axes if x.ndim else (), keep_dims)

    return run


def _arg_extreme(find: object) -> Callable[..., Value]:
    def run(x: Value, axis: int, *, output_type: int = 0, _outputs: Sequence[Any]) -> Value:
        if grid_behind(x):  # it holds no NaN, and must export as the integer op that it was
            return cast(call(find, x, axis), dtype_of(_outputs[0]))
        x = cast(x, torch.int32) if x.dtype == torch.bool else x
        return cast(indexing.arg_extreme(find, x, axis, False), dtype_of(_outputs[0]))

    return run


def _unsorted_segments(how: str) -> Callable[..., Value]:
    def run(x: Value, segments: Value, count: SizeArg) -> Value:
        limits = torch.finfo(x.dtype) if x.dtype.is_floating_point else torch.iinfo(x.dtype)
        empty = {"sum": 0, "prod": 1, "amax": limits.min, "amin": limits.max}[how]
        return tf.segment_reduce(x, segments, count, how, empty)

    return run


_REDUCTIONS = {"SUM": torch.sum, "MEAN": torch.mean, "REDUCE_PROD": torch.prod}
_REDUCTIONS |= {"REDUCE_MAX": torch.amax, "REDUCE_ANY": torch.amax}
_REDUCTIONS |= {"REDUCE_MIN": torch.amin, "REDUCE_ALL": torch.amin}
op.add_all(_REDUCTIONS, _reduction)
op.add_all({"ARG_MAX": torch.argmax, "ARG_MIN": torch.argmin}, _arg_extreme)
_SEGMENTS = {"SUM": "sum", "PROD": "prod", "MAX": "amax", "MIN": "amin"}
op.add_all({f"UNSORTED_SEGMENT_{name}": how for name, how in _SEGMENTS.items()}, _unsorted_segments)


@op
def SEGMENT_SUM(x: Value, segments: Value) -> Value:
    steps = segments[1:] - segments[:-1]
    indexing.require_all(T.eq(segments[:1], 0), "segments must be numbered from 0")
    indexing.require_all((steps >= 0) & (steps <= 1), "segments must be numbered in order")
    return _unsorted_segments("sum")(x, segments, largest(to_sizes(segments[-1])[0] + 1, 0))


@op
def CUMSUM(x: Value, axis: int, *, exclusive: bool = False, reverse: bool = False) -> Value:
    return indexing.cumulate(torch.cumsum, x, axis, exclusive, reverse)


@op
def TOPK_V2(x: Value, k: SizeArg, *, _outputs: Sequence[Any]) -> tuple[Value, Value]:
    values, indices = indexing.top_k(x, k, -1, largest=True)
    return values, cast(indices, dtype_of(_outputs[1]))


@op
def L2_NORMALIZATION(x: Value) -> Value:
    return x / T.clamp(call(gradients.sqrt, T.sum(x * x, [-1], True)), 1e-6)


@op
def LOCAL_RESPONSE_NORMALIZATION(
    x: Value, *, radius: int = 0, bias: float = 0.0, alpha: float = 0.0, beta: float = 0.0
) -> Value:
    return tf.local_response_norm(x, radius, bias, alpha, beta)
