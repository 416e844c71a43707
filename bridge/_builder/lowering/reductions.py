"""The calls that work along axes, in simpler ones."""

from collections.abc import Sequence

import torch

from bridge._builder.graph.nodes import Value
from bridge._builder.graph.sizes import product
from bridge._builder.lowering.table import DECOMPOSITIONS, decomposes
from bridge._builder.lowering.widening import in_float32
from bridge._builder.operations import control
from bridge._builder.operations.tensors import cast, full, move_axis, reduce
from bridge._builder.recorder.record import T
from bridge._runtime import precision


@decomposes(torch.mean)
@in_float32
def _mean(x: Value, dim: Sequence[int], keepdim: bool) -> Value:
    return T.sum(x, dim, keepdim) / product(x.shape[axis] for axis in dim)


@decomposes(torch.logsumexp)
@in_float32
def _logsumexp(x: Value, dim: Sequence[int], keepdim: bool) -> Value:
    peak = reduce(torch.amax, x, dim, True)
    peak = T.where(T.isinf(peak), 0.0, peak)
    y = T.log(T.sum(T.exp(x - peak), dim, keepdim))
    return y + T.reshape(peak, y.shape)


@decomposes(torch.softmax)
@in_float32
def _softmax(x: Value, dim: int) -> Value:
    powers = T.exp(x - reduce(torch.amax, x, [dim], True))
    return powers / T.sum(powers, [dim], True)


@decomposes(torch.log_softmax)
@in_float32
def _log_softmax(x: Value, dim: int) -> Value:
    """The likeliest class's own 1 stays out of the sum, where it would round the others away."""
    shifted = x - reduce(torch.amax, x, [dim], True)
    is_peak = T.eq(shifted, 0.0)
    others = T.sum(T.where(is_peak, 0.0, T.exp(shifted)), [dim], True)
    return shifted - T.log1p(others + (T.sum(cast(is_peak, x.dtype), [dim], True) - 1.0))


DECOMPOSITIONS[precision.log_softmax] = T.log_softmax


def in_reverse_order(x: Value) -> Value:
    """Numbers that sort the other way round. Negating the lowest integer would overflow."""
    return -x if x.dtype.is_floating_point else T.bitwise_not(x)


@decomposes(torch.argmin)
def _argmin(x: Value, dim: int, keepdim: bool) -> Value:
    return T.argmax(in_reverse_order(x), dim, keepdim)


@decomposes(torch.cumprod)
@in_float32
def _cumprod(x: Value, dim: int) -> Value:
    rows = move_axis(x, dim, 0)
    ones = full(rows.shape[1:], 1, x.dtype)
    _, products = control.scan(lambda so_far, row: [so_far * row] * 2, [ones], [rows])
    return move_axis(products, 0, dim)
