"""The values that a tensor has taken, in fixed memory, and the grid on which they lose least."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from bridge._builder.operations.quantization import Grid

# A bin is a float's sign, exponent and first 6 digits. So bins never move, whatever comes later.
_SHIFT, _OCTAVES = 17, 32
_FIRST, _BINS = (127 - _OCTAVES) << 6, 2 * _OCTAVES << 6
_EDGES = torch.arange(_FIRST, _FIRST + _BINS, dtype=torch.int32) << _SHIFT
_CENTRES = (_EDGES + (1 << _SHIFT - 1)).view(torch.float32)
# The ends to try, as shares of an extreme.
_SHARES = 2.0 ** torch.cat([torch.arange(32, -192, -1) / 64, torch.arange(-48, -320, -1) / 16]).double()
_TAIL, _TAIL_WEIGHT = 16, 0.1  # so many values tell the tail, which mostly falls faster than they suggest
# A glitch spoils only its own sample, however large it is. So no error counts as more than twice the peak
# that this share of the samples stays under.
_USUAL_SHARE = 0.9
# Later data will pass the extremes a little. With 16 bits, that would cost far more than a bit does.
_HEADROOM = 2.0
_MOST_WAITING = 2**13
_LEAST_SCALE = 1e-12  # products of two scales stay normal numbers
_Function = Callable[[Tensor], Tensor]


class Histogram:
    def __init__(self) -> None:
        # Of magnitudes: the positive values, the negative ones, and each sample's peak.
        self._counts = torch.zeros(3, _BINS, dtype=torch.int64)
        self._low = self._high = 0.0
        self._waiting: list[Tensor] = []  # a loop gives many small tensors, which are counted together

    def add(self, x: Tensor) -> None:
        """An infinity, as in a mask, saturates on any grid."""
        if x.numel():
            self._waiting.append(x.nan_to_num(0.0, 0.0, 0.0).reshape(len(x) if x.ndim > 1 else 1, -1))
        if len(self._waiting) * x.numel() >= _MOST_WAITING or len(self._waiting) == 64:
            self.extremes()

    def extremes(self) -> tuple[float, float]:
        if self._waiting:
            x = torch.cat([rows.flatten() for rows in self._waiting])
            peaks, self._waiting = torch.cat([rows.abs().amax(1) for rows in self._waiting]), []
            self._low, self._high = min(self._low, x.min().item()), max(self._high, x.max().item())
            bins = torch.cat([_bins(x.abs()).add_(x < 0, alpha=_BINS), _bins(peaks) + 2 * _BINS])
            self._counts += torch.bincount(bins, minlength=3 * _BINS).view(3, -1)
        return self._low, self._high

    def grid(self, dtype: torch.dtype, function: _Function = torch.clone) -> Grid:
        """The error counts after `function`, which is odd about its value at zero."""
        low, high = self.extremes()
        if dtype == torch.int16:
            return spanning(low * _HEADROOM, high * _HEADROOM, dtype)
        positive, negative, peaks = self._counts
        so_far = peaks[1:].cumsum(0)
        worst = 2 * _CENTRES[1 + int((so_far < _USUAL_SHARE * so_far[-1]).sum())].item()
        highs, above, weight = _losses(positive, high, function, worst)
        lows, below, more = _losses(negative, -low, function, worst)
        rounding = ((highs[:, None] + lows) / 255) ** 2 / 12 * (weight + more)
        i, j = divmod(int((above[:, None] + below + rounding).argmin()), len(lows))
        return spanning(-lows[j].item(), highs[i].item(), dtype)

    def cell_scale(self) -> float:
        """The integer LSTM takes a power of two, for a cell that reaches from 1 to 64."""
        reach = max(*map(abs, self.extremes()), 0.5) * _HEADROOM
        return 2.0 ** (min(math.ceil(math.log2(reach)), 6) - 15)


def _bins(sizes: Tensor) -> Tensor:
    return ((sizes.view(torch.int32) >> _SHIFT) - _FIRST).clamp_(0, _BINS - 1)


def _losses(counts: Tensor, extreme: float, function: _Function, worst: float) -> tuple[Tensor, ...]:
    """The ends to try, the squared error of clipping at each, and how much rounding's error counts."""
    used = counts[1:].nonzero()[:, 0] + 1  # zero is exact
    x, counts, ends = _CENTRES[used].double().clamp(max=extreme), counts[used].double(), extreme * _SHARES
    slope = (function(x * 1.001) - function(x)) / (x * 0.001)
    clipped = (function(x) - function(ends)[:, None]).clamp(0, worst) ** 2
    return ends, (clipped @ counts).maximum(_unseen(x, counts, ends, function, worst)), slope**2 @ counts


def _unseen(x: Tensor, counts: Tensor, ends: Tensor, function: _Function, worst: float) -> Tensor:
    """The error of clipping as much new data, whose tail falls off as the largest values seen suggest."""
    largest = x.flip(0)[:_TAIL].repeat_interleave(counts.flip(0)[:_TAIL].clamp(max=_TAIL).long())[:_TAIL]
    if len(largest) < _TAIL or (spread := (largest[_TAIL // 2 - 1] - largest[-1]) / math.log(2)) == 0:
        return torch.zeros(())
    passing = _TAIL_WEIGHT * _TAIL * (-(ends - largest[-1]).relu() / spread).exp()
    return passing * 2 * (function(ends + spread) - function(ends)).clamp(max=worst) ** 2


def spanning(low: float, high: float, dtype: torch.dtype) -> Grid:
    low, high = min(low, 0.0), max(high, 0.0)
    step = max(-low, high) / 32767 if dtype == torch.int16 else (high - low) / 255
    scale = torch.tensor(max(step, _LEAST_SCALE) if step else 2.0**-7, dtype=torch.float32).item()
    return Grid(dtype, scale, 0 if dtype == torch.int16 else -128 - round(low / scale))
