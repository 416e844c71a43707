"""Tells a designed transform, such as an STFT's basis or a mel filter bank, from a learned weight.

A designed filter rejects most frequencies far more deeply than 8 bits can. Rounding fills those gaps with
noise, and a loud component then drowns the quiet ones. A learned weight has no such gaps.
"""

import torch
from torch import Tensor

_SHORTEST, _SAMPLES = 12, 64  # the length of a line that is judged, and how many are


def is_fixed_transform(weight: Tensor) -> bool:
    if not weight.numel():
        return False
    weight = weight.detach()
    step = weight.abs().amax(list(range(1, weight.ndim)), keepdim=True).expand_as(weight) / 127
    for axis in (axis for axis, size in enumerate(weight.shape) if size >= _SHORTEST):
        lines, steps = (_sampled(x.movedim(axis, -1)) for x in (weight, step))
        error = torch.where(steps > 0, (lines / steps).round() * steps - lines, 0)
        changed = error.abs().amax(1) > 1e-3 * steps.amax(1)  # rounding leaves the others as they are
        if changed.any() and (_has_gaps(lines[changed], error[changed]) or _is_banded(lines[changed])):
            return True
    return False


def _sampled(x: Tensor) -> Tensor:
    count = x.numel() // x.shape[-1]
    picked = torch.linspace(0, count - 1, min(count, _SAMPLES), dtype=torch.float64).long()
    return x[torch.unravel_index(picked.to(x.device), x.shape[:-1])].cpu().double()


def _has_gaps(lines: Tensor, error: Tensor) -> bool:
    """Whether most lines have a quarter of their spectrum below the noise that rounding would add."""
    taper = torch.hann_window(lines.shape[1], dtype=lines.dtype)
    floor = torch.fft.rfft(lines * taper).abs().quantile(0.25, dim=1)
    return bool((floor < (error * taper).norm(dim=1)).double().mean() > 0.5)


def _is_banded(lines: Tensor) -> bool:
    """Whether each line is one short positive bump, which is too narrow to have such gaps."""
    inside = lines > 0
    bumps = (inside[:, 1:] & ~inside[:, :-1]).sum(1) + inside[:, 0]
    return bool((lines >= 0).all() and (bumps == 1).all() and inside.double().mean() < 0.5)
