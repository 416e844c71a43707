"""Spellings for pools, and for the batch norm that pools its statistics."""

import math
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
    """torch writes only windows of one length, and would keep the example's for every size."""
    x, counts = input, output_size if isinstance(output_size, tuple | list) else [output_size] * rank
    is_global = all(isinstance(count, int) and count == 1 for count in counts)
    pairs = zip(x.shape[-rank:], counts, strict=True)
    is_even = all(isinstance(size, int) and size % (count or size) == 0 for size, count in pairs)
    if return_indices or is_global or is_even:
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
    if divisor := options.pop("divisor_override", None):  # which torch ignores
        if options.get("ceil_mode"):
            raise ValueError("an average pool cannot have both ceil_mode and divisor_override")
        mean = getattr(functional, f"avg_pool{rank}d")(input, kernel, stride, padding)
        return mean * math.prod(kernel) / divisor
    x, dynamic = input, [axis for axis in range(-rank, 0) if isinstance(kernel[axis], torch.SymInt)]
    for axis in dynamic:
        if padding[axis] or not statically_known_true(kernel[axis] == x.shape[axis]):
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


def _batch_norm(input: Tensor, mean: Tensor | None, variance: Any, **options: Any) -> Tensor | None:
    """torch uses running statistics wherever there are some."""
    is_forced = options["training"] and mean is not None
    return functional.batch_norm(input, None, None, **options) if is_forced else None


SPELLINGS: dict[Any, Callable[..., Tensor | None]] = {functional.batch_norm: _batch_norm}
for kind, rank in product(("avg", "max"), (1, 2, 3)):
    SPELLINGS[getattr(functional, f"{kind}_pool{rank}d")] = partial(_pool, kind, rank)
    SPELLINGS[getattr(functional, f"adaptive_{kind}_pool{rank}d")] = partial(
        _adaptive_pool, rank, kind == "avg"
    )
