"""The fixed-point arithmetic of LiteRT's kernels, on int64 tensors.

"Qn" is a signed word with n bits before its point. A word has 32 bits unless `bits` says 16.
"""

import math
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from bridge._runtime.fixed_point.generic import apply, cast, constant, high_half, largest, wide
from bridge._runtime.quantization import Grid, rounded


def single(x: Any) -> Any:
    """Rounded to float32. Where a kernel does that to a scale decides its multiplier's last bits."""
    with np.errstate(over="ignore"):
        return np.asarray(x, np.float32).astype(np.float64)


def split(real: Any) -> tuple[Any, Any]:
    """A Q0 multiplier and an exponent of 2."""
    fraction, exponent = np.frexp(np.clip(real, -(2.0**30), 2.0**30))
    whole = np.trunc(fraction * 2**31 + np.copysign(0.5, fraction)).astype(np.int64)
    carry = (whole == 2**31).astype(np.int64)
    kept = exponent + carry >= -31
    return (whole >> carry) * kept, (exponent + carry) * kept


@lru_cache(maxsize=1024)
def _rescaling(reals: bytes) -> Any:
    multiplier, exponent = split(np.frombuffer(reals))
    right = np.maximum(-exponent, 0)
    half = 2**30 + ((1 << right) >> 1 << 31)
    return np.stack([multiplier << np.maximum(exponent, 0), half, half - (right > 0) * 2**31, 31 + right])


def rescaling(real: Any) -> Any:
    """Four rows: a factor, what to add to a product above zero and to one below, and a shift."""
    return _rescaling(np.float64(real).tobytes()).reshape(4, *np.shape(real))


def rescaled(x: Any, real: Any) -> Any:
    """`x * real`, rounded twice as `multiplied` does, in fewer steps."""
    factor, above, below, shift = (constant(x, number) for number in rescaling(real))
    product = wide(x) * factor
    return (product + torch.where(product < 0, below, above)) >> shift


def added(a: Any, b: Any) -> Any:
    """They may differ in width, and `b` may be None."""
    return a if b is None else a + b if a.dtype == b.dtype else wide(a) + wide(b)


def rescaled_sums(totals: Any, bias: Any, real: Any, reach: float, y: Grid) -> Any:
    """Of `totals` within `reach`, for a result on `y`. In 32 bits, it compiles to half the steps."""
    if isinstance(x := added(totals, bias), torch.Tensor):  # eagerly, it would take more
        return rescaled(x, real)
    multiplier, exponent = split(real)
    left, right = np.maximum(exponent, 0), np.maximum(-exponent, 0)
    if (reach + (0 if bias is None else largest(bias))) * 2.0 ** np.max(left) >= 2**29 or np.max(right) > 28:
        return rescaled(x, real)
    # A zero point that goes in before the shift costs nothing, and cancels against the caller's.
    x, zero = cast(x, torch.int32), y.zero if np.max(right) < 20 else 0
    above = 1 + ((1 << right) & -2) + (zero << (right + 1))
    numbers = map(_one_if_alike, (left + 2, multiplier, above, above - 2 * (right > 0), right + 1))
    more, multiplier, above, below, shift = (constant(x, np.asarray(n, np.int32)) for n in numbers)
    twice, has_negatives = apply(x << more, high_half, multiplier), y.zero > torch.iinfo(y.dtype).min
    return ((twice + (torch.where(twice < 0, below, above) if has_negatives else above)) >> shift) - zero


def _one_if_alike(numbers: Any) -> Any:
    return np.min(numbers) if np.ptp(numbers) == 0 else numbers


def coarsely_rescaled(x: Any, real: Any) -> Any:
    """For sums of 64 bits, which leave room for a multiplier of 16."""
    multiplier, exponent = split(real)
    factor, shift = np.minimum((multiplier + 2**15) >> 16, 2**15 - 1), np.maximum(15 - exponent, 1)
    return (wide(x) * constant(x, factor) + constant(x, 1 << (shift - 1))) >> constant(x, shift)


def product(a: Any, b: Any, bits: int = 32) -> Any:
    """Qm times Qn as Q(m + n). A tie goes up."""
    return (a * b + 2 ** (bits - 2)) >> (bits - 1)


