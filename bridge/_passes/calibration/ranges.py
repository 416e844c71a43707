"""The values that a tensor has taken, in fixed memory, and the grid on which they lose least."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from bridge._builder.operations.quantization import Grid

# A bin is a float's sign, exponent and first 6 digits. So bins never move, whatever comes later.
_SHIFT, _OCTAVES = 17, 32
_FIRST, _BINS = (127 - _OCTAVES) << 6, 2 * _OCTAVES << 6
_CENTRES = ((torch.arange(_BINS, dtype=torch.int32) + _FIRST << _SHIFT) + (1 << _SHIFT - 1)).view(
    torch.float32
)
_SHARES = 2.0 ** -(torch.arange(400, dtype=torch.float64) / 32)  # of an extreme, at which a range may end
# Later data will pass the extremes a little. With 16 bits, that would cost far more than a bit does.
_HEADROOM = 2.0
_MOST_WAITING = 2**13
_LEAST_SCALE = 1e-12  # products of two scales stay normal numbers


class Histogram:
    def __init__(self) -> None:
        self._counts = torch.zeros(2 * _BINS, dtype=torch.int64)  # of magnitudes: positive, and then negative
        self._low = self._high = 0.0
        self._waiting: list[Tensor] = []  # a loop gives many small tensors, which are counted together

    def add(self, x: Tensor) -> None:
        """An infinity, as in a mask, saturates on any grid."""
        self._waiting.append(x.nan_to_num(0.0, 0.0, 0.0).reshape(-1))
        if len(self._waiting) * x.numel() >= _MOST_WAITING or len(self._waiting) == 64:
            self.extremes()

    def extremes(self) -> tuple[float, float]:
        x, self._waiting = torch.cat([torch.zeros(1), *self._waiting]), []
        self._low, self._high = min(self._low, x.min().item()), max(self._high, x.max().item())
        bins = ((x.abs().view(torch.int32) >> _SHIFT) - _FIRST).clamp_(0, _BINS - 1).add_(x < 0, alpha=_BINS)
        self._counts += torch.bincount(bins, minlength=2 * _BINS)
        return self._low, self._high

    def grid(self, dtype: torch.dtype, function: Callable[[Tensor], Tensor] = torch.clone) -> Grid:
        """The error counts after `function`, which is odd about its value at zero."""
        low, high = self.extremes()
        if dtype == torch.int16:
            return spanning(low * _HEADROOM, high * _HEADROOM, dtype)
        highs, above, weight = _losses(self._counts[:_BINS], high, function)
        lows, below, more = _losses(self._counts[_BINS:], -low, function)
        rounding = ((highs[:, None] + lows) / 255) ** 2 / 12 * (weight + more)
        i, j = divmod(int((above[:, None] + below + rounding).argmin()), len(lows))
        return spanning(-lows[j].item(), highs[i].item(), dtype)

    def cell_scale(self) -> float:
        """The integer LSTM takes a power of two, for a cell that reaches from 1 to 64."""
        reach = max(*map(abs, self.extremes()), 0.5) * _HEADROOM
        return 2.0 ** (min(math.ceil(math.log2(reach)), 6) - 15)


def _losses(counts: Tensor, extreme: float, function: Callable[[Tensor], Tensor]) -> tuple[Tensor, ...]:
    """The ends to try, the squared error of clipping at each, and how much rounding's error counts."""
    used = counts[1:].nonzero()[:, 0] + 1  # zero is exact
    x, counts, ends = _CENTRES[used].double().clamp(max=extreme), counts[used].double(), extreme * _SHARES
    slope = (function(x * 1.001) - function(x)) / (x * 0.001)
    clipped = (function(x) - function(ends)[:, None]).relu() ** 2
    return ends, clipped @ counts, slope**2 @ counts


def spanning(low: float, high: float, dtype: torch.dtype) -> Grid:
    low, high = min(low, 0.0), max(high, 0.0)
    step = max(-low, high) / 32767 if dtype == torch.int16 else (high - low) / 255
    scale = torch.tensor(max(step, _LEAST_SCALE) if step else 2.0**-7, dtype=torch.float32).item()
    return Grid(dtype, scale, 0 if dtype == torch.int16 else -128 - round(low / scale))
