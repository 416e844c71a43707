"""The elementwise ops of one input. Each is a table of its results."""

import ctypes
import math
import sys
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from bridge._runtime.fixed_point import arithmetic as fixed
from bridge._runtime.fixed_point.arithmetic import halved, nearest, rescaled, saturated, single
from bridge._runtime.fixed_point.generic import apply
from bridge._runtime.fixed_point.kernel import CLAMPS
from bridge._runtime.quantization import Grid

Function = Callable[[Tensor], Tensor]
FLOATS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("QUANTIZE", "CONCATENATION", *CLAMPS), lambda x: x),
    **{name: getattr(torch, name.lower()) for name in ("ABS", "EXP", "LOG", "NEG", "RSQRT", "SQRT", "TANH")},
    "LOGISTIC": torch.sigmoid,
    "ELU": lambda x: apply(x, F.elu, 1.0),
    "GELU": lambda x, approximate=False: apply(x, F.gelu, approximate="tanh" if approximate else "none"),
    "HARD_SWISH": lambda x: apply(x, F.hardswish),
    "LEAKY_RELU": lambda x, alpha=0.0: apply(x, F.leaky_relu, alpha),
}


def every(dtype: torch.dtype) -> Tensor:
    return torch.arange(torch.iinfo(dtype).min, torch.iinfo(dtype).max + 1, device="cpu")


def _in_c(name: str, x: Tensor) -> Tensor:
    """LiteRT fills its tables from the C library, whose last bit can decide an entry."""
    function = getattr(ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None), f"{name}f")
    function.restype, function.argtypes = ctypes.c_float, [ctypes.c_float]
    return x.new_tensor(list(map(function, x.tolist())))


def _gelu(x: Tensor, approximate: bool = False) -> Tensor:
    if not approximate:
        return 0.5 * x * _in_c("erfc", x * -(0.5**0.5))
    return 0.5 * x * (1 + _in_c("tanh", (2 / math.pi) ** 0.5 * (x + 0.044715 * (x.double() ** 3).float())))


# With the roundings of LiteRT's float32.
IN_C: dict[str, Callable[..., Tensor]] = {
    **{name: partial(_in_c, name.lower()) for name in ("EXP", "LOG", "TANH")},
    "SQRT": lambda x: x.double().sqrt().float(),
    "RSQRT": lambda x: 1 / IN_C["SQRT"](x),
    "LOGISTIC": lambda x: 1 / (1 + _in_c("exp", -x)),
    "ELU": lambda x: torch.where(x < 0, _in_c("expm1", x), x),
    "GELU": _gelu,
}


@lru_cache(maxsize=256)
def table_of(name: str, x: Grid, y: Grid, **options: Any) -> Tensor:
    """Less the zero point, by the input's bits."""
    levels = _levels(name, every(x.dtype) - x.zero, x, y, options)
    return levels.clamp(-(2**17), 2**17).nan_to_num(-y.zero).int().roll(torch.iinfo(x.dtype).min)


def _levels(name: str, q: Tensor, x: Grid, y: Grid, options: dict[str, Any]) -> Tensor:
    is_wide, ratio = x.dtype == torch.int16, x.scale / y.scale
    match name:
        case "CONCATENATION":
            step = float(single(x.scale * single(1 / y.scale)))
            return nearest((q + x.zero) * step - float(single(x.zero * step)))
        case "ABS":
            return rescaled(q.abs(), ratio)
        case "NEG":  # which ignores the grids
            return (-q - x.zero).to(x.dtype).long() - y.zero
        case "LEAKY_RELU":
            slope = x.scale * options.get("alpha", 0.0) / y.scale
            return torch.where(q < 0, rescaled(q, slope), rescaled(q, ratio))
        case "HARD_SWISH":
            return _hard_swish(q << 7, x.scale / 128, y.scale)
        case "LOGISTIC" | "TANH" if is_wide:
            return squashed(q, x.scale, name == "TANH")
        case "RSQRT" if not is_wide:
            multiplier, exponent = fixed.inverse_root(q.clamp(min=1))
            roots = fixed.multiplied(torch.ones_like(q), multiplier, exponent + 20)
            return torch.where(q > 0, rescaled(roots, 2**-20 / (x.scale**0.5 * y.scale)), 255)
        case "SQRT":
            return torch.trunc(IN_C[name](q * x.scale) / y.scale)
    if name in ("QUANTIZE", *CLAMPS):
        return rescaled(q, ratio)
    limits = torch.iinfo(y.dtype)
    edge = {"LOG": (limits.min - y.zero) * y.scale, "RSQRT": limits.max * y.scale}.get(name)

    def function(real: Tensor) -> Tensor:
        result = IN_C[name](real, **options)
        return result if edge is None else torch.where(real > 0, result, edge)

    if is_wide:
        return interpolated(function, x, y.scale, torch.float32)
    return nearest(function(q * x.scale) * float(single(1 / y.scale)))


