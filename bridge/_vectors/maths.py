"""Elementary functions of float32 lanes. docs/compile.md states their errors."""

import math
from collections.abc import Sequence
from functools import reduce

import torch

from bridge._vectors.lanes import Lanes, at_least, at_most, fma, where

# Adding this rounds to a whole number n, and leaves n's biased exponent in the low bits.
_ROUNDER = 1.5 * 2**23 + 127
_LN2 = math.log(2)
_LN2_HIGH = 355 / 512  # so few bits that its product with an exponent is exact
_SQRT_HALF_BITS = 0x3F3504F3
# 2 / pi in pieces of 29 bits, whose products with a float32 are exact in float64.
_TWO_OVER_PI = 0xA2F9836E4E441529FC2757D1F534DDC0DB6295993C439041FE5163AB
_QUARTER_TURNS = [(_TWO_OVER_PI >> (224 - end)) % 2**29 / 2**end for end in range(29, 204, 29)]

# Minimax fits, lowest power first.
_EXP = 0.49999997, 0.16666543, 0.0416672, 0.00836658, 0.001388251  # (exp(r) - 1 - r) / r², |r| <= ln(2) / 2
_ERF = (  # erf(x) / x - 1 in x², up to 1
    *(0.128379166, -0.376126271, 0.112836002, -0.0268544446, 0.00518953534, -0.000802084128, 7.88911953e-05),
)
_LOG_ERFC = (  # log(erfc(x)) in x - 1, from 1 to 4
    *(-1.84960552, -2.63896682, -0.843118336, -0.0415006904, 0.00989089588, -0.00182616638, 0.000185574893),
)
_ATAN = (  # (atan(x) / x - 1) / x² in x², up to 1
    *(-0.333333019, 0.199986386, -0.142652446, 0.109575719, -0.0841944599),
    *(0.0582343204, -0.0314554694, 0.0110643152, -0.00182718469),
)


def _polynomial(x: Lanes, coefficients: Sequence[float]) -> Lanes:
    return reduce(lambda total, term: fma(total, x, term), coefficients[-2::-1], x.like(coefficients[-1]))


def _reduced(x: Lanes) -> tuple[Lanes, Lanes]:
    """`_ROUNDER + n` and `exp(r) - 1`, where x = n ln(2) + r."""
    rounded = fma(x, 1 / _LN2, _ROUNDER)
    n = rounded - _ROUNDER
    return rounded, _near_expm1(fma(n, _LN2_HIGH - _LN2, fma(n, -_LN2_HIGH, x)))


def _near_expm1(r: Lanes) -> Lanes:
    return fma(_polynomial(r, _EXP), r * r, r)


def exp_plus(x: Lanes, offset: Lanes | float) -> Lanes:
    """exp(x) + offset, accurate near x = 0 even when offset is -1.

    `x` must be at most 88. exp(x) is taken as 0 below -87.7.
    """
    rounded, fraction = _reduced(at_least(x, -88.0))
    power = (rounded.bits_as(torch.int32) << 23).bits_as(torch.float32)
    return fma(power, fraction, power if offset == 0 else power + offset)


def sigmoid(x: Lanes) -> Lanes:
    grown = exp_plus(at_most(x, 20.0), 0.0)
    return grown / (grown + 1.0)


def tanh(x: Lanes) -> Lanes:
    grown = exp_plus(at_most(x + x, 20.0), -1.0)
    return grown.intrinsic("copysign", x) / (grown + 2.0)  # a zero keeps its sign


def exp(x: Lanes) -> Lanes:
    rounded, fraction = _reduced(at_least(at_most(x, 89.0), -104.0))
    return _scaled(fraction + 1.0, rounded)


def _scaled(x: Lanes, rounded: Lanes) -> Lanes:
    """x 2^n for `rounded = _ROUNDER + n`. Two steps reach both infinity and the subnormal numbers."""
    n = rounded.bits_as(torch.int32) - rounded.like(_ROUNDER).bits_as(torch.int32)
    half = n >> 1
    first, second = (((part + 127) << 23).bits_as(torch.float32) for part in (half, n - half))
    return x * first * second


