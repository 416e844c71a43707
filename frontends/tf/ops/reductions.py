"""Ops that work along axes: reductions, softmax, cumulative sums and top-k."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from bridge._builder import T, Value, call
from bridge._builder.graph.sizes import largest
from bridge._builder.operations import indexing
from bridge._builder.operations.gradients import stop_gradient
from bridge._builder.operations.tensors import cast, reduce
from bridge._runtime import gradients
from bridge.frontends.registry import Ints, SizeArg, Sizes
from bridge.frontends.tf import protos
from bridge.frontends.tf.ops.axes import on_axis, reduced
from bridge.frontends.tf.ops.table import op


def _mean(x: Value, axes: Ints, keep_dims: bool) -> Value:
    # `tf.nn.moments` stops the mean's gradient in the variance, where that is zero anyway.
    if x.op is torch.mul and (centred := x.args[0]) == x.args[1] and centred.op is torch.sub:
        data, stopped = centred.args
        if stopped.op is torch.detach and stopped.args[0] == (mean := reduce(torch.mean, data, axes, True)):
            x = (data - mean) * (data - mean)
    return reduce(torch.mean, x, axes, keep_dims)


def _norm(x: Value, axes: Ints, keep_dims: bool) -> Value:
    squares = reduce(torch.sum, T.abs(x) * T.abs(x), axes, keep_dims)
    is_zero = T.eq(squares, 0)  # and so is the gradient there
    return cast(T.where(is_zero, 0, T.sqrt(T.where(is_zero, 1, squares))), x.dtype)


def _reduction(build: Callable[..., Value]) -> Callable[..., Value]:
    def run(x: Value, axes: Sizes | None = None, *, keep_dims: bool) -> Value:
        if axes is None:  # all of them: see `patterns`
            x = T.reshape(x, [-1]) if x.dims is None else x
            axes = range(x.ndim)
        return reduced(x, axes, keep_dims, build)

    return run


_REDUCTIONS = {"Sum": torch.sum, "Prod": torch.prod, "Max": torch.amax, "Min": torch.amin}
_REDUCTIONS |= {"Any": torch.amax, "All": torch.amin}
op.add_all({name: partial(reduce, function) for name, function in _REDUCTIONS.items()}, _reduction)
op.add_all({"Mean": _mean, "EuclideanNorm": _norm}, _reduction)
op.add("L2Loss", lambda x: reduce(torch.sum, x * x, range(x.ndim), False) / 2.0)
op.add_all({"Softmax": T.softmax, "LogSoftmax": T.log_softmax}, lambda function: lambda x: function(x, -1))


def _arg_extreme(find: Callable[..., Value]) -> Callable[..., Value]:
    def run(x: Value, axis: SizeArg, *, output_type: int) -> Value:
        x = cast(x, torch.int32) if x.dtype == torch.bool else x
        (y,) = on_axis(axis, x, lambda axis: [indexing.arg_extreme(find, x, axis, False)])
        return cast(y, protos.dtype(output_type))

    return run


def _cumulative(function: Any) -> Callable[..., Sequence[Value]]:
    def run(x: Value, axis: SizeArg, *, exclusive: bool, reverse: bool) -> Sequence[Value]:
        return on_axis(axis, x, lambda axis: [indexing.cumulate(function, x, axis, exclusive, reverse)])

    return run


op.add_all({"ArgMax": torch.argmax, "ArgMin": torch.argmin}, _arg_extreme)
op.add_all({"Cumsum": torch.cumsum, "Cumprod": torch.cumprod}, _cumulative)


@op.also("TopK")
def TopKV2(x: Value, k: SizeArg, *, sorted: bool, index_type: int = 0) -> Sequence[Value]:
    values, order = indexing.top_k(x, largest(k, 0), -1, largest=True)
    return values, cast(order, protos.dtype(index_type) if index_type else torch.int32)


@op.also("InTopK")
def InTopKV2(scores: Value, targets: Value, k: SizeArg) -> Value:
    is_target = T.eq(T.arange(scores.shape[1]), cast(targets, torch.int64)[:, None])
    own, odd = T.sum(T.where(is_target, scores, 0.0), [1], True), T.isnan(scores) | T.isinf(scores)
    found, better, spoilt = (T.sum(cast(x, torch.int64), [1]) for x in (is_target, scores > own, odd))
    return (found > 0) & (better < k) & T.eq(spoilt, 0)


@op
def SoftmaxCrossEntropyWithLogits(logits: Value, labels: Value) -> Sequence[Value]:
    # TensorFlow's gradient is softmax - labels, also where a row of labels does not add up to one.
    loss = -T.sum(labels * T.log_softmax(logits, -1), [-1])
    loss = call(gradients.with_slope, loss, T.logsumexp(logits, [-1]), 1.0 - T.sum(labels, [-1]))
    return loss, T.softmax(logits, -1) - stop_gradient(labels)


@op
def SparseSoftmaxCrossEntropyWithLogits(logits: Value, labels: Value) -> Sequence[Value]:
    labels = cast(indexing.unwrapped(labels), torch.int64)[:, None]
    loss = -T.gather(T.log_softmax(logits, -1), 1, labels)[:, 0]
    return loss, T.softmax(logits, -1) - cast(T.eq(labels, T.arange(logits.shape[1])), logits.dtype)


def _searchsorted(before: Callable[..., Value]) -> Callable[..., Value]:
    def run(table: Value, values: Value, *, out_type: int) -> Value:
        return T.sum(cast(before(table[:, None], values[..., None]), protos.dtype(out_type)), [-1])

    return run


op.add_all({"LowerBound": T.lt, "UpperBound": T.le}, _searchsorted)
