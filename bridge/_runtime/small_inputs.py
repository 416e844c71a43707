"""Torch calls that refuse an empty or a short input, made to take it as the sources' runtimes do.

A graph has one of these only where a size that it depends on is dynamic.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Ints = Sequence[int]


def _is_known(condition: Any) -> bool:
    """False for a condition on a size that data decides while torch traces."""
    if isinstance(condition, bool) and not torch.compiler.is_compiling():
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # it brings in sympy, at 35 MB

    return guard_or_false(condition)


def _is_empty(x: Tensor) -> bool:
    return isinstance(x, Tensor) and _is_known(x.numel() == 0)  # fx traces with proxies


def extreme(dtype: torch.dtype, highest: bool) -> float:
    if dtype == torch.bool:
        return highest
    if dtype.is_floating_point:
        return torch.inf if highest else -torch.inf
    return torch.iinfo(dtype).max if highest else torch.iinfo(dtype).min


def amax(x: Tensor, dim: Ints, keepdim: bool = False) -> Tensor:
    return _of_nothing(x, dim, keepdim, highest=False) if _is_empty(x) else torch.amax(x, [*dim], keepdim)


def amin(x: Tensor, dim: Ints, keepdim: bool = False) -> Tensor:
    return _of_nothing(x, dim, keepdim, highest=True) if _is_empty(x) else torch.amin(x, [*dim], keepdim)


def _of_nothing(x: Tensor, dim: Ints, keepdim: bool, highest: bool) -> Tensor:
    return x.sum(tuple(dim), keepdim, dtype=x.dtype) + extreme(x.dtype, highest)


def fft(x: Tensor, n: int, dim: int) -> Tensor:
    return _transformed(torch.fft.fft, x, n, dim)


def ifft(x: Tensor, n: int, dim: int) -> Tensor:
    return _transformed(torch.fft.ifft, x, n, dim)


def rfft(x: Tensor, n: int, dim: int) -> Tensor:
    return _transformed(torch.fft.rfft, x, n, dim)


def irfft(x: Tensor, n: int, dim: int) -> Tensor:
    return _transformed(torch.fft.irfft, x, n, dim)


def _transformed(transform: Callable[..., Tensor], x: Tensor, n: int, dim: int) -> Tensor:
    if not _is_empty(x):
        return transform(x, n, dim)
    zeros = transform(x.sum().expand([1] * x.ndim), n, dim)  # the sum keeps the result differentiable
    return zeros.repeat([1 if axis == dim % x.ndim else size for axis, size in enumerate(x.shape)])


STAND_INS: dict[Any, Any] = {torch.amax: amax, torch.amin: amin}
STAND_INS |= {torch.fft.fft: fft, torch.fft.ifft: ifft, torch.fft.rfft: rfft, torch.fft.irfft: irfft}
ORIGINALS = {stand_in: op for op, stand_in in STAND_INS.items()}


def pool(
    x: Tensor, kind: str, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints, overhang: bool
) -> Tensor:
    """`kind` is "max", "mean" or "padded mean". An axis that is shorter than the window gives no results,
    or with `overhang`, as in onnxruntime, one if it is short by less than a stride."""

    def run(x: Tensor, ceil_mode: bool = False) -> Tensor:
        op = getattr(F, f"{'max' if kind == 'max' else 'avg'}_pool{len(kernel)}d")
        more = {"dilation": dilation} if kind == "max" else {"count_include_pad": kind != "mean"}
        return op(x, kernel, stride, padding, ceil_mode=ceil_mode, **more)

    axes = zip(x.shape[2:], kernel, padding, dilation, strict=True) if isinstance(x, Tensor) else ()
    spare = [size + 2 * p - d * (k - 1) - 1 for size, k, p, d in axes]
    if not any(_is_known(room < 0) for room in spare):
        return run(x)
    counts = [
        room // s + 1 if room >= 0 else 1 if overhang and room > -s else 0
        for room, s in zip(spare, stride, strict=True)
    ]
    if 0 in counts:
        return x.flatten(2)[..., :0].reshape(*x.shape[:2], *counts)
    if kind == "padded mean":  # what overhangs counts too
        return run(F.pad(x, [amount for room in reversed(spare) for amount in (0, max(-room, 0))]))
    kept: tuple[Any, ...] = (..., *(slice(count) for count in counts))
    return run(x, ceil_mode=True)[kept]
