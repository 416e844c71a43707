"""Ragged tensors as variants, which is how `tf.map_fn` keeps their rows in lists."""

from collections.abc import Sequence

import torch

from bridge._builder import T, Value
from bridge._builder.operations.tensors import cast, from_sizes, require
from bridge._errors import Invalid
from bridge.frontends.tf import protos
from bridge.frontends.tf.graph import Node
from bridge.frontends.tf.lists import RaggedList
from bridge.frontends.tf.ops.ragged import RaggedGather
from bridge.frontends.tf.ops.table import op

DOMAIN = "variant"  # of the ops that stand in for the usual ones when the elements are variants


@op
def RaggedTensorToVariant(*inputs: Value, batched_input: bool) -> RaggedList:
    """Only as `tf.map_fn` uses it."""
    *levels, values = inputs
    if not batched_input:
        levels.insert(0, from_sizes([0, inputs[0].shape[0] - bool(levels)]))
    return RaggedList([*(cast(splits, torch.int64) for splits in levels), values])


@op
def RaggedTensorFromVariant(source: RaggedList, *, _node: Node) -> Sequence[Value]:
    """Only as `tf.map_fn` uses it."""
    if not 0 <= (skipped := len(source.parts) - 1 - _node.attr("output_ragged_rank")) <= 1:
        raise Invalid("its input has another number of ragged axes")
    *levels, values = source.parts[skipped:]
    return *(cast(splits, protos.dtype(_node.attr("Tsplits"))) for splits in levels), values


def _same(source: RaggedList, shape: Value, *, _node: Node) -> RaggedList:
    return source


def _shape(source: RaggedList, *, out_type: int) -> Value:
    return from_sizes([source.length], protos.dtype(out_type))


def _read(source: RaggedList, index: Value, shape: Value, *, _node: Node) -> RaggedList:
    return RaggedList(RaggedGather(*source.parts, index[None], OUTPUT_RAGGED_RANK=len(source.parts) - 1))


def _written(target: RaggedList, index: Value, item: RaggedList, *, _node: Node) -> RaggedList:
    require(T.eq(cast(index, torch.int64), target.length), "ragged rows must be written in order")
    if not target.has_shape:
        return item
    *levels, values = zip(target.parts, item.parts, strict=True)
    return RaggedList([*(T.cat([old, new[1:] + old[-1]]) for old, new in levels), T.cat(values)])


op.add("Shape", _shape, DOMAIN)
op.add("TensorListFromTensor", _same, DOMAIN)
op.add("TensorListStack", _same, DOMAIN)
op.add("TensorListReserve", lambda shape, length, *, _node: RaggedList(), DOMAIN)
op.add("TensorListGetItem", _read, DOMAIN)
op.add("TensorListSetItem", _written, DOMAIN)
