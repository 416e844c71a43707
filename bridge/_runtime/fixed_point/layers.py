"""Products, convolutions, pools and resizing. Images and weights are laid out as in torch."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from bridge._runtime.fixed_point.arithmetic import (
    coarse_rescaler,
    divided,
    narrow_rescaled,
    rescaled,
    saturated,
)
from bridge._runtime.fixed_point.generic import apply, arange, cast, constant, largest, sums, taken, wide
from bridge._runtime.fixed_point.kernel import Operand
from bridge._runtime.quantization import Grid

SAME, VALID = 0, 1
Ints = Sequence[int]


def _pads(sizes: Ints, window: Ints, strides: Ints, padding: int, dilations: Ints = (1, 1)) -> list[Any]:
    """In the order of `F.pad`."""
    amounts: list[Any] = []
    for size, k, stride, dilation in zip(sizes, window, strides, dilations, strict=True):
        total = (
            torch.sym_max(dilation * (k - 1) - (size + (stride - 1)) % stride, 0) if padding == SAME else 0
        )
        amounts = [total // 2, total - total // 2, *amounts]
    return amounts


def _padded(x: Any, amounts: Ints, value: float = 0.0) -> Any:
    return apply(x, F.pad, amounts, "constant", value) if any(amount != 0 for amount in amounts) else x


def conv(x: Any, weight: Any, bias: Any = None, *, strides: Ints, dilations: Ints, padding: int) -> Any:
    """Of floats, or the sums of two `Operand`s."""
    image, filters = (part.q if isinstance(part, Operand) else part for part in (x, weight))
    pads = _pads(image.shape[2:], filters.shape[2:], strides, padding, dilations)
    is_even = all(isinstance(amount, int) for amount in pads) and pads[::2] == pads[1::2]
    window = strides, pads[::-2] if is_even else [0, 0], dilations, image.shape[1] // filters.shape[1]
    image = image if is_even else _padded(image, pads, float(x.zero if isinstance(x, Operand) else 0))
    if isinstance(x, Operand):
        return sums(image, x.zero, F.conv2d, filters, weight.zero, None, *window)
    return apply(image, F.conv2d, weight, bias, *window)


def transposed_conv(
    x: Any, weight: Any, bias: Any = None, *, sizes: Ints, strides: Ints, padding: int
) -> Any:
    if isinstance(x, Operand):
        y = sums(x.q, x.zero, F.conv_transpose2d, weight.q, weight.zero, None, strides, *_PLAIN)
    else:
        y = apply(x, F.conv_transpose2d, weight, None, strides, *_PLAIN)
    window = (weight.q if isinstance(x, Operand) else weight).shape[2:]
    left, _, top, _ = _pads(sizes, window, strides, padding)
    y = _padded(y, [-left, sizes[1] + left - y.shape[3], -top, sizes[0] + top - y.shape[2]])
    return y if bias is None else y + bias[:, None, None]


_PLAIN = [0, 0], [0, 0], 1, [1, 1]  # a transposed convolution's paddings, groups and dilation


def linear(x: Any, weight: Any, bias: Any = None) -> Any:
    if isinstance(x, Operand):
        return sums(x.q, x.zero, F.linear, weight.q, weight.zero)
    return apply(x, F.linear, weight, bias)


def matmul(a: Any, b: Any, adj_y: bool = False) -> Any:
    def right(x: Any) -> Any:
        return torch.permute(x, [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2]) if adj_y else x

    if (b.q if isinstance(b, Operand) else b).ndim == 2 and adj_y:
        return linear(a, b)
    return sums(a.q, a.zero, torch.matmul, right(b.q), b.zero) if isinstance(a, Operand) else a @ right(b)


def _biased(totals: Any, bias: Operand | None) -> Any:
    if bias is None:
        return totals
    return totals + bias.q if totals.dtype == bias.q.dtype else wide(totals) + wide(bias.q)


def exact_layer(layer: Callable[..., Any]) -> Callable[..., Any]:
    def run(y: Grid, x: Operand, weight: Operand, bias: Operand | None = None, **options: Any) -> Any:
        real = x.scale * weight.scale / y.scale
        if layer is not matmul:  # the channels of an image
            real, bias = np.reshape(real, [-1, 1, 1]), bias and bias._replace(q=bias.q[:, None, None])
        totals = _biased(layer(x, weight, **options), bias)
        if x.q.dtype == torch.int16 and (bias is None or bias.q.dtype == torch.int64):
            return coarse_rescaler(totals, real)(totals)
        terms = math.prod(weight.q.shape[1:]) if layer is conv else math.inf
        reach = terms * 256**x.q.dtype.itemsize * 256 + (largest(bias.q) if bias else 0)
        return narrow_rescaled(totals, real, reach, y)

    return run


def fully_connected(y: Grid, x: Operand, weight: Operand, bias: Operand | None = None) -> Any:
    """Alone among the layers, it scales its sums in float64."""
    totals = cast(_biased(linear(x, weight), bias), torch.float64)
    steps = totals * constant(totals, np.float64(x.scale * weight.scale / y.scale))
    half = torch.where(steps < 0, constant(steps, np.float64(_HALF * -1)), constant(steps, np.float64(_HALF)))
    return wide(torch.clamp(steps + half, -(2.0**31), 2.0**31))


_HALF = np.nextafter(0.5, 0)  # so that nothing short of a tie is rounded up


def svdf_state(y: Any, x: Any, features: Any, times: Any, bias: Any, state: Any, *, rank: int) -> Any:
    """Each filter's history, moved on by one step."""
    newest = linear(x, features)
    if isinstance(x, Operand):
        newest = saturated(rescaled(newest, x.scale * features.scale / state.scale), 16)
        state, times = state.centred, times.q
    history = torch.reshape(state, [state.shape[0], *times.shape])
    return torch.reshape(torch.cat([history[..., 1:], newest[..., None]], -1), state.shape)


