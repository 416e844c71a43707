"""The recurrent product on weights that stay int8 on chip.

Widened weights would take twice the registers, so the vector is narrowed instead, to two int8 digits.
"""

import triton
import triton.language as tl

_PEAK = tl.constexpr(127 * 256)  # what the largest magnitude becomes


@triton.jit
def integer_product(weights: tl.tensor, whole: tl.tensor) -> tl.tensor:
    """int8 [warps, rows, depth] times the transpose of float [warps, tile, depth], in float32."""
    values = whole.to(tl.float32)
    # Compared as integers, magnitudes keep their order and NaN is the largest.
    peak = tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 2).to(tl.float32, bitcast=True)
    unit = tl.maximum(peak, 1e-30, tl.PropagateNan.ALL) / _PEAK
    # Adding 1.5 * 2**23 rounds to a whole number, and leaves it in the low bits.
    fixed = (values * (1 / unit)[:, :, None] + 12582912.0).to(tl.int32, bitcast=True)
    high, low = ((fixed + 128) >> 8).to(tl.int8), fixed.to(tl.int8)
    total = tl.dot(weights, tl.permute(high, (0, 2, 1))) * 256
    total = tl.dot(weights, tl.permute(low, (0, 2, 1)), total, out_dtype=tl.int32)
    return total.to(tl.float32) * unit[:, None, :]
