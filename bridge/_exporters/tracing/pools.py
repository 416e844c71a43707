"""Spellings for pools over dynamic axes."""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional
from torch.utils import _pytree as pytree

_POOL_OPTIONS = {
    "max": ("stride", "padding", "dilation", "ceil_mode"),
    "avg": ("stride", "padding", "ceil_mode", "count_include_pad", "divisor_override"),
}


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


def _pool(kind: str, rank: int, input: Tensor, kernel_size: Any, *args: Any, **named: Any) -> Tensor | None:
    """torch would fix a window that is as long as a dynamic axis, which is how global pools are written."""
    options = dict(zip(_POOL_OPTIONS[kind], args, strict=False)) | named
    kernel, stride, padding = (
        [*x] * (rank // len(x)) if isinstance(x, tuple | list) else [x] * rank
        for x in (kernel_size, options.pop("stride", None) or kernel_size, options.pop("padding", 0))
    )
    x, dynamic = input, [axis for axis in range(-rank, 0) if isinstance(kernel[axis], torch.SymInt)]
    for axis in dynamic:
        is_whole = statically_known_true(kernel[axis] == x.shape[axis]) and not padding[axis]
        if not is_whole or options.get("divisor_override"):
            return None
        x = x.amax(axis, keepdim=True) if kind == "max" else x.mean(axis, keepdim=True)
        kernel[axis] = stride[axis] = 1
    if len(dynamic) == rank:
        return x
    if dynamic:
        return getattr(functional, f"{kind}_pool{rank}d")(x, kernel, stride, padding, **options)
    if (kind, rank) != ("max", 1) or all(isinstance(size, int) for size in x.shape):
        return None
    # Where it needs no gradient, max_pool1d fixes the length at the example's.
    dilation = options.pop("dilation", 1)
    pairs = [1, *kernel], [1, *stride], [0, *padding], [1, *pytree.tree_leaves(dilation)]
    return functional.max_pool2d(x.unsqueeze(-2), *pairs, **options).select(-2, 0)


SPELLINGS: dict[Any, Callable[..., Tensor | None]] = {}
for kind, rank in product(("avg", "max"), (1, 2, 3)):
    SPELLINGS[getattr(functional, f"{kind}_pool{rank}d")] = partial(_pool, kind, rank)
    SPELLINGS[getattr(functional, f"adaptive_{kind}_pool{rank}d")] = partial(
        _adaptive_pool, rank, kind == "avg"
    )