def svdf(y: Any, x: Any, features: Any, times: Any, bias: Any, state: Any, *, rank: int) -> Any:
    history, is_exact = svdf_state(y, x, features, times, bias, state, rank=rank), isinstance(x, Operand)
    terms = history * torch.reshape(times.centred if is_exact else times, [-1])
    units, steps = (times.q if is_exact else times).shape
    totals = torch.sum(torch.reshape(terms, [terms.shape[0], units // rank, rank * steps]), [-1])
    if not is_exact:
        return totals + bias
    totals = cast(totals + bias.centred, torch.int32)
    return rescaled(totals, state.scale * times.scale / y.scale)


def _window_means(x: Any, window: Ints, strides: Ints, padding: int) -> tuple[Any, Any]:
    """With the padding as zeros, and the share of each window that is not padding."""
    pads = _pads(x.shape[2:], window, strides, padding)

    def pooled(x: Any) -> Any:
        return apply(_padded(x, pads), F.avg_pool2d, window, strides, [0, 0], count_include_pad=True)

    return pooled(x), pooled(x[:1, :1] * 0.0 + 1.0) if any(amount != 0 for amount in pads) else 1.0


def average_pool(x: Any, *, window: Ints, strides: Ints, padding: int) -> Any:
    means, shares = _window_means(x, window, strides, padding)
    return means if isinstance(shares, float) else means / shares


def exact_average_pool(y: Grid, x: Operand, *, window: Ints, strides: Ints, padding: int) -> Any:
    means, shares = _window_means(cast(x.q, torch.float64), window, strides, padding)
    size = window[0] * window[1]
    totals = wide(torch.round(means * size))
    counts = size if isinstance(shares, float) else wide(torch.round(shares * size))
    return divided(totals + torch.sign(totals) * (counts // 2), counts) - y.zero


def _bilinear(x: Any, places: Sequence[Any], one: int) -> Any:
    """`places` count `one` for each row and column. The order of the terms decides a float's last bit."""
    corners = []
    for axis, at in enumerate(places, 2):
        low, high = (wide(at // one), wide(-(-at // one)))
        low, high = (
            torch.minimum(torch.clamp(i, 0), constant(at, 0) + (x.shape[axis] - 1)) for i in (low, high)
        )
        share = torch.reshape(cast(at - cast(low, at.dtype) * one, x.dtype), [-1, *[1] * (3 - axis)])
        corners.append([(low, one - share), (high, share)])
    terms = [taken(taken(x, i, 2), j, 3) * a * b for j, b in corners[1] for i, a in corners[0]]
    return terms[0] + terms[1] + terms[2] + terms[3]


def _spans(x: Any, sizes: Ints, align_corners: bool) -> list[tuple[Any, Any, Any]]:
    """For each axis, the new indices and the old and the new length."""
    spans = []
    for old, new in zip(x.shape[2:], sizes, strict=True):
        lengths = (old - 1, torch.sym_max(new - 1, 1)) if align_corners else (old, new)
        spans.append((arange(x, new), *(constant(x, 0) + length for length in lengths)))
    return spans


def resize(x: Any, *, sizes: Ints, align_corners: bool = False, half_pixel_centers: bool = False) -> Any:
    places = []
    for span in _spans(x, sizes, align_corners):
        index, old, new = (cast(part, torch.float32) for part in span)
        places.append((index + 0.5) * (old / new) - 0.5 if half_pixel_centers else index * (old / new))
    return _bilinear(x, places, 1)


def exact_resize(y: Grid, x: Operand, *, sizes: Ints, **options: bool) -> Any:
    if x.q.dtype == torch.uint8:
        return wide(resize(cast(x.q, torch.float32), sizes=sizes, **options) + 0.5) - y.zero
    places = []
    for index, old, new in _spans(x.q, sizes, options.get("align_corners", False)):
        step = (old * 1024 + new // 2) // new
        places.append(index * step + (step // 2 - 512 if options.get("half_pixel_centers") else 0))
    totals = _bilinear(wide(x.q), places, 1024)
    return ((totals + (totals >> 63) + 2**19) >> 20) - y.zero