def interpolated(function: Function, x: Grid, scale: float, dtype: torch.dtype) -> Tensor:
    """Between 513 knots, each moved by half of the error in the middle of its segment."""
    ends = torch.tensor([-(2**15), 2**15 - 1], dtype=dtype, device="cpu")
    low, high = ((ends - x.zero) * x.scale).split(1)
    step = (high - low) / 512
    places = low + torch.arange(513, device="cpu") * step
    inverse = torch.tensor(2**16, device="cpu") / (ends * scale).diff()
    values, middles = function(places) * inverse, nearest(function(places + step / 2) * inverse)[:-1]
    errors = nearest((values[1:] + nearest(values[:-1])) / 2) - middles
    knots = torch.cat([nearest(values[:-1]) - nearest(errors / 2), nearest(function(high) * inverse)])
    knots, q = saturated(knots, 16).nan_to_num(0).long(), every(torch.int16) + 2**15
    slopes = knots.diff().short().long()
    return (knots[q >> 7] + ((slopes[q >> 7] * (q & 127) + 64) >> 7)).short().long()


def squashed(q: Tensor, scale: float, is_tanh: bool) -> Tensor:
    """The int16 sigmoid or tanh, which share 256 knots of the sigmoid at steps of 1/24."""
    curve = torch.sigmoid(torch.arange(513, dtype=torch.float64, device="cpu") / 48) * 2**16
    knots = (curve[:-1:2] * 0.75 + curve[1::2] / 2 - curve[2::2] / 4).round().long()
    knots[-1] = 2**16 - 1
    shift = int(np.clip(np.floor(np.log2(32767 / (scale * 3 * 4096))), 0, 31))
    at, bits = (q * min(int(scale * 3 * 4096 * 2**shift), 2**31) + (1 << shift >> 1)) >> shift, 9 - is_tanh
    index, rest = (at.abs() >> bits).clamp(max=254), at.abs() % 2**bits
    y = (knots[index] << bits) + rest * knots.diff()[index]
    y = torch.where(at.abs() >> bits > 254, 0xFFFF << 8 if is_tanh else 0x7FFF << 10, y)
    if is_tanh:
        return torch.where(at < 0, 2**23 + 127 - y, y - 2**23 + 128) >> 8
    return torch.where(at < 0, 2**25 + 511 - y, y + 512) >> 10


def _hard_swish(q: Tensor, step: float, scale: float) -> Tensor:
    def times(x: Tensor, multiplier: int) -> Tensor:
        return fixed.product(x, min((multiplier + 2**15) >> 16, 2**15 - 1), 16)

    multiplier, exponent = map(int, fixed.split(single(step / (3 / 2**15))))
    if exponent > 0:
        ramp = saturated(times(saturated(q << (exponent - 1), 16), multiplier) << 1, 16)
    else:
        ramp = halved(times(q, multiplier), -exponent)
    multiplier, exponent = map(int, fixed.split(single(step / scale)))
    return halved(fixed.divided(((ramp + 2**15) >> 1) * times(q, multiplier), 2**15), max(-exponent, 0))
