"""The activation functions and their slopes, on vectors. docs/cpu-kernels.md states their error."""

import ctypes
import math

from bridge._cpu_kernels.compiler import inline, jit
from bridge._cpu_kernels.memory import Floats, struct
from bridge._cpu_kernels.target import LANES
from bridge._cpu_kernels.vectors import (
    Vector,
    at_least,
    at_most,
    clamp,
    fma,
    if_within,
    load,
    low_bits_as_exponent,
    magnitude,
    replace_up_to,
    splat,
    store,
)

NAMES = (
    *("sigmoid", "tanh", "hard_sigmoid", "relu", "softsign", "softplus"),
    *("elu", "leaky_relu", "thresholded_relu", "affine", "scaled_tanh", "clip"),
)
SIGMOID, TANH, _HARD_SIGMOID, _RELU, _SOFTSIGN, _SOFTPLUS = range(6)
_ELU, _LEAKY_RELU, _THRESHOLDED_RELU, _AFFINE, _SCALED_TANH, _CLIP = range(6, 12)

# Adding this rounds to a whole number n, and leaves n's biased exponent in the low bits.
_ROUNDER = 1.5 * 2**23 + 127
_LOG2_E = 1 / math.log(2)
_LN2_HIGH = 355 / 512  # so few bits that its product with n is exact
_LN2_LOW = math.log(2) - _LN2_HIGH


@struct
class Function(ctypes.Structure):
    kind: int  # an index into NAMES
    alpha: float
    beta: float


@inline
def _exp_plus(x: Vector, offset: Vector) -> Vector:
    """exp(x) + offset, accurate near x = 0 even when offset is -1.

    `x` must be at most 88. exp(x) is taken as 0 below -87.7.
    """
    x = at_least(x, -88.0)
    rounded = fma(x, _LOG2_E, _ROUNDER)
    n = rounded - _ROUNDER
    r = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))
    # A minimax fit of (exp(r) - 1 - r) / r² for |r| <= ln(2) / 2.
    series = fma(fma(fma(fma(0.001388251, r, 0.00836658), r, 0.0416672), r, 0.16666543), r, 0.49999997)
    power = low_bits_as_exponent(rounded)
    return fma(power, fma(series, r * r, r), power + offset)


@inline
def sigmoid(x: Vector) -> Vector:
    grown = _exp_plus(at_most(x, 20.0), 0.0)
    return grown / (grown + 1.0)


@inline
def tanh(x: Vector) -> Vector:
    grown = _exp_plus(at_most(x + x, 20.0), -1.0)
    return grown / (grown + 2.0)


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
