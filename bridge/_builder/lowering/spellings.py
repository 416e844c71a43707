"""Calls that no format has, spelled in calls that every writer knows."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional

from bridge._builder.graph.nodes import Value
from bridge._builder.recorder.record import F, T
from bridge._runtime import int8


def _log1p(x: Value) -> Value:
    """Dividing by the part of x that survived 1 + x restores the digits that it lost."""
    u = x + 1.0
    return T.where(T.eq(u, 1.0) | T.eq(x, math.inf), x, T.log(u) * (x / (u - 1.0)))


def _expm1(x: Value) -> Value:
    half = T.tanh(x * 0.5)
    return T.where(T.abs(x) < 1.0, half * 2.0 / (1.0 - half), T.exp(x) - 1.0)


def _round_rows(x: Value, dims: Sequence[int]) -> Value:
    peak = T.amax(T.abs(x), dims, True)
    scaled = x * T.where(127.0 / peak < math.inf, 127.0 / peak, 0.0)
    return T.sign(scaled) * T.floor(T.abs(scaled) + 0.5) * (peak / 127.0)


def _round_rows_asymmetric(x: Value, dims: Sequence[int]) -> Value:
    low, high = T.minimum(T.amin(x, dims, True), 0.0), T.maximum(T.amax(x, dims, True), 0.0)
    scale = T.where(high > low, (high - low) / 255.0, 1.0)
    zero = T.floor(0.5 - low / scale)
    return (T.clamp(T.floor(x / scale + zero + 0.5), 0.0, 255.0) - zero) * scale


def _round_whole(x: Value, dims: Sequence[int]) -> Value:
    axes = list(range(x.ndim))
    low, high = T.minimum(T.amin(x, axes, True), 0.0), T.maximum(T.amax(x, axes, True), 0.0)
    scale = T.where(high > low, (high - low) / 255.0, 1.0)
    zero = T.round(-low / scale)
    return (T.clamp(T.round(x / scale) + zero, 0.0, 255.0) - zero) * scale


SPELLINGS: dict[Any, Callable[..., Value]] = {
    torch.clone: lambda x: x,
    torch.isinf: lambda x: T.eq(T.abs(x), math.inf),
    torch.log1p: _log1p,
    torch.expm1: _expm1,
    functional.silu: lambda x: x * T.sigmoid(x),
    functional.mish: lambda x: x * T.tanh(F.softplus(x)),
    int8.round_rows: _round_rows,
    int8.round_rows_asymmetric: _round_rows_asymmetric,
    int8.round_whole: _round_whole,
}