def log(x: Lanes) -> Lanes:
    exponent, m = _split(x)
    # log(1 + f) = f - s (f - series), which keeps the rounding of s out of the leading term.
    f = m - 1.0
    s = f / (m + 1.0)
    series = _polynomial(square := s * s, [2 / power for power in (3, 5, 7, 9)]) * square
    y = fma(exponent, _LN2_HIGH, fma(exponent, _LN2 - _LN2_HIGH, fma(s, series - f, f)))
    return _at_the_ends_of_log(x, y)


def _split(x: Lanes) -> tuple[Lanes, Lanes]:
    """e and m, where x = m 2^e and m is between the roots of a half and of two."""
    is_subnormal = x < 2.0**-126
    bits = where(is_subnormal, x * 2.0**24, x).bits_as(torch.int32)
    e = (bits - _SQRT_HALF_BITS) >> 23
    return where(is_subnormal, e - 24, e).to(torch.float32), (bits - (e << 23)).bits_as(torch.float32)


def _at_the_ends_of_log(x: Lanes, y: Lanes) -> Lanes:
    y = where(x.equals(0.0), -math.inf, where(x > 0.0, y, math.nan))
    return where(x.equals(math.inf), math.inf, y)


def power(x: Lanes, y: Lanes) -> Lanes:
    """The exponent multiplies the logarithm's error, so that part is float64."""
    size = abs(x)
    exponent, m = (part.to(torch.float64) for part in _split(size))
    s = (m - 1.0) / (m + 1.0)
    binary_log = fma(_polynomial(s * s, [2 / _LN2 / k for k in range(1, 15, 2)]), s, exponent)
    twos = at_least(at_most(_at_the_ends_of_log(size, binary_log) * y.to(torch.float64), 130.0), -152.0)
    n = twos.intrinsic("roundeven")
    fraction = _near_expm1(((twos - n) * _LN2).to(torch.float32))
    result = where(
        size.equals(1.0) & y.equals(y), 1.0, _scaled(fraction + 1.0, n.to(torch.float32) + _ROUNDER)
    )
    is_whole, is_even = (part.intrinsic("floor").equals(part) for part in (y, y * 0.5))
    result = where(is_whole & ~is_even, result.intrinsic("copysign", x), result)
    result = where((x < 0.0) & (x > -math.inf) & ~is_whole, math.nan, result)
    return where(x.equals(1.0) | y.equals(0.0), 1.0, result)


def erf(x: Lanes) -> Lanes:
    size = abs(x)
    far = -exp_plus(_polynomial(at_most(size, 4.0) - 1.0, _LOG_ERFC), -1.0)
    return where(size < 1.0, fma(_polynomial(x * x, _ERF), x, x), far.intrinsic("copysign", x))


def sin(x: Lanes, quarter_turns_ahead: int = 0) -> Lanes:
    """Whole turns drop out of each exact product, so a huge `x` is reduced as well as a small one."""
    wide = x.to(torch.float64)
    turns, rest = wide.like(quarter_turns_ahead), wide.like(0.0)
    for piece in _QUARTER_TURNS:
        part = wide * piece
        rest = rest + fma((part * 0.25).intrinsic("roundeven"), -4.0, part)
        whole = rest.intrinsic("roundeven")
        turns, rest = turns + whole, rest - whole
    r, quadrant = (rest * (math.pi / 2)).to(torch.float32), turns.to(torch.int32)
    square = r * r
    odd, even = ([(-1) ** (k // 2) / math.factorial(k) for k in range(first, 11, 2)] for first in (3, 0))
    y = where(
        (quadrant & 1).equals(0), fma(_polynomial(square, odd) * square, r, r), _polynomial(square, even)
    )
    y = where((quadrant & 2).equals(0), y, -y)
    return y if quarter_turns_ahead else where(x.equals(0.0), x, y)


def cos(x: Lanes) -> Lanes:
    return sin(x, 1)


def atan2(y: Lanes, x: Lanes) -> Lanes:
    rise, run = abs(y), abs(x)
    is_steep = rise > run
    ratio = where(is_steep, run, rise) / where(is_steep, rise, run)
    ratio = where(rise.equals(run), rise.differs(0.0).to(torch.float32), ratio)  # of zeros or infinities
    square = ratio * ratio
    angle = fma(_polynomial(square, _ATAN) * square, ratio, ratio)
    angle = where(is_steep, math.pi / 2 - angle, angle)
    return where(x.bits_as(torch.int32) < 0, math.pi - angle, angle).intrinsic("copysign", y)
