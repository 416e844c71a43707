"""The rounding of a hybrid layer's input, in plain arithmetic."""

import math
from collections.abc import Sequence

from bridge._builder.graph.nodes import Value
from bridge._builder.lowering.table import decomposes
from bridge._builder.recorder.record import T
from bridge._runtime import int8


@decomposes(int8.round_rows)
def _round_rows(x: Value, dims: Sequence[int]) -> Value:
    peak = T.amax(T.abs(x), dims, True)
    scaled = x * T.where(127.0 / peak < math.inf, 127.0 / peak, 0.0)
    return T.sign(scaled) * T.floor(T.abs(scaled) + 0.5) * (peak / 127.0)


@decomposes(int8.round_rows_asymmetric)
def _round_rows_asymmetric(x: Value, dims: Sequence[int]) -> Value:
    low, high = T.minimum(T.amin(x, dims, True), 0.0), T.maximum(T.amax(x, dims, True), 0.0)
    scale = T.where(high > low, (high - low) / 255.0, 1.0)
    zero = T.floor(0.5 - low / scale)
    return (T.clamp(T.floor(x / scale + zero + 0.5), 0.0, 255.0) - zero) * scale


@decomposes(int8.round_whole)
def _round_whole(x: Value, dims: Sequence[int]) -> Value:
    axes = list(range(x.ndim))
    low, high = T.minimum(T.amin(x, axes, True), 0.0), T.maximum(T.amax(x, axes, True), 0.0)
    scale = T.where(high > low, (high - low) / 255.0, 1.0)
    zero = T.round(-low / scale)
    return (T.clamp(T.round(x / scale) + zero, 0.0, 255.0) - zero) * scale
