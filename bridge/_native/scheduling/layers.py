"""Rules for products, convolutions and pools. Each is a sum or a reduction over views of windows."""

import math
from typing import Any

import torch
import torch.nn.functional as F

from bridge._builder.graph.nodes import Value
from bridge._builder.vocabulary import AVERAGE_POOLS, CONVS, MAX_POOLS
from bridge._native import tensors
from bridge._native.scheduling.integers import folded, int8_product
from bridge._native.scheduling.movement import Padded, written
from bridge._native.scheduling.rules import NO_EMITTER, native, unless_float32
from bridge._native.scheduling.schedule import Schedule
from bridge._native.scheduling.windows import Ints, Windows, laid_out, product_of
from bridge._native.tensors import Formula, Tensor, View


@native(torch.matmul, unless=lambda a, b: NO_EMITTER if min(a.ndim, b.ndim) < 2 else unless_float32(a))
def _matmul(s: Schedule, node: Any, a: Tensor, b: Tensor) -> Tensor:
    if len(b.shape) == 2 and all(view.is_constant for view in tensors.views_in(b)):
        return _linear(s, node, a, tensors.permuted(b, [1, 0]), None)
    if isinstance(a, Formula) and a.op is torch.div:
        # A softmax leaves subnormal weights, each of which would stall a multiply-add for a hundred cycles.
        is_tiny = s.apply(torch.lt, s.apply(torch.abs, a), torch.finfo(a.dtype).smallest_normal)
        a = s.apply(torch.where, is_tiny, 0.0, a)
    rows, columns = s.held(folded(a)), folded(b)

    def product(columns: View) -> Formula:
        left = tensors.broadcast(tensors.sliced(rows, {len(rows.shape) - 1: range(1)}), node.shape)
        right = tensors.broadcast(tensors.sliced(columns, {len(columns.shape) - 2: range(1)}), node.shape)
        return product_of(left, right, [(rows.shape[-1], rows.strides[-1], columns.strides[-2])], a.dtype)

    return product(laid_out(s, Padded.by_nothing(columns), [range(len(b.shape))], product))


@native(F.linear, unless=unless_float32)
def _linear(s: Schedule, node: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A convolution whose window is one element, with the rows as its axes."""
    last, ones = len(x.shape) - 1, [1] * (len(x.shape) - 1)
    x = tensors.reshaped(tensors.permuted(x, [last, *range(last)]), [1, x.shape[-1], *x.shape[:-1]])
    y = _conv(s, node, x, tensors.reshaped(weight, [*weight.shape, *ones]), bias, ones, [0] * last, ones, 1)
    return tensors.permuted(tensors.selected(y, 0, 0), [*range(1, last + 1), 0])


@native(*CONVS, unless=unless_float32)
def _conv(
    s: Schedule, node: Any, x: Tensor | Padded, w: Tensor, bias: Tensor | None, *options: Any
) -> Tensor:
    """A `Padded` input is padded with zeros."""
    stride, padding, dilation, groups = options
    windows = Windows(_padded(x, padding, 0), w.shape, stride, dilation, groups)
    y = int8_product(s, windows, w) or windows.float_product(s, s.held(folded(w)))
    y = y if bias is None else s.apply(torch.add, y, windows.by_output(s.held(folded(bias))))
    shape = [x.shape[0], w.shape[0], *windows.counts]
    return tensors.reshaped(y, shape) or s.reshaped(s.copy(y, [0, *range(3, len(y.shape)), 1, 2]), shape)


def _padded(x: Tensor | Padded, padding: Ints, value: float) -> Padded:
    x = x if isinstance(x, Padded) else Padded.by_nothing(x, value)
    return x._replace(widths=[(a + p, b + p) for (a, b), p in zip(x.widths, (0, 0, *padding), strict=True)])


def _unless_padding_counts(x: Value, *window: Ints, count_include_pad: bool) -> str | None:
    return None if count_include_pad or not any(window[2]) else NO_EMITTER


@native(*MAX_POOLS)
@native(*AVERAGE_POOLS, unless=_unless_padding_counts)
def _pool(s: Schedule, node: Any, x: Tensor, *window: Ints, **_: Any) -> Tensor:
    is_max = node.op in MAX_POOLS
    kernel, stride, padding, dilation = window if is_max else (*window, [1] * len(window[0]))
    x = written(s, _padded(x, padding, -math.inf if is_max else 0)) if any(padding) else s.shared(x)
    places = zip(node.shape, range(node.ndim), (1, 1, *stride), strict=True)
    windows = tensors.restrided(x, [*places, *zip(kernel, range(2, node.ndim), dilation, strict=True)])
    y = s.reduced(torch.maximum if is_max else torch.add, windows, range(node.ndim, len(windows.shape)))
    y = s.reshaped(y, node.shape)
    return y if is_max else s.apply(torch.div, y, math.prod(kernel))
