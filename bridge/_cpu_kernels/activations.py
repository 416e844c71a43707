"""The activation functions and their slopes, on vectors. docs/cpu-kernels.md states their error."""

import ctypes
import math
from typing import Any

from bridge._cpu_kernels.compiler import inline, jit, primitive
from bridge._cpu_kernels.memory import Floats, struct
from bridge._cpu_kernels.target import LANES
from bridge._cpu_kernels.vectors import (
    Vector,
    at_least,
    at_most,
    clamp,
    emit_maths,
    fma,
    if_within,
    load,
    magnitude,
    replace_up_to,
    splat,
    store,
)
from bridge._vectors import maths

NAMES = (
    *("sigmoid", "tanh", "hard_sigmoid", "relu", "softsign", "softplus"),
    *("elu", "leaky_relu", "thresholded_relu", "affine", "scaled_tanh", "clip"),
)
SIGMOID, TANH, _HARD_SIGMOID, _RELU, _SOFTSIGN, _SOFTPLUS = range(6)
_ELU, _LEAKY_RELU, _THRESHOLDED_RELU, _AFFINE, _SCALED_TANH, _CLIP = range(6, 12)


@struct
class Function(ctypes.Structure):
    kind: int  # an index into NAMES
    alpha: float
    beta: float


@primitive
def _exp_plus(builder: Any, x: Vector, offset: Vector) -> Vector:
    return emit_maths(builder, maths.exp_plus, x, offset)


@primitive
def sigmoid(builder: Any, x: Vector) -> Vector:
    return emit_maths(builder, maths.sigmoid, x)


@primitive
def tanh(builder: Any, x: Vector) -> Vector:
    return emit_maths(builder, maths.tanh, x)


@inline
def _softplus(x: Vector) -> Vector:
    """max(x, 0) + log(1 + u) for u = exp(-|x|), by the series of 2 atanh(u / (u + 2))."""
    u = _exp_plus(0.0 - magnitude(x), 0.0)
    s = u / (u + 2.0)
    series = splat(0.0)
    for power in range(15, 0, -2):
        series = fma(series, s * s, 2.0 / power)
    return fma(series, s, at_least(x, 0.0))


@inline
def _uncommon(function: Function, x: Vector) -> Vector:
    kind, alpha, beta = function.kind, function.alpha, function.beta
    if kind == _HARD_SIGMOID:
        return clamp(x * alpha + beta, 0.0, 1.0)
    if kind == _RELU:
        return at_least(x, 0.0)
    if kind == _SOFTSIGN:
        return x / (magnitude(x) + 1.0)
    if kind == _SOFTPLUS:
        return _softplus(x)
    if kind == _ELU:
        return replace_up_to(x, 0.0, _exp_plus(at_most(x, 0.0), -1.0) * alpha)
    if kind == _LEAKY_RELU:
        return replace_up_to(x, 0.0, x * alpha)
    if kind == _THRESHOLDED_RELU:
        return replace_up_to(x, alpha, 0.0)
    if kind == _AFFINE:
        return x * alpha + beta
    if kind == _SCALED_TANH:
        return tanh(x * beta) * alpha
    return clamp(x, alpha, beta)


@jit
def activate(function: Function, target: Floats, source: Floats, count: int) -> None:
    """Both arrays are padded to whole vectors."""
    if function.kind == SIGMOID:
        for j in range(0, count, LANES):
            store(target, j, sigmoid(load(source, j)))
    elif function.kind == TANH:
        for j in range(0, count, LANES):
            store(target, j, tanh(load(source, j)))
    else:
        for j in range(0, count, LANES):
            store(target, j, _uncommon(function, load(source, j)))


@inline
def _uncommon_slope(function: Function, x: Vector, y: Vector) -> Vector:
    """At a corner it is what torch's autograd takes."""
    kind, alpha, beta = function.kind, function.alpha, function.beta
    if kind == _HARD_SIGMOID:
        return if_within(x * alpha + beta, 0.0, 1.0, alpha, 0.0)
    if kind == _RELU:
        return if_within(x, -math.inf, 0.0, 0.0, 1.0)
    if kind == _SOFTSIGN:
        shrunk = 1.0 / (magnitude(x) + 1.0)
        return shrunk * shrunk
    if kind == _SOFTPLUS:
        return sigmoid(x)
    if kind == _ELU:
        return if_within(x, -math.inf, 0.0, y + alpha, 1.0)
    if kind == _LEAKY_RELU:
        return if_within(x, -math.inf, 0.0, alpha, 1.0)
    if kind == _THRESHOLDED_RELU:
        return if_within(x, -math.inf, alpha, 0.0, 1.0)
    if kind == _AFFINE:
        return splat(alpha)
    if kind == _SCALED_TANH:
        squashed = tanh(x * beta)
        return (1.0 - squashed * squashed) * alpha * beta
    return if_within(x, alpha, beta, 1.0, 0.0)


@jit
def differentiate(function: Function, values: Floats, slopes: Floats, source: Floats, count: int) -> None:
    """As `activate`, with the slopes too. The three arrays are distinct."""
    activate(function, values, source, count)
    if function.kind == SIGMOID:
        for j in range(0, count, LANES):
            store(slopes, j, load(values, j) * (1.0 - load(values, j)))
    elif function.kind == TANH:
        for j in range(0, count, LANES):
            store(slopes, j, 1.0 - load(values, j) * load(values, j))
    else:
        for j in range(0, count, LANES):
            store(slopes, j, _uncommon_slope(function, load(source, j), load(values, j)))


@inline
def stop_where_clipped(gradients: Floats, unclipped: Floats, count: int, bound: float) -> None:
    if bound > 0:
        for j in range(0, count, LANES):
            store(gradients, j, if_within(load(unclipped, j), -bound, bound, load(gradients, j), 0.0))


@inline
def clip(values: Floats, count: int, bound: float) -> None:
    """A bound of 0 is off."""
    if bound > 0:
        for j in range(0, count, LANES):
            store(values, j, clamp(load(values, j), -bound, bound))
