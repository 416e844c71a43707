"""Integers that stand for real numbers: `q` means `(q - zero) * scale`.

A scale and a zero point broadcast against their tensor, so their shape says which axis they follow.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.overrides import handle_torch_function, has_torch_function_unary

from bridge._runtime.precision import widen

# "any" is for a source whose own runtimes differ. It is "even" here, and a back end may choose.
Ties = Literal["even", "up", "away", "any"]


class Grid(NamedTuple):
    """One scale and zero point for a whole tensor."""

    dtype: torch.dtype
    scale: float
    zero: int


class Levels(NamedTuple):
    dtype: torch.dtype  # that holds them
    lowest: float
    highest: float


def _levels_of(name: str) -> Levels:
    dtype = getattr(torch, name)
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return Levels(dtype, float(limits.min), float(limits.max))


_FLOAT8 = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")
LEVELS = {name: _levels_of(name) for name in ("int8", "uint8", "int16", "uint16", "int32", *_FLOAT8)}
LEVELS |= {f"int{bits}": Levels(torch.int8, -(2.0 ** (bits - 1)), 2.0 ** (bits - 1) - 1) for bits in (2, 4)}
LEVELS |= {f"uint{bits}": Levels(torch.uint8, 0.0, 2.0**bits - 1) for bits in (2, 4)}
LEVELS["narrow_int8"] = Levels(torch.int8, -127.0, 127.0)


def kept_whole(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """An exporter that traces a module sees one call, and not its arithmetic."""

    @wraps(function)
    def whole(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if has_torch_function_unary(x):
            return handle_torch_function(whole, (x,), x, *args, **kwargs)
        return function(x, *args, **kwargs)

    return whole


@kept_whole
def quantize(x: Tensor, scale: Tensor, zero: Tensor | None, levels: str, *, ties: Ties = "even") -> Tensor:
    """The nearest of `LEVELS[levels]`."""
    return _nearest(widen(x / scale), zero, levels, ties).clamp(*LEVELS[levels][1:]).to(LEVELS[levels].dtype)


@kept_whole
def dequantize(q: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    values = q.to(scale.dtype)
    return (values if zero is None else values - zero.to(scale.dtype)) * scale


@kept_whole
def fake_quantize(
    x: Tensor, scale: Tensor, zero: Tensor | None, levels: str, *, ties: Ties = "even"
) -> Tensor:
    """`dequantize(quantize(x))`. Gradients pass straight through, except where `x` saturates."""
    (dtype, lowest, highest), steps = LEVELS[levels], widen(x / scale)
    nearest = _nearest(steps.detach(), zero, levels, ties)
    held = nearest.clamp(lowest, highest)
    q = held.to(dtype).to(steps.dtype) if dtype.is_floating_point else held
    return dequantize(_passing(q, steps, lambda: held == nearest), scale, zero)


@kept_whole
def fake_quantize_range(
    x: Tensor,
    high: Tensor,
    low: Tensor,
    inverse: Tensor,
    scale: Tensor,
    *,
    ties: Ties = "up",
    form: Literal["product", "shifted product", "shifted quotient"] = "product",
) -> Tensor:
    """TensorFlow's form: `x`, held between two multiples of `scale`, becomes the nearest multiple.

    `inverse` is about `1 / scale`. `form` is the source's own arithmetic, which decides near a tie. Beyond an
    end, that end gets the gradient. An empty range passes all of it to `x`.
    """
    held, start = x.detach().clamp(low.detach(), high.detach()), low.detach()
    if form == "product":
        steps = held * inverse
    else:
        steps = (held - start) * inverse if form == "shifted product" else (held - start) / scale
        steps = steps - torch.floor(0.5 - start * inverse)
    y = (rounded(steps, ties) * scale).detach().to(x.dtype)
    y = _passing(y, x, lambda: ((low <= x) & (x <= high)) | (low == high))
    y = _passing(y, low, lambda: (x < low) & (low != high))
    return _passing(y, high, lambda: (x > high) & (low != high))


@kept_whole
def requantize(
    sums: Tensor, multiplier: Tensor, zero: Tensor | None, levels: str, *, units: tuple[float, float]
) -> Tensor:
    """An integer product's int32 `sums` as the next layer's integers.

    `units` are the scales of the product's input and of this result. They matter to writers only.
    """
    nearest = _nearest(sums.to(multiplier.dtype) * multiplier, zero, levels, "even")
    return nearest.clamp(*LEVELS[levels][1:]).to(LEVELS[levels].dtype)


CALLS = {f.__name__: f for f in (quantize, dequantize, fake_quantize, fake_quantize_range, requantize)}


def rounded(steps: Any, ties: str) -> Any:
    """Of tensors, or of the builder's values."""
    if ties == "up":
        return torch.floor(steps + 0.5)
    even = torch.round(steps)
    if ties != "away":
        return even
    return torch.where(torch.eq(abs(steps - even), 0.5), steps + torch.sign(steps) * 0.5, even)


def _nearest(steps: Tensor, zero: Tensor | None, levels: str, ties: Ties) -> Tensor:
    """It may be out of range. Float levels are left for a cast to round."""
    steps = steps if LEVELS[levels].dtype.is_floating_point else rounded(steps, ties)
    return steps if zero is None else steps + zero.to(steps.dtype)


def has_slopes(x: Tensor) -> bool:
    return (x.requires_grad and torch.is_grad_enabled()) or forward_ad._current_level >= 0


def _passing(y: Tensor, x: Tensor, where: Callable[[], Tensor]) -> Tensor:
    """`y`, whose gradient also reaches `x` in those places. An exported program may be trained later."""
    if not (torch.compiler.is_compiling() or has_slopes(x)):
        return y
    return y + torch.where(where() & x.isfinite(), x - x.detach(), 0).to(y.dtype)
