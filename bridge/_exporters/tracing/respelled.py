"""torch functions that its exporter writes wrongly, each in calls that it writes correctly.

A spelling takes the function's arguments, and returns None to leave the call as it is.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def _adaptive_pool(
    rank: int, is_average: bool, input: Tensor, output_size: Any, return_indices: bool = False
) -> Tensor | None:
    """torch would keep the example's windows for every size."""
    x, counts = input, output_size if isinstance(output_size, tuple | list) else [output_size] * rank
    is_global = all(isinstance(count, int) and count == 1 for count in counts)
    if return_indices or is_global or all(isinstance(size, int) for size in x.shape[-rank:]):
        return None
    for axis, count in zip(range(-rank, 0), counts, strict=True):
        if count is None or count is x.shape[axis]:
            continue
        rows, length = x.movedim(axis, -1)[..., None, :], x.shape[axis]
        cells, at = torch.arange(count, device=x.device)[:, None], torch.arange(length, device=x.device)
        inside = ((at + 1) * count > cells * length) & (at * count < (cells + 1) * length)
        if is_average:
            x = (torch.where(inside, rows, 0.0).sum(-1) / inside.sum(-1)).movedim(-1, axis)
        else:
            x = torch.where(inside, rows, -torch.inf).amax(-1).movedim(-1, axis)
    return x


def _logsigmoid(input: Tensor) -> Tensor:
    """torch writes the logarithm of a sigmoid, which underflows."""
    return -functional.softplus(-input)


SPELLINGS: dict[Any, Callable[..., Tensor | None]] = {
    getattr(functional, f"adaptive_{kind}_pool{rank}d"): partial(_adaptive_pool, rank, kind == "avg")
    for kind in ("avg", "max")
    for rank in (1, 2, 3)
} | {functional.logsigmoid: _logsigmoid}
