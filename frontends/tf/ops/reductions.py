"""Ops that work along axes: reductions, softmax, cumulative sums, segments and top-k."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from bridge._builder import T, Value, call
from bridge._builder.formats import tf_semantics
from bridge._builder.graph.sizes import largest
from bridge._builder.operations import indexing
from bridge._builder.operations.tensors import cast, full, reduce, to_sizes
from bridge._runtime import gradients
from bridge.frontends.registry import Ints, SizeArg
from bridge.frontends.tf import protos
from bridge.frontends.tf.ops.table import op


def _reduction(function: Any) -> Callable[..., Value]:
    def run(x: Value, axes: Ints, *, keep_dims: bool) -> Value:
        return reduce(function, x, axes, keep_dims) if axes else x

    return run


_REDUCTIONS = {"Sum": torch.sum, "Prod": torch.prod, "Max": torch.amax, "Min": torch.amin}
op.add_all(_REDUCTIONS | {"Any": torch.amax, "All": torch.amin}, _reduction)


@op
def Mean(x: Value, axes: Ints, *, keep_dims: bool) -> Value:
    # `tf.nn.moments` stops the mean's gradient in the variance, where that is zero anyway.
    if x.op is torch.mul and (centred := x.args[0]) == x.args[1] and centred.op is torch.sub:
        data, stopped = centred.args
        if stopped.op is torch.detach and stopped.args[0] == (mean := reduce(torch.mean, data, axes, True)):
            x = (data - mean) * (data - mean)
    return reduce(torch.mean, x, axes, keep_dims) if axes else x


@op
def EuclideanNorm(x: Value, axes: Ints, *, keep_dims: bool) -> Value:
    squares = reduce(torch.sum, T.abs(x) * T.abs(x), axes, keep_dims)
    is_zero = T.eq(squares, 0)  # and so is the gradient there
    return cast(T.where(is_zero, 0, T.sqrt(T.where(is_zero, 1, squares))), x.dtype)


op.add("L2Loss", lambda x: reduce(torch.sum, x * x, range(x.ndim), False) / 2.0)
op.add_all({"Softmax": T.softmax, "LogSoftmax": T.log_softmax}, lambda function: lambda x: function(x, -1))


def _arg_extreme(find: Callable[..., Value]) -> Callable[..., Value]:
    def run(x: Value, axis: int, *, output_type: int) -> Value:
        x = cast(x, torch.int32) if x.dtype == torch.bool else x
        return cast(indexing.arg_extreme(find, x, axis, False), protos.dtype(output_type))

    return run


def _cumulative(function: Any) -> Callable[..., Value]:
    def run(x: Value, axis: int, *, exclusive: bool, reverse: bool) -> Value:
        return indexing.cumulate(function, x, axis, exclusive, reverse)

    return run


op.add_all({"ArgMax": torch.argmax, "ArgMin": torch.argmin}, _arg_extreme)
op.add_all({"Cumsum": torch.cumsum, "Cumprod": torch.cumprod}, _cumulative)


@op
def TopKV2(x: Value, k: SizeArg, *, sorted: bool, index_type: int = 0) -> Sequence[Value]:
    values, order = indexing.top_k(x, largest(k, 0), -1, largest=True)
    return values, cast(order, protos.dtype(index_type) if index_type else torch.int32)


op.add("TopK", TopKV2)


@op
def SoftmaxCrossEntropyWithLogits(logits: Value, labels: Value) -> Value:
    # TensorFlow's gradient is softmax - labels, also where a row of labels does not add up to one.
    loss = -T.sum(labels * T.log_softmax(logits, -1), [-1])
    return call(gradients.with_slope, loss, T.logsumexp(logits, [-1]), 1.0 - T.sum(labels, [-1]))


@op
def SparseSoftmaxCrossEntropyWithLogits(logits: Value, labels: Value) -> Value:
    return -T.gather(T.log_softmax(logits, -1), 1, cast(indexing.unwrapped(labels), torch.int64)[:, None])[
        :, 0
    ]


def _searchsorted(before: Callable[..., Value]) -> Callable[..., Value]:
    def run(table: Value, values: Value, *, out_type: int) -> Value:
        return T.sum(cast(before(table[:, None], values[..., None]), protos.dtype(out_type)), [-1])

    return run


op.add_all({"LowerBound": T.lt, "UpperBound": T.le}, _searchsorted)


def _segments(how: str, x: Value, ids: Value, count: SizeArg) -> Value:
    limits: Any = torch.finfo(x.dtype) if x.dtype.is_floating_point else torch.iinfo(x.dtype)
    empty = {"sum": 0, "prod": 1, "amax": limits.min, "amin": limits.max}[how]
    return tf_semantics.segment_reduce(x, ids, largest(count, 0), how, empty)


def _unsorted(how: str) -> Callable[..., Value]:
    def run(x: Value, ids: Value, count: SizeArg) -> Value:
        return _segments(how, x, ids, count)

    return run


def _sorted(how: str) -> Callable[..., Value]:
    def run(x: Value, ids: Value) -> Value:
        indexing.require_all(ids[:-1] <= indexing.unwrapped(ids)[1:], "segment ids are not sorted")
        count = to_sizes(T.amax(T.cat([ids, full([1], -1, ids.dtype)]), [0]))[0] + 1
        members = _segments("sum", full([x.shape[0], *[1] * (x.ndim - 1)], 1, torch.int64), ids, count)
        y = _segments("sum" if how == "mean" else how, x, ids, count)
        if how == "mean":
            divisor = cast(T.maximum(members, 1), x.dtype)
            return T.div(y, divisor, rounding_mode=None if x.dtype.is_floating_point else "trunc")
        return T.where(members > 0, y, int(how == "prod"))

    return run


_SEGMENTS = {"Sum": "sum", "Prod": "prod", "Max": "amax", "Min": "amin"}
op.add_all({f"UnsortedSegment{name}": how for name, how in _SEGMENTS.items()}, _unsorted)
op.add_all({f"Segment{name}": how for name, how in (_SEGMENTS | {"Mean": "mean"}).items()}, _sorted)


@op
def DenseBincount(x: Value, size: SizeArg, weights: Value, *, binary_output: bool) -> Value:
    """Of a vector, or of each row. Empty weights count 1 each."""
    rows = x[None] if x.ndim == 1 else x
    count, is_weighted = rows.shape[0], 0 not in weights.shape and not binary_output
    shares = T.reshape(weights, rows.shape) if is_weighted else full(rows.shape, 1, weights.dtype)
    starts = T.arange(count)[:, None] * size
    ids = T.where(indexing.unwrapped(rows) < size, cast(rows, torch.int64) + starts, -1)
    y = T.reshape(_segments("sum", shares, ids, count * size), [*x.shape[:-1], size])
    return T.minimum(y, 1) if binary_output else y
