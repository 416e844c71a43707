"""Activations and matrix products, written so that the interpreter computes what a GPU does."""

import triton
import triton.language as tl

ACTIVATIONS = ("sigmoid", "tanh", "hard_sigmoid")
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def activate(x: tl.tensor, FUNCTION: tl.constexpr) -> tl.tensor:
    if FUNCTION.name == "sigmoid":
        y = 1 / (1 + tl.exp(-x))
    elif FUNCTION.name == "tanh":
        y = _tanh(x)
    else:
        tl.static_assert(FUNCTION.name == "hard_sigmoid")
        y = tl.clamp(x * FUNCTION.alpha + FUNCTION.beta, 0.0, 1.0, tl.PropagateNan.ALL)
    return y


@triton.jit
def slope(x: tl.tensor, y: tl.tensor, FUNCTION: tl.constexpr, BOUND: tl.constexpr) -> tl.tensor:
    """Of a function that follows a clip. `y` is their value at `x`."""
    if FUNCTION.name == "sigmoid":
        result = y * (1 - y)
    elif FUNCTION.name == "tanh":
        result = 1 - y * y
    else:
        line = x * FUNCTION.alpha + FUNCTION.beta
        result = tl.where((line >= 0) & (line <= 1), FUNCTION.alpha, 0.0)
    return unless_clipped(result, x, BOUND)


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    # The quotient cancels near zero, where four terms of the series are exact to float32.
    square = x * x
    series = x * (1 + square * (-1 / 3 + square * (2 / 15 - square * (17 / 315))))
    return tl.where(square < 0.04, series, 1 - 2 / (1 + tl.exp(2 * x)))


@triton.jit
def clip(x: tl.tensor, BOUND: tl.constexpr) -> tl.tensor:
    if BOUND > 0:
        x = tl.clamp(x, -BOUND, BOUND, tl.PropagateNan.ALL)
    return x


@triton.jit
def unless_clipped(gradient: tl.tensor, unclipped: tl.tensor, BOUND: tl.constexpr) -> tl.tensor:
    if BOUND > 0:
        gradient = tl.where(tl.abs(unclipped) <= BOUND, gradient, 0.0)
    return gradient


@triton.jit
def add_gates(left: tl.tuple, right: tl.tuple) -> tl.tuple:
    sums: tl.tuple = ()
    for gate in tl.static_range(len(left)):
        sums += (left[gate] + right[gate],)
    return sums


@triton.jit
def to_operand(x: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """`x` as `product` takes it. Every precision holds an int8 less its zero point exactly."""
    if PRECISION == "fp16":
        x = x.to(tl.float16)
    elif PRECISION == "bf16":
        x = x.to(tl.float32).to(tl.bfloat16)
    else:
        x = x.to(tl.float32)
        if PRECISION == "tf32":
            # Tensor cores truncate, which would shrink every product. Round to nearest first.
            rounded = (x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
            x = tl.where(x == x, rounded.to(tl.float32, bitcast=True), x)
    return x


@triton.jit
def product(a: tl.tensor, b: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """`a @ b + total` in float32. `total` may be None."""
    if PRECISION == "fp16" or PRECISION == "bf16":
        if INTERPRETED:  # it would multiply the bit patterns of bfloat16
            a, b = a.to(tl.float32), b.to(tl.float32)
        total = tl.dot(a, b, total)
    else:
        total = tl.dot(a, b, total, input_precision=PRECISION)
    return total
