"""Rules for products, convolutions and pools. Each is a sum or a reduction over views of windows."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from bridge._builder.graph.nodes import Constant, Value
from bridge._builder.vocabulary import AVERAGE_POOLS, CONVS, MAX_POOLS
from bridge._native import tensors
from bridge._native.scheduling.integers import exact_product, folded, int8_product
from bridge._native.scheduling.movement import Padded, written
from bridge._native.scheduling.rules import INVALID, NO_EMITTER, Call, native, unless_float32
from bridge._native.scheduling.schedule import Schedule
from bridge._native.scheduling.windows import Ints, Windows, laid_out, product_of
from bridge._native.sizing import shape_of
from bridge._native.tensors import Formula, SummedAxis, Tensor, View
from bridge._runtime.integer import integer_conv, integer_matmul


@native(torch.matmul, unless=lambda a, b: NO_EMITTER if min(a.ndim, b.ndim) < 2 else unless_float32(a))
def _matmul(s: Schedule, node: Call, a: Tensor, b: Tensor) -> Tensor:
    if len(b.shape) == 2 and all(view.is_constant for view in tensors.views_in(b)):
        return _linear(s, node, a, tensors.permuted(b, [1, 0]), None)
    if tensors.is_call(a, torch.div):
        # A softmax leaves subnormal weights, each of which would stall a multiply-add for a hundred cycles.
        is_tiny = s.apply(torch.lt, s.apply(torch.abs, a), torch.finfo(a.dtype).smallest_normal)
        a = s.apply(torch.where, is_tiny, 0.0, a)
    rows, columns = s.held(folded(a)), folded(b)

    def product(columns: View) -> Formula:
        left = tensors.broadcast(tensors.sliced(rows, {len(rows.shape) - 1: range(1)}), node.shape)
        right = tensors.broadcast(tensors.sliced(columns, {len(columns.shape) - 2: range(1)}), node.shape)
        summed = SummedAxis(rows.shape[-1], rows.strides[-1], columns.strides[-2])
        return product_of(left, right, [summed], a.dtype)

    return product(laid_out(s, Padded.by_nothing(columns), [range(len(b.shape))], product))


@native(F.linear, unless=unless_float32)
def _linear(s: Schedule, node: Call, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    windows = _of_rows(x, weight.shape)
    y = _as_rows(_product(s, windows, tensors.reshaped(weight, windows.weight_shape)))
    return y if bias is None else s.apply(torch.add, y, tensors.broadcast(s.held(folded(bias)), y.shape))


def _unless_stored_matrix(a: Value, b: Value, a_zero: Value, b_zero: Value) -> str | None:
    is_stored = isinstance(b, Constant) and isinstance(b_zero, Constant) and b.ndim == 2
    is_by_row = a_zero.ndim <= a.ndim and a_zero.shape[-1:] in ((), (1,))
    return None if is_stored and is_by_row and b_zero.ndim < 2 else NO_EMITTER


@native(integer_matmul, unless=_unless_stored_matrix)
def _integer_matmul(s: Schedule, node: Call, a: Tensor, b: View, a_zero: Tensor, b_zero: View) -> Tensor:
    weights = (b.array().astype(np.int32) - b_zero.array().astype(np.int32)).T
    windows, zero = _of_rows(a, weights.shape), s.broadcast(a_zero, [*a.shape[:-1], 1])
    zero = tensors.reshaped(zero, [1, 1, 1, *a.shape[:-1]])
    return _as_rows(exact_product(s, windows, zero, weights.reshape(windows.weight_shape)))


def _of_rows(x: Tensor, weight_shape: Ints) -> Windows:
    """A linear layer is a convolution whose window is one element, with the rows as its axes."""
    last, ones = len(x.shape) - 1, [1] * (len(x.shape) - 1)
    x = tensors.reshaped(tensors.permuted(x, [last, *range(last)]), [1, x.shape[-1], *x.shape[:-1]])
    return Windows(Padded.by_nothing(x), (*weight_shape, *ones), ones, ones)


def _as_rows(y: Tensor) -> Tensor:
    y = tensors.reshaped(y, y.shape[2:])
    return tensors.permuted(y, [*range(1, len(y.shape)), 0])


def _unless_sound(positive: Ints, padding: Ints) -> str | None:
    """With other numbers, a window would reach outside its input."""
    return None if min(positive) > 0 and min(padding) >= 0 else INVALID


def _unless_conv(w: Value, stride: Ints, padding: Ints, dilation: Ints, groups: int) -> str | None:
    return _unless_sound([*stride, *dilation, groups], padding) or (
        INVALID if shape_of(w)[0] % groups else None
    )


@native(*CONVS, unless=lambda x, w, bias, *window: unless_float32(x) or _unless_conv(w, *window))
def _conv(
    s: Schedule, node: Call, x: Tensor | Padded, w: Tensor, bias: Tensor | None, *window: Any
) -> Tensor:
    """A `Padded` input is padded with zeros."""
    stride, padding, dilation, groups = window
    windows = Windows(_padded(x, padding, 0), w.shape, stride, dilation, groups)
    y = _product(s, windows, w)
    y = y if bias is None else s.apply(torch.add, y, windows.by_output(s.held(folded(bias))))
    channels_last = [0, *range(3, len(y.shape)), 1, 2]
    return tensors.reshaped(y, node.shape) or s.reshaped(s.copy(y, channels_last), node.shape)


def _unless_stored_filters(x: Value, w: Value, x_zero: Value, w_zero: Value, *window: Any) -> str | None:
    is_stored = all(isinstance(part, Constant) for part in (w, x_zero, w_zero))
    is_dense = window[-1] == 1 and x_zero.static_numel == 1 and x_zero.dtype == x.dtype
    return _unless_conv(w, *window) if is_stored and is_dense else NO_EMITTER


@native(integer_conv, unless=_unless_stored_filters)
def _integer_conv(
    s: Schedule, node: Call, x: Tensor, w: View, x_zero: View, w_zero: View, *window: Any
) -> Tensor:
    stride, padding, dilation, _ = window
    zeros = w_zero.array().astype(np.int32).reshape(-1, *[1] * (len(w.shape) - 1))
    windows = Windows(_padded(x, padding, 0), w.shape, stride, dilation)
    return tensors.reshaped(exact_product(s, windows, x_zero, w.array() - zeros), node.shape)


def _product(s: Schedule, windows: Windows, w: Tensor) -> Tensor:
    return int8_product(s, windows, w) or windows.float_product(s, s.held(folded(w)))


def _padded(x: Tensor | Padded, padding: Ints, value: float) -> Padded:
    x = x if isinstance(x, Padded) else Padded.by_nothing(x, value)
    return x._replace(widths=[(a + p, b + p) for (a, b), p in zip(x.widths, (0, 0, *padding), strict=True)])


def _unless_pool(
    x: Value, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints = (), count_include_pad: bool = True
) -> str | None:
    if any(padding) and not count_include_pad:
        return NO_EMITTER
    return _unless_sound([*kernel, *stride, *dilation], padding)


@native(*MAX_POOLS, *AVERAGE_POOLS, unless=_unless_pool)
def _pool(s: Schedule, node: Call, x: Tensor, *window: Ints, **_: Any) -> Tensor:
    is_max = node.op in MAX_POOLS
    kernel, stride, padding, dilation = window if is_max else (*window, [1] * len(window[0]))
    x = written(s, _padded(x, padding, -math.inf if is_max else 0)) if any(padding) else s.shared(x)
    places = zip(node.shape, range(len(x.shape)), (1, 1, *stride), strict=True)
    windows = tensors.restrided(x, [*places, *zip(kernel, range(2, len(x.shape)), dilation, strict=True)])
    y = s.reduced(torch.maximum if is_max else torch.add, windows, range(len(x.shape), len(windows.shape)))
    y = s.reshaped(y, node.shape)
    return y if is_max else s.apply(torch.div, y, math.prod(kernel))
