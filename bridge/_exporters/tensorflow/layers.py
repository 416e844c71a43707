"""Convolutions, pools and resizing, with their channels last."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional

from bridge._builder import Node
from bridge._builder.lowering.channels_last import LAYERS, channels_last, is_plain
from bridge._builder.vocabulary import AVERAGE_POOLS, CONVS, MAX_POOLS, TRANSPOSED_CONVS
from bridge._builder.vocabulary.rules import Ints, registrar
from bridge._exporters.tensorflow.ops import RULES, writes
from bridge._exporters.tensorflow.tensors import Tensor, ints, size_of, tf

_RULES: dict[Any, Any] = {}  # for the layer that a `channels_last` names
_layer = registrar(_RULES)


def has_kernel(node: Node) -> bool:
    """Whether `node` is a layer that TensorFlow can run and differentiate on a CPU."""
    if node.op not in LAYERS or node.op in CONVS:
        return node.op in (*CONVS, functional.batch_norm, channels_last)
    is_double, is_solid = node.args[0].dtype == torch.float64, node.args[0].ndim == 5
    lacks = (is_double or is_solid) if node.op is functional.interpolate else (is_double and is_solid)
    return is_plain(node) and (node.op in TRANSPOSED_CONVS or not lacks)


@writes(channels_last)
def _channels_last(x: Tensor, op: Any, *args: Any, **kwargs: Any) -> Tensor:
    return _RULES[op](x, *args, **kwargs)


def _padded(x: Tensor, padding: Ints, fill: float = 0) -> Tensor:
    return tf.pad(x, [(p, p) for p in (0, *padding, 0)], constant_values=fill) if any(padding) else x


def _filters(weight: Tensor) -> Tensor:
    return tf.transpose(weight, [*range(2, weight.shape.rank), 1, 0])


def _biased(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else tf.nn.bias_add(y, bias)


@_layer(*CONVS)
def _conv(
    x: Tensor, weight: Tensor, bias: Any, stride: Ints, padding: Ints, dilation: Ints, groups: int
) -> Tensor:
    """On a CPU no gradient takes groups, or strides beside dilation."""
    if {*weight.shape[2:], *stride, groups} == {1}:  # a product needs no transposed copy of the weight
        matrix = tf.squeeze(weight, list(range(2, x.shape.rank)))
        return RULES[functional.linear](_padded(x, padding), matrix, bias)
    x, filters = _padded(x, padding), _filters(weight)
    depthwise = groups > 1 and weight.shape[1] == 1
    strided = set(dilation) == {1} and (not depthwise or len(set(stride)) == 1)
    steps = list(stride) if strided else [1] * len(stride)
    if depthwise:
        y = _depthwise(x, filters, groups, steps[0], dilation)
    elif groups > 1:
        parts = zip(tf.split(x, groups, -1), tf.split(filters, groups, -1), strict=True)
        y = tf.concat([tf.nn.convolution(*part, steps, dilations=dilation) for part in parts], -1)
    else:
        y = tf.nn.convolution(x, filters, steps, dilations=dilation)
    if steps != list(stride):
        y = y[:, *(slice(None, None, step) for step in stride)]
    return _biased(y, bias)


def _depthwise(x: Tensor, filters: Tensor, groups: int, step: int, dilation: Ints) -> Tensor:
    if x.shape.rank == 3:
        return tf.squeeze(_depthwise(tf.expand_dims(x, 1), filters[None], groups, step, [1, *dilation]), 1)
    filters = tf.reshape(filters, ints([size_of(filters, 0), size_of(filters, 1), groups, -1]))
    return tf.nn.depthwise_conv2d(x, filters, [1, step, step, 1], "VALID", dilations=list(dilation))


@_layer(*TRANSPOSED_CONVS)
def _transposed_conv(x: Tensor, weight: Tensor, bias: Any, stride: Ints, *_: Any) -> Tensor:
    sizes = [(size_of(x, i) - 1) * step + size_of(weight, i + 1) for i, step in enumerate(stride, 1)]
    shape = tf.cast(ints([size_of(x, 0), *sizes, size_of(weight, 1)]), tf.int32)
    transposed = getattr(tf.nn, f"conv{len(stride)}d_transpose")
    return _biased(transposed(x, _filters(weight), shape, list(stride), "VALID"), bias)


@_layer(*MAX_POOLS)
def _max_pool(x: Tensor, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints) -> Tensor:
    return tf.nn.max_pool(_padded(x, padding, -torch.inf), list(kernel), list(stride), "VALID")


@_layer(*AVERAGE_POOLS)
def _average_pool(x: Tensor, kernel: Ints, stride: Ints, padding: Ints, count_include_pad: bool) -> Tensor:
    return tf.nn.avg_pool(x, list(kernel), list(stride), "VALID")


@_layer(functional.interpolate)
def _interpolate(x: Tensor, size: Sequence[Any], mode: str, align_corners: bool | None) -> Tensor:
    if len(size) == 1:
        return tf.squeeze(_interpolate(tf.expand_dims(x, 1), [1, *size], mode, align_corners), 1)
    centred = mode != "nearest" and not align_corners
    resize = tf.raw_ops.ResizeNearestNeighbor if mode == "nearest" else tf.raw_ops.ResizeBilinear
    size = tf.cast(ints(size), tf.int32)
    return resize(images=x, size=size, align_corners=bool(align_corners), half_pixel_centers=centred)
