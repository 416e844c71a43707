"""TFLite for legalised convolutions, pools and resizing."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.nn import functional

from bridge._builder import Dim, T, Value
from bridge._builder.graph.constants import literal
from bridge._builder.graph.nodes import Type
from bridge._builder.graph.sizes import pad_pairs
from bridge._builder.lowering.channels_last import channels_last
from bridge._builder.operations import windows
from bridge._builder.operations.tensors import move_axis
from bridge._builder.vocabulary import AVERAGE_POOLS, CONVS, MAX_POOLS, TRANSPOSED_CONVS
from bridge._builder.vocabulary.rules import Ints, registrar
from bridge._exporters.tflite import weights
from bridge._exporters.tflite.products import ROUNDINGS
from bridge._exporters.tflite.writer import Writer, writes
from bridge._runtime.fixed_point.layers import SAME, VALID

_RULES: dict[Any, Any] = {}  # for the layer that a `channels_last` names
_writes = registrar(_RULES)


@writes(channels_last)
def _channels_last(w: Writer, x: Value, op: Any, *args: Any, **kwargs: Any) -> Value:
    return _RULES[op](w, x, *args, **kwargs)


def _planar(x: Value) -> Value:
    """TFLite has no ops for one spatial axis, so they get a height of 1."""
    return T.unsqueeze(x, 1) if x.ndim == 3 else x


def _layer(w: Writer, type: str, *inputs: Any, **options: Any) -> Value:
    batch, *rest = w.node.shape
    if len(rest) > 2:
        return w.op(type, *inputs, **options)
    return w.op(type, *inputs, like=Type(w.node.dtype, [batch, 1, *rest]), **options)[:, 0]


def _per_axis(pattern: str, numbers: Ints) -> dict[str, int]:
    numbers = [1, *numbers] if len(numbers) == 1 else numbers
    return dict(zip(map(pattern.format, "DHW"[-len(numbers) :]), numbers, strict=True))


def _padded(
    x: Value, fill: float, kernel: Any, stride: Ints, padding: Ints, dilation: Ints
) -> tuple[Value, int]:
    """The input and the op's padding: SAME if that does the work of `padding` and of a pad before it."""
    source = x
    pads: windows.Pads = [(0, 0), *((p, p) for p in padding), (0, 0)]
    if x.op is functional.pad and not any(padding) and x.args[2] == "constant" and (x.args[3] or 0) == fill:
        source, pads = x.args[0], pad_pairs(x, x.args[1])
    same = [(0, 0), *windows.same_pads(source.shape[1:-1], kernel, stride, dilation), (0, 0)]
    if (source is not x or any(padding)) and pads == same:
        return source, SAME
    return windows.pad(x, [*((p, p) for p in padding), (0, 0)], value=fill), VALID


def _unrounded(x: Value) -> Value | None:
    """`x` without the rounding that a hybrid kernel does itself. Padding with zeros does not affect that."""
    if x.op is functional.pad and x.args[2] == "constant" and not x.args[3]:
        pads, source = pad_pairs(x, x.args[1]), _unrounded(x.args[0])
        grows = all(not isinstance(amount, int) or amount >= 0 for amount in x.args[1])
        return windows.pad(source, pads) if source is not None and grows else None
    whole_items = x.op in ROUNDINGS and sorted(axis % x.ndim for axis in x.args[1]) == list(range(1, x.ndim))
    return x.args[0] if whole_items else None


@_writes(*CONVS)
def _conv(
    w: Writer, x: Value, weight: Value, bias: Any, stride: Ints, padding: Ints, dilation: Ints, groups: int
) -> Value:
    outputs, inputs, *kernel = weight.shape
    bias = literal(torch.zeros(int(outputs))) if bias is None else bias
    options: dict[str, Any] = _per_axis("stride{}", stride) | _per_axis("dilation{}Factor", dilation)
    type, channel_axis = "CONV_2D", 0
    filters: Any = _planar(move_axis(weight, 1, -1))
    if x.ndim == 5:
        type, filters = "CONV_3D", T.permute(weight, [2, 3, 4, 1, 0])
    elif inputs == 1 and groups > 1:
        type, channel_axis, filters = "DEPTHWISE_CONV_2D", 3, T.permute(filters, [3, 1, 2, 0])
        options["depthMultiplier"] = outputs // groups
    source = _unrounded(x) if x.ndim < 5 and not w.model.is_micro else None
    if source is not None and (integers := weights.hybrid(filters, channel_axis)):
        if groups > 1 and len(integers.scales) == 1:
            integers = replace(integers, scales=integers.scales * int(outputs), axis=channel_axis)
        x, filters = source, integers
    x, options["padding"] = _padded(x, 0.0, kernel, stride, padding, dilation)
    return _layer(w, type, _planar(x), filters, bias, **options)


@_writes(*TRANSPOSED_CONVS)
def _transposed_conv(w: Writer, x: Value, weight: Value, bias: Any, stride: Ints, *_: Any) -> Value:
    sizes = [(n - 1) * step + k for n, step, k in zip(x.shape[1:-1], stride, weight.shape[2:], strict=True)]
    shape = w.ints([x.shape[0], *[1, *sizes][-2:], weight.shape[1]])
    inputs = [shape, _planar(move_axis(weight, 0, -1)), _planar(x), *([] if bias is None else [bias])]
    return _layer(w, "TRANSPOSE_CONV", *inputs, padding=VALID, **_per_axis("stride{}", stride))


def pool(w: Writer, type: str, x: Value, kernel: Ints, stride: Ints, padding: int) -> Value:
    height, width = _per_axis("{}", kernel).values()
    window: dict[str, Any] = {"filterHeight": height, "filterWidth": width, **_per_axis("stride{}", stride)}
    return _layer(w, type, _planar(x), padding=padding, **window)


@_writes(*MAX_POOLS)
def _max_pool(w: Writer, x: Value, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints) -> Value:
    x, mode = _padded(x, -torch.inf, kernel, stride, padding, dilation)
    return pool(w, "MAX_POOL_2D", x, kernel, stride, mode)


@_writes(*AVERAGE_POOLS)
def _average_pool(
    w: Writer, x: Value, kernel: Ints, stride: Ints, padding: Ints, count_include_pad: bool
) -> Value:
    return pool(w, "AVERAGE_POOL_2D", x, kernel, stride, SAME if any(padding) else VALID)


@_writes(functional.interpolate)
def _interpolate(w: Writer, x: Value, size: Sequence[Dim], mode: str, align_corners: bool | None) -> Value:
    inputs = _planar(x), w.ints([1, *size][-2:])
    if mode == "nearest":
        return _layer(w, "RESIZE_NEAREST_NEIGHBOR", *inputs)
    return _layer(
        w, "RESIZE_BILINEAR", *inputs, alignCorners=bool(align_corners), halfPixelCenters=not align_corners
    )
