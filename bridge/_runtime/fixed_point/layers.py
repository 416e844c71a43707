"""Products, convolutions, pools and resizing. Images and weights are laid out as in torch."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from bridge._runtime.fixed_point import arithmetic as fixed
from bridge._runtime.fixed_point.arithmetic import added, divided, rescaled, saturated
from bridge._runtime.fixed_point.generic import apply, arange, cast, constant, sums, taken, wide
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


def _product(op: Callable[..., Any], x: Any, weight: Any, *rest: Any) -> Any:
    """Of floats, or the sums of two `Operand`s."""
    if isinstance(x, Operand):
        return sums(x.q, x.zero, op, weight.q, weight.zero, *rest)
    return apply(x, op, weight, *rest)


def conv(x: Any, weight: Any, bias: Any = None, *, strides: Ints, dilations: Ints, padding: int) -> Any:
    pads = _pads(x.shape[2:], weight.shape[2:], strides, padding, dilations)
    if not all(isinstance(amount, int) for amount in pads) or pads[::2] != pads[1::2]:
        x = x._replace(q=_padded(x.q, pads, float(x.zero))) if isinstance(x, Operand) else _padded(x, pads)
        pads = [0] * 4
    return _product(F.conv2d, x, weight, bias, strides, pads[::-2], dilations, x.shape[1] // weight.shape[1])


def transposed_conv(
    x: Any, weight: Any, bias: Any = None, *, sizes: Ints, strides: Ints, padding: int
) -> Any:
    y = _product(F.conv_transpose2d, x, weight, None, strides, [0, 0], [0, 0], 1, [1, 1])
    left, _, top, _ = _pads(sizes, weight.shape[2:], strides, padding)
    y = _padded(y, [-left, sizes[1] + left - y.shape[3], -top, sizes[0] + top - y.shape[2]])
    return y if bias is None else y + bias[:, None, None]


linear = partial(_product, F.linear)


def matmul(a: Any, b: Any, adj_y: bool = False) -> Any:
    if adj_y and (rank := len(b.shape)) == 2:
        return linear(a, b)
    if adj_y:
        order = [*range(rank - 2), rank - 1, rank - 2]
        b = b._replace(q=torch.permute(b.q, order)) if isinstance(b, Operand) else torch.permute(b, order)
    return _product(torch.matmul, a, b)


def exact_layer(layer: Callable[..., Any]) -> Callable[..., Any]:
    def run(y: Grid, x: Operand, weight: Operand, bias: Operand | None = None, **options: Any) -> Any:
        real, offset = x.scale * weight.scale / y.scale, bias and bias.q
        if layer is not matmul:  # the channels of an image
            real, offset = np.reshape(real, [-1, 1, 1]), bias and bias.q[:, None, None]
        totals = layer(x, weight, **options)
        if x.q.dtype == torch.int16 and (bias is None or bias.q.dtype == torch.int64):
            return fixed.coarsely_rescaled(added(totals, offset), real)
        terms = math.prod(weight.q.shape[1:]) if layer is conv else math.inf
        return fixed.rescaled_sums(totals, offset, real, terms * 256**x.q.dtype.itemsize * 256, y)

    return run


def fully_connected(y: Grid, x: Operand, weight: Operand, bias: Operand | None = None) -> Any:
    """Alone among the layers, it scales its sums in float64."""
    totals = cast(added(linear(x, weight), bias and bias.q), torch.float64)
    steps = totals * constant(totals, np.float64(x.scale * weight.scale / y.scale))
    half = torch.where(steps < 0, constant(steps, np.float64(_HALF * -1)), constant(steps, np.float64(_HALF)))
    return wide(torch.clamp(steps + half, -(2.0**31), 2.0**31))


_HALF = np.nextafter(0.5, 0)  # so that nothing short of a tie is rounded up


def svdf_state(y: Any, x: Any, features: Any, times: Any, bias: Any, state: Any, *, rank: int) -> Any:
    """Each filter's history, moved on by one step."""
    newest = linear(x, features)
    if isinstance(x, Operand):
        newest = saturated(rescaled(newest, x.scale * features.scale / state.scale), 16)
        state = state.centred
    history = torch.reshape(state, [state.shape[0], *times.shape])
    return torch.reshape(torch.cat([history[..., 1:], newest[..., None]], -1), state.shape)


def svdf(y: Any, x: Any, features: Any, times: Any, bias: Any, state: Any, *, rank: int) -> Any:
    history, is_exact = svdf_state(y, x, features, times, bias, state, rank=rank), isinstance(x, Operand)
    terms = history * torch.reshape(times.centred if is_exact else times, [-1])
    units, steps = times.shape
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