def halved(x: Any, times: Any) -> Any:
    """A tie goes away from zero."""
    return (x + x + (x >> 63) + (1 << times)) >> (times + 1)


def multiplied(x: Any, multiplier: Any, exponent: Any) -> Any:
    return halved(product(x << torch.clamp(exponent, 0), multiplier), torch.clamp(-exponent, 0))


def divided(a: Any, b: Any) -> Any:
    return torch.div(a, b, rounding_mode="trunc")


def saturated(x: Any, bits: int = 32) -> Any:
    return torch.clamp(x, -(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def nearest(x: Any) -> Any:
    return rounded(x, "away")


def bit_length(x: Any) -> Any:
    return torch.sum(wide(x[..., None] >= constant(x, 2 ** np.arange(32))), [-1])


def _number(real: float, integer_bits: int = 0, bits: int = 32) -> int:
    word = round(real * 2 ** (31 - integer_bits))
    return word if bits == 32 else round(word / 2**16)


def exp(x: Any, integer_bits: int, bits: int = 32) -> Any:
    """Q0, of `x` <= 0: a polynomial for the last quarter, and a factor for each bit above it."""
    quarter = 2 ** (bits - 3 - integer_bits)
    rest = x % quarter - quarter
    t = (rest << integer_bits) + 2 ** (bits - 4)
    square = product(t, t, bits)
    higher = halved(product(square, square, bits), 2) + product(square, t, bits)
    series = t + halved(product(higher, _number(1 / 3, 0, bits), bits) + square, 1)
    start = _number(math.exp(-1 / 8), 0, bits)
    y = saturated(product(series, start, bits) + start, bits)
    for i in range(min(integer_bits + 2, 7)):
        is_set = (rest - x) // (quarter << i) % 2 > 0
        y = torch.where(is_set, product(y, _number(math.exp(-(2.0**i) / 4), 0, bits), bits), y)
    return torch.where(x < 0, torch.where(x < -128 * quarter, 0, y), 2 ** (bits - 1) - 1)


def two_over_one_plus(x: Any, bits: int = 32) -> Any:
    """Q2, of Q0, by Newton's method."""
    half = (x + 2 ** (bits - 1)) >> 1
    y = product(half, _number(-32 / 17, 2, bits), bits) + _number(48 / 17, 2, bits)
    for _ in range(3):
        y = y + (product(y, 2 ** (bits - 3) - product(half, y, bits), bits) << 2)
    return y


def reciprocal(x: Any) -> tuple[Any, Any]:
    """Q0, of `x` brought between 1 and 2, and the bits that `x` had."""
    length = bit_length(x)
    return saturated(two_over_one_plus((x << (32 - length)) - 2**31) << 1), length


def inverse_root(x: Any) -> tuple[Any, Any]:
    """A multiplier and an exponent, by Newton's method."""
    pairs = (31 - bit_length(x)) >> 1
    half, y = halved((x << (pairs + pairs)) >> 3, 1), x * 0 + 2**28
    for _ in range(5):
        cube = saturated(product(product(y, y), y) << 6)
        y = saturated((product(y, 3 * 2**27) - product(half, cube)) << 3)
    y = product(y, _number(0.5**0.5)) << torch.clamp(pairs - 12, 0)
    return torch.where(x > 1, y, 2**31 - 1), torch.where(x > 1, torch.clamp(pairs - 12, None, 0), 0)


def log(x: Any) -> Any:
    """Q5, of Q12 from 1 up: a rational function about the nearest odd power of the fourth root of 2."""
    root, half_root = 2**0.25, _number(0.5**0.5)
    spare, more = 31 - bit_length(x), 31 - bit_length(product(x, half_root))
    r = torch.minimum(saturated(product(x << spare, half_root) << 1), saturated(x << more))
    quarters = torch.maximum(45 - 4 * spare, 47 - 4 * more)
    mean, q = (r + (_number(1 / root) + 1)) >> 1, (r - _number(1 / root)) * 2
    square = product(q, q)
    top = product(q, r) + product(product(q, square), _number(11 / 240 * root))
    inner = q + product(square, _number(root / 20)) + _number(2 / root - root)
    bottom = saturated(two_over_one_plus(product(mean, inner) + product(q, _number(root / 4))) << 1)
    return saturated((product(quarters << 23, _number(math.log(2))) + product(halved(top, 6), bottom)) << 1)
