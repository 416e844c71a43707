"""Rewrites convolutions, pools and resizing into what TFLite has: channels last, in two dimensions or fewer.

Before: `conv(relu(conv(x)))`. After: `permute(channels_last(relu(channels_last(permute(x), conv)), conv))`.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional

from bridge._builder import Block, Constant, Node, T, Value, call, vocabulary
from bridge._builder.graph.nodes import Type
from bridge._builder.graph.sizes import product
from bridge._builder.operations import windows
from bridge._builder.operations.tensors import along, cast, full, move_axis, reduce
from bridge._builder.programs.layout import cancel_transposes
from bridge._builder.programs.program import Program, Rewriter, rewrite
from bridge._builder.vocabulary import AVERAGE_POOLS, CONVS, MAX_POOLS, TRANSPOSED_CONVS
from bridge._errors import BridgeError, Unsupported
from bridge._exporters.tflite.products import ROUNDINGS, centred, sums_exactly
from bridge._runtime import integer

Ints = Sequence[int]


def channels_last(x: torch.Tensor, op: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    """A call that only this writer records."""
    return op(x.movedim(-1, 1), *args, **kwargs).movedim(1, -1)


def _channels_last_type(x: Value, op: Any, *args: Any, **kwargs: Any) -> Type:
    first = Value(Type(x.dtype, [x.shape[0], x.shape[-1], *x.shape[1:-1]]))
    dtype, (batch, channels, *sizes) = vocabulary.RULES[op](first, *args, **kwargs)
    return Type(dtype, [batch, *sizes, channels])


vocabulary.RULES[channels_last] = _channels_last_type


def legalised(program: Program) -> Program:
    blocks = [program.body]
    for node in program.body.walk():
        blocks += [arg for arg in node.args if isinstance(arg, Block)]
    readers = Counter(x for block in blocks for node in block.nodes for x in node.inputs)
    readers.update(x for block in blocks for x in block.results)

    def rule(rewriter: Rewriter, node: Node) -> Value | None:
        try:
            if node.op is functional.batch_norm:
                return _batch_norm(readers[node.args[0]] == 1, *rewriter.new(node.args), **node.kwargs)
            if node.op in _REWRITES:
                return _REWRITES[node.op](node.op, *rewriter.new(node.args), **node.kwargs)
        except Unsupported as error:
            raise BridgeError(
                f"cannot write {node.op.__name__} at {node.label!r} as TFLite: {error}"
            ) from error
        return None

    return cancel_transposes(rewrite(program, rule))


def _last(op: Any, x: Value, *args: Any, **kwargs: Any) -> Value:
    return move_axis(call(channels_last, move_axis(x, 1, -1), op, *args, **kwargs), -1, 1)


def _rounding(op: Any, x: Value, dims: Ints) -> Value | None:
    whole_items = x.ndim > 2 and sorted(axis % x.ndim for axis in dims) == list(range(1, x.ndim))
    return move_axis(call(op, move_axis(x, 1, -1), dims), -1, 1) if whole_items else None


def _batch_norm(
    alone: bool, x: Value, mean: Value, var: Value, weight: Value, bias: Value, eps: float
) -> Value:
    """It goes into the weights of a convolution whose result it `alone` reads."""
    scale = weight / T.sqrt(var + eps)
    layer = x.args[0] if x.op is torch.permute else x
    if alone and layer.op is channels_last and layer.args[1] in CONVS and x is move_axis(layer, -1, 1):
        source, op, filters, offset, *rest = layer.args
        if isinstance(filters, Constant):
            offset = (-mean if offset is None else offset - mean) * scale + bias
            return move_axis(
                call(layer.op, source, op, filters * along(scale, 0, x.ndim), offset, *rest), -1, 1
            )
    return x * along(scale, 1, x.ndim) + along(bias - mean * scale, 1, x.ndim)


def _conv(
    op: Any, x: Value, weight: Value, bias: Any, stride: Ints, padding: Ints, dilation: Ints, groups: int
) -> Value:
    if x.ndim < 5 or groups == 1:
        return _last(op, x, weight, bias, stride, padding, dilation, groups)
    inputs, outputs = x.shape[1] // groups, weight.shape[0] // groups
    parts = [
        _last(
            op,
            x[:, g * inputs : (g + 1) * inputs],
            weight[g * outputs : (g + 1) * outputs],
            None,
            stride,
            padding,
            dilation,
            1,
        )
        for g in range(groups)
    ]
    return T.cat(parts, 1) if bias is None else T.cat(parts, 1) + along(bias, 1, x.ndim)


def _transposed_conv(
    op: Any,
    x: Value,
    weight: Value,
    bias: Any,
    stride: Ints,
    padding: Ints,
    extra: Ints,
    groups: int,
    dilation: Ints,
) -> Value:
    zeros, ones = [0] * len(stride), [1] * len(stride)
    if x.ndim < 5 and groups == 1 and set(dilation) == {1} and all(map(int.__le__, extra, padding)):
        y = _last(op, x, weight, bias, stride, zeros, zeros, 1, dilation)
        return windows.pad(y, [(-p, e - p) for p, e in zip(padding, extra, strict=True)])
    # Otherwise it is a convolution, with a mirrored filter, of the input with zeros between its samples.
    for axis, step in enumerate(stride, 2):
        spaced = windows.pad(T.unsqueeze(x, axis + 1), [(0, step - 1), *[(0, 0)] * (x.ndim - axis - 1)])
        x = (
            x
            if step == 1
            else T.reshape(spaced, [*x.shape[:axis], x.shape[axis] * step, *x.shape[axis + 1 :]])
        )
    inputs, outputs, *kernel = weight.shape
    axes = zip(kernel, stride, padding, extra, dilation, strict=True)
    x = windows.pad(x, [(d * (k - 1) - p, d * (k - 1) - p + e - (s - 1)) for k, s, p, e, d in axes])
    weight = move_axis(T.reshape(weight, [groups, inputs // groups, outputs, *kernel]), 2, 1)
    weight = T.flip(T.reshape(weight, [groups * outputs, inputs // groups, *kernel]), list(range(2, x.ndim)))
    return _conv(CONVS[x.ndim - 3], x, weight, bias, ones, zeros, dilation, groups)


def _max_pool(op: Any, x: Value, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints) -> Value:
    if x.ndim < 5 and set(dilation) == {1}:
        return _last(op, x, kernel, stride, padding, dilation)
    x = windows.pad(x, [(p, p) for p in padding], value=-torch.inf)
    return reduce(torch.amax, windows.windows(x, kernel, stride, dilation), [-1], False)


def _average_pool(
    op: Any, x: Value, kernel: Ints, stride: Ints, padding: Ints, count_include_pad: bool
) -> Value:
    pads, ones = [(p, p) for p in padding], [1] * len(kernel)
    if x.ndim < 5 and not count_include_pad and windows.same_pads(x.shape[2:], kernel, stride, ones) == pads:
        return _last(op, x, kernel, stride, padding, count_include_pad=False)

    def padded_mean(t: Value) -> Value:
        if x.ndim < 5:
            return _last(op, windows.pad(t, pads), kernel, stride, [0] * len(kernel), count_include_pad=True)
        return reduce(torch.mean, windows.windows(windows.pad(t, pads), kernel, stride, ones), [-1], False)

    if count_include_pad or not any(padding):
        return padded_mean(x)
    return padded_mean(x) / padded_mean(full([1, 1, *x.shape[2:]], 1.0, x.dtype))


def _interpolate(op: Any, x: Value, size: Any, mode: str, align_corners: bool | None) -> Value:
    if mode not in ("nearest", "linear", "bilinear", "trilinear"):
        raise Unsupported(f"TFLite cannot resize with mode {mode!r}")
    if x.ndim < 5:
        return _last(op, x, size, mode=mode, align_corners=align_corners)
    (batch, channels, depth, *plane), area = x.shape, product(size[1:])
    how: dict[str, Any] = {"mode": mode.replace("tri", "bi"), "align_corners": align_corners}
    planes = _last(op, T.reshape(x, [batch, channels * depth, *plane]), size[1:], **how)
    volumes = _last(op, T.reshape(planes, [batch, channels, depth, area]), [size[0], area], **how)
    return T.reshape(volumes, [batch, channels, *size])


def _integer_conv(op: Any, x: Value, weight: Value, x_zero: Value, weight_zero: Value, *window: Any) -> Value:
    if not sums_exactly(T.reshape(weight, [weight.shape[0], -1]), T.reshape(weight_zero, [-1, 1]), axis=1):
        raise Unsupported("its sums may exceed the integers that float32 holds")
    filters = centred(weight, along(weight_zero, 0, weight.ndim))
    return cast(T.round(_conv(CONVS[x.ndim - 3], centred(x, x_zero), filters, None, *window)), torch.int32)


_REWRITES: dict[Any, Any] = {
    integer.integer_conv: _integer_conv,
    **dict.fromkeys(ROUNDINGS, _rounding),
    **dict.fromkeys(CONVS, _conv),
    **dict.fromkeys(TRANSPOSED_CONVS, _transposed_conv),
    **dict.fromkeys(MAX_POOLS, _max_pool),
    **dict.fromkeys(AVERAGE_POOLS, _average_pool),
    functional.interpolate: _interpolate,
}
REWRITTEN = (*_REWRITES, functional.batch_norm)
