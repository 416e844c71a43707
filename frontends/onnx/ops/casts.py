"""Conversions between element types."""

from typing import Literal

import torch
from onnx import TensorProto
from torch import Tensor

from bridge._builder import T, Value, call
from bridge._builder.formats.onnx_types import FLOAT8_DTYPES, NARROW_TYPES, ONNX_DTYPES
from bridge._builder.graph.constants import literal
from bridge._builder.operations.tensors import cast, reinterpreted
from bridge._errors import Invalid
from bridge.frontends.onnx import protos
from bridge.frontends.onnx.ops.table import geometric, op
from bridge.frontends.onnx.values import Narrow, plain

RoundMode = Literal["up", "down", "nearest"]

# The bits after the point, the smallest normal number and the largest number.
_MINIFLOATS = {23: (1, 1.0, 6.0), 27: (3, 1.0, 7.5), 28: (2, 0.25, 28.0)}


def code_of(x: Value | Narrow) -> int:
    return x.code if isinstance(x, Narrow) else ONNX_DTYPES[x.dtype]


def integer_range(code: int) -> tuple[int, int]:
    info = torch.iinfo(protos.holder(code))
    dropped = info.bits - NARROW_TYPES[code].bits if code in NARROW_TYPES else 0
    return info.min >> dropped, info.max >> dropped


def _power_below(x: Value) -> Value:
    """The greatest power of two that is at most `x`, a positive float64."""
    near = T.pow(literal(2.0, torch.float64), T.round(T.log(x) * 1.4426950408889634))
    return T.where(near > x, near * 0.5, near)


def _to_float8(x: Value, dtype: torch.dtype, saturate: int) -> Value:
    largest = torch.finfo(dtype).max
    if saturate:
        return T.clamp(x, -largest, largest)
    # torch saturates this one type. 464 is the last number that rounds to its largest.
    return T.where(T.abs(x) > 464.0, torch.nan, x) if dtype == torch.float8_e4m3fn else x


def _to_minifloat(x: Value, digits: int, smallest: float, largest: float) -> Value:
    x = T.clamp(T.where(T.isnan(x), 0.0, x), -largest, largest)  # these types have no NaN
    step = _power_below(T.maximum(T.abs(x), smallest)) / 2**digits
    return T.round(x / step) * step


def _to_power(x: Value, saturate: int, round_mode: str) -> Value:
    size = T.clamp(T.abs(x), 2.0**-127, 2.0**127)
    below = _power_below(size)
    up = {"up": size > below, "nearest": size >= below * 1.5, "down": literal(False)}[round_mode]
    power = T.where(up, below * 2.0, below)
    return power if saturate else T.where(T.eq(size, x), power, torch.nan)


@op
def Cast(x: Value | Narrow, *, to: int, saturate: int = 1, round_mode: RoundMode = "up") -> Value | Narrow:
    """Not to or from strings."""
    y, holder = plain(x), protos.holder(to)
    if to not in NARROW_TYPES:
        is_size = y.dtype.is_floating_point and holder in (torch.int32, torch.int64) and y.op is not None
        return cast(geometric(y) if is_size else y, holder)
    if to in FLOAT8_DTYPES:
        y = _to_float8(call(Tensor.to, y, torch.float32), holder, saturate)
    elif to in _MINIFLOATS:
        y = call(Tensor.to, _to_minifloat(call(Tensor.to, y, torch.float64), *_MINIFLOATS[to]), torch.float32)
    elif to == TensorProto.FLOAT8E8M0:
        y = _to_power(call(Tensor.to, y, torch.float64), saturate, round_mode)
    else:
        low, high = integer_range(to)
        if y.dtype.is_floating_point:  # out of range is undefined, and ONNX's own conversion gives zero
            y = call(Tensor.to, y, torch.float64)
            y = T.where((y >= low) & (y <= high), y, 0.0)
        y = (cast(y, torch.int64) - low) % (high - low + 1) + low
    return Narrow(call(Tensor.to, y, holder), to)


@op
def CastLike(
    x: Value | Narrow, like: Value | Narrow, *, saturate: int = 1, round_mode: RoundMode = "up"
) -> Value | Narrow:
    """Not to or from strings."""
    return Cast(x, to=code_of(like), saturate=saturate, round_mode=round_mode)


@op
def BitCast(x: Value, *, to: int) -> Value:
    """Not to or from float8 and sub-byte types."""
    if (dtype := protos.dtype(to)).itemsize != x.dtype.itemsize:
        raise Invalid(f"{x.dtype} and {dtype} differ in width")
    signed = getattr(torch, f"int{8 * dtype.itemsize}")
    bits = reinterpreted(x, signed) if x.dtype.is_floating_point else cast(x, signed)
    return reinterpreted(bits, dtype) if dtype.is_floating_point else cast(bits, dtype)
