"""A layer's weights as floats that train, with the rounding to int8 in place."""

from functools import cache

import torch
from torch import Tensor

from bridge._builder import Constant, Kind, Value, call
from bridge._errors import BridgeError
from bridge._runtime.quantization import fake_quantize

_LEVELS = "narrow_int8"
_SHARES = [1.0, *torch.linspace(0.9, 1.06, 16).tolist()]  # of the largest magnitude, at which a range may end
_MOST_SEARCHED = 4096  # of a channel's weights. With more, rounding's error no longer depends on luck
_MOST_BIAS_STEPS = 2.0**30  # which leaves room in int32 for the products


class Weights:
    """Tied weights stay tied."""

    def __init__(self) -> None:
        self.master, self._best = cache(fresh), cache(_best_scales)

    def rounded(self, weight: Constant, axis: int, groups: int, bias_steps: Tensor) -> Value:
        """It has a scale for each of so many `groups` along `axis`. `bias_steps` is in the input's steps."""
        master, best = self.master(weight), self._best(weight, axis, groups)
        least = bias_steps.abs().reshape(groups, -1).amax(1) / _MOST_BIAS_STEPS
        least = least.repeat_interleave(len(weight.tensor.movedim(axis, 0)) // groups).reshape_as(best.tensor)
        if not (best.tensor >= least).all():
            best = Constant(best.tensor.maximum(least), best.name, best.kind)
        return call(fake_quantize, master, best, None, _LEVELS)


def fresh(x: Constant, tensor: Tensor | None = None, suffix: str = "") -> Constant:
    """With no tie to what it was folded from, and a Parameter so that its rounding is not folded."""
    tensor = x.tensor if tensor is None else tensor
    if not tensor.isfinite().all():
        raise BridgeError(f"the weight {x.name!r} holds NaN or infinity, and cannot be quantised")
    return Constant(tensor, (x.name or "constant") + suffix, max(x.kind, Kind.FROZEN))


def bias(old: Constant | None, weight: Constant, tensor: Tensor) -> Constant:
    return fresh(weight, tensor, "_bias") if old is None else fresh(old, tensor)


def _best_scales(weight: Constant, axis: int, groups: int) -> Constant:
    rows = weight.tensor.movedim(axis, 0).reshape(groups, -1)
    peak = rows.abs().amax(1, keepdim=True)
    peak = torch.where(peak > 0, peak, peak.max()).clamp(min=1e-10) / 127
    best, errors = peak, torch.full_like(peak, torch.inf)
    for share in _SHARES if rows.shape[1] <= _MOST_SEARCHED else _SHARES[:1]:
        error = _error(rows, peak * share).square().sum(1, keepdim=True)
        best, errors = torch.where(error < errors, peak * share, best), errors.minimum(error)
    shape = [size if i == axis else 1 for i, size in enumerate(weight.tensor.shape)]
    scales = best.repeat_interleave(shape[axis] // groups).reshape(shape)
    return Constant(scales, f"{weight.name or 'constant'}_scale", Kind.STORED)


def _error(weight: Tensor, scale: Tensor) -> Tensor:
    return fake_quantize(weight, scale, None, _LEVELS) - weight


def drift(weight: Value, means: Tensor, groups: int = 1) -> Tensor:
    """What rounding the weight adds to each output on average, given the mean of each input channel."""
    error = _error(*(part.tensor for part in weight.args[:2]))
    by_channel = error.reshape(groups, len(error) // groups, error.shape[1], -1).sum(-1)
    return (by_channel * means.expand(groups * error.shape[1]).reshape(groups, 1, -1)).sum(-1).flatten()
