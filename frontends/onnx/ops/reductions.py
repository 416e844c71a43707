"""Ops that work along axes: reductions, softmax, cumulative sums and top-k."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from bridge._builder import T, Value, call
from bridge._builder.graph.constants import literal
from bridge._builder.operations import indexing
from bridge._builder.operations.norms import root
from bridge._builder.operations.tensors import cast, reduce
from bridge._runtime import precision
from bridge.frontends.onnx.ops.movement import Flatten
from bridge.frontends.onnx.ops.table import in_float32, op
from bridge.frontends.registry import Ints, SizeArg

_Unary = Callable[[Value], Value]


def _in_float(function: _Unary) -> _Unary:
    return lambda x: (
        function(x)
        if x.dtype.is_floating_point
        else cast(function(call(Tensor.to, x, torch.float64)), x.dtype)
    )


def _reduction(
    middle: object, before: _Unary | None = None, after: _Unary | None = None
) -> Callable[..., Value]:
    def run(x: Value, axes: Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Value:
        y = reduce(
            middle,
            before(x) if before else x,
            axes or range(0 if noop_with_empty_axes else x.ndim),
            bool(keepdims),
        )
        return after(y) if after else y

    return in_float32(run) if before or after or middle is torch.logsumexp else run


op.add_all(
    {
        "ReduceSum": [torch.sum],
        "ReduceMean": [torch.mean],
        "ReduceProd": [torch.prod],
        "ReduceMax": [torch.amax],
        "ReduceMin": [torch.amin],
        "ReduceLogSumExp": [torch.logsumexp],
        "ReduceL1": [torch.sum, T.abs],
        "ReduceSumSquare": [torch.sum, lambda x: x * x],
        "ReduceL2": [torch.sum, lambda x: x * x, _in_float(root)],
        "ReduceLogSum": [torch.sum, None, _in_float(T.log)],
    },
    lambda row: _reduction(*row),
)


def _arg_extreme(find: object) -> Callable[..., Value]:
    def run(x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
        """NaN is passed over unless it comes first, as in onnxruntime."""
        if not select_last_index:
            return indexing.arg_extreme(find, x, axis, bool(keepdims), unless_first=True)
        at = T.sub(x.shape[axis] - 1, indexing.arg_extreme(find, T.flip(x, [axis]), axis, bool(keepdims)))
        if not x.dtype.is_floating_point:
            return at
        first = T.select(x, axis, 0)
        return T.where(T.isnan(T.unsqueeze(first, axis) if keepdims else first), 0, at)

    return run


def _softmax_like(function: Callable[[Value, int], Value]) -> Callable[..., Value]:
    def run(x: Value, *, axis: int | None = None, _opset: int) -> Value:
        axis = axis if axis is not None else 1 if _opset < 13 else -1
        if _opset >= 13 or axis == -1 or axis == x.ndim - 1:
            return function(x, axis)
        return T.reshape(function(Flatten(x, axis=axis), 1), x.shape)  # every axis from `axis` on is one

    return run


def _hardmax(x: Value, axis: int) -> Value:
    at = indexing.arg_extreme(torch.argmax, x, axis, False)
    return indexing.one_hot(at, x.shape[axis], literal(1, x.dtype), literal(0, x.dtype), axis)


def _cumulative(function: object) -> Callable[..., Value]:
    def run(x: Value, axis: int, *, exclusive: int = 0, reverse: int = 0) -> Value:
        return indexing.cumulate(function, x, axis, bool(exclusive), bool(reverse))

    return run


op.add_all({"ArgMax": torch.argmax, "ArgMin": torch.argmin}, _arg_extreme)
op.add_all(
    {"Softmax": T.softmax, "LogSoftmax": partial(call, precision.log_softmax), "Hardmax": _hardmax},
    _softmax_like,
)
op.add_all({"CumSum": torch.cumsum, "CumProd": torch.cumprod}, _cumulative)


@op
def TopK(x: Value, k: SizeArg, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Value, Value]:
    return indexing.top_k(x, k, axis, bool(largest))
