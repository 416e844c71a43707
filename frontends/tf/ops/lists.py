"""TensorList, and TF1's TensorArray, whose `flow` tensor stands for its contents."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from bridge._builder import Constant, Dim, T, Value
from bridge._builder.graph.sizes import largest, nonnegative
from bridge._builder.operations import indexing
from bridge._builder.operations.tensors import as_value, to_sizes
from bridge.frontends.registry import SizeArg
from bridge.frontends.tf import protos
from bridge.frontends.tf.graph import Node
from bridge.frontends.tf.lists import TensorList
from bridge.frontends.tf.ops.table import op


def _declared(shape: Value) -> Sequence[Dim | None] | None:
    known = shape.dims and shape.static_numel is not None
    return [size if nonnegative(size) else None for size in to_sizes(shape)] if known else None


def _counts_up(indices: Value) -> bool:
    """Whether `indices` is 0, 1, 2 and so on."""
    if isinstance(indices, Constant):
        return indices.tensor.tolist() == list(range(indices.tensor.numel()))
    while indices.op is torch.Tensor.to:
        indices = indices.args[0]
    return indices.op is torch.arange


def _scattered(target: TensorList, indices: Value, rows: Value) -> TensorList:
    return target.write_from(0, rows) if _counts_up(indices) else target.write(indices, rows)


def _gathered(rows: Value, indices: Value) -> Value:
    if _counts_up(indices):
        return T.reshape(rows[: indices.shape[0]], [indices.shape[0], *rows.shape[1:]])
    return indexing.gather(rows, 0, indexing.unwrapped(indices))


def _joined(rows: Value) -> Value:
    return T.reshape(rows, [rows.shape[0] * rows.shape[1], *rows.shape[2:]])


@op
def TensorListReserve(shape: Value, length: SizeArg, *, element_dtype: int) -> TensorList:
    return TensorList(protos.dtype(element_dtype), largest(length, 0), _declared(shape))


@op
def EmptyTensorList(shape: Value, most: Value, *, element_dtype: int) -> TensorList:
    return TensorList(protos.dtype(element_dtype), 0, _declared(shape))


@op
def TensorListFromTensor(rows: Value, shape: Value) -> TensorList:
    return TensorList(rows.dtype, rows.shape[0], rows=rows)


@op
def TensorListStack(source: TensorList, shape: Value, *, element_dtype: int, num_elements: int) -> Value:
    return source.stacked(_declared(shape))


@op
def TensorListGetItem(source: TensorList, index: Value, shape: Value, *, element_dtype: int) -> Value:
    return source.holding(source.stacked(_declared(shape))).read(index)


@op
def TensorListSetItem(
    target: TensorList, index: Value, item: Value, *, resize_if_index_out_of_bounds: bool = False
) -> TensorList:
    return replace(target, grows=resize_if_index_out_of_bounds).write(index[None], item[None])


@op
def TensorListPushBack(target: TensorList, item: Value) -> TensorList:
    return target.write_from(target.length, item[None])


@op
def TensorListPopBack(source: TensorList, shape: Value, *, element_dtype: int) -> Sequence[Any]:
    return source.resized(source.length - 1), source.stacked(_declared(shape))[-1]


@op
def TensorListLength(source: TensorList) -> Value:
    return as_value(source.length, torch.int32)


@op
def TensorListResize(source: TensorList, length: SizeArg) -> TensorList:
    return source.resized(largest(length, 0))


@op
def TensorListGather(source: TensorList, indices: Value, shape: Value, *, element_dtype: int) -> Value:
    return _gathered(source.stacked(_declared(shape)), indices)


@op
def TensorListScatterIntoExistingList(target: TensorList, rows: Value, indices: Value) -> TensorList:
    return _scattered(replace(target, grows=True), indices, rows)


@op.also("TensorListScatter")
def TensorListScatterV2(rows: Value, indices: Value, shape: Value, length: SizeArg = -1) -> TensorList:
    return _scattered(TensorList(rows.dtype, largest(length, 0), grows=True), indices, rows)


@op
def TensorListConcatV2(source: TensorList, shape: Value, leading: Value, *, element_dtype: int) -> Value:
    return _joined(source.stacked(_declared(shape)))


@op
def TensorArrayV3(
    length: SizeArg, *, dtype: int, element_shape: Any = None, dynamic_size: bool
) -> Sequence[Any]:
    return [TensorList(protos.dtype(dtype), largest(length, 0), element_shape, grows=dynamic_size)] * 2


@op
def TensorArrayReadV3(handle: Any, index: Value, flow: TensorList, *, dtype: int) -> Value:
    return flow.read(index)


@op
def TensorArrayWriteV3(handle: Any, index: Value, item: Value, flow: TensorList) -> TensorList:
    return flow.write(index[None], item[None])


@op
def TensorArrayScatterV3(handle: Any, indices: Value, rows: Value, flow: TensorList) -> TensorList:
    return _scattered(flow, indices, rows)


@op
def TensorArrayGatherV3(
    handle: Any, indices: Value, flow: TensorList, *, dtype: int, element_shape: Any = None
) -> Value:
    return _gathered(flow.stacked(element_shape), indices)


@op
def TensorArrayConcatV3(handle: Any, flow: TensorList, *, _node: Node) -> Value:
    return _joined(flow.stacked())


@op
def TensorArraySizeV3(handle: Any, flow: TensorList) -> Value:
    return TensorListLength(flow)
