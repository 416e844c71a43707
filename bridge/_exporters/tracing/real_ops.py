"""ATen ops that torch's exporter writes wrongly or not at all, each in calls that come out right."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._decomp import get_decompositions
from torch.nn import functional

from bridge._exporters.tracing.placeholders import placeholder

aten = torch.ops.aten


def _on_floats(name: str, *operands: Any, **options: Any) -> Tensor | None:
    """torch loses the sign of `atan2(0, -1)`, and rounds a quotient before its floor."""
    if not (y := getattr(torch, name)(*operands, **options)).is_floating_point():
        return None
    tensors = [x.to(y.dtype) if isinstance(x, Tensor) else y.new_full((), x) for x in operands]
    return placeholder(name, tensors, options, y)


def _cumprod(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    y = torch.cumprod(x, dim, dtype=dtype)
    return placeholder("cumprod", (x.to(y.dtype), dim), {}, y)


def _stable_sort(x: Tensor, stable: bool | None, dim: int = -1, descending: bool = False) -> Any:
    options = {"dim": dim, "descending": descending, "stable": True}
    return placeholder("sort", (x,), options, torch.sort(x, **options))  # type: ignore[call-overload]


def _logcumsumexp(x: Tensor, dim: int) -> Tensor:
    """torch shifts by the greatest of all, under which the first sums underflow."""
    rows, at = x.movedim(dim, -1)[..., None, :], torch.arange(x.shape[dim], device=x.device)
    return torch.where(at <= at[:, None], rows, -math.inf).logsumexp(-1).movedim(-1, dim)


def _hamming_window(
    length: int, periodic: bool = True, alpha: float = 0.54, beta: float = 0.46, **options: Any
) -> Tensor:
    """ONNX's own has 25/46 for alpha."""
    dtype = options.get("dtype") or torch.get_default_dtype()
    at = torch.arange(length, device=options.get("device"), dtype=torch.promote_types(dtype, torch.float32))
    window = alpha - beta * torch.cos(2 * math.pi * at / (length - (not periodic)))
    return torch.where(at + length == 1, 1.0, window).to(dtype)


def _scatter_mean(
    x: Tensor, dim: int, index: Tensor, values: Tensor, how: str, include_self: bool = True
) -> Any:
    """torch writes a mean as a plain scatter."""
    if how != "mean":
        return None
    total = (x if include_self else torch.zeros_like(x)).scatter_add(dim, index, values)
    count = torch.full_like(x, include_self).scatter_add(dim, index, torch.ones_like(values))
    mean = total.div(count.clamp(min=1), rounding_mode=None if x.is_floating_point() else "floor")
    return torch.where(count > 0, mean, x)


def _attention(q: Tensor, k: Tensor, v: Tensor, mask: Any = None, *rest: Any, **options: Any) -> Tensor:
    """torch takes only four axes, and does not give zeros for a query that may see no key."""
    widened = (x[(None,) * (4 - x.ndim)] for x in (q, k, v))
    y = aten.scaled_dot_product_attention(*widened, mask, *rest, **options)
    y = y[(0,) * (4 - max(q.ndim, k.ndim, v.ndim))]
    if mask is None:
        return y
    return torch.where(
        (mask if mask.dtype == torch.bool else mask != -math.inf).any(-1, keepdim=True), y, 0.0
    )


SPELLINGS: dict[Any, Callable[..., Any]] = {
    **get_decompositions([aten.logaddexp, aten.logaddexp2, aten.xlogy, aten.heaviside]),
    **{op: partial(_on_floats, "atan2") for op in (aten.atan2.default, aten.arctan2.default)},
    **{op: partial(_on_floats, "remainder") for op in (aten.remainder.Tensor, aten.remainder.Scalar)},
    aten.remainder.Scalar_Tensor: partial(_on_floats, "remainder"),
    aten.div.Tensor_mode: partial(_on_floats, "div"),
    aten.floor_divide.default: partial(_on_floats, "div", rounding_mode="floor"),
    aten.sign.default: lambda x: torch.where(x.isnan(), 0, x).sign().to(x.dtype),
    aten.signbit.default: lambda x: (x < 0) | (x.reciprocal() < 0),
    aten.angle.default: lambda x: torch.where(x.isnan(), x, math.pi * (x < 0)),
    aten.log_sigmoid.default: lambda x: -functional.softplus(-x),  # the logarithm of a sigmoid underflows
    aten.cumprod.default: _cumprod,
    aten.sort.stable: _stable_sort,
    aten.argsort.stable: lambda *args, **options: _stable_sort(*args, **options)[1],
    aten.logcumsumexp.default: _logcumsumexp,
    **{
        getattr(aten.hamming_window, x): _hamming_window
        for x in aten.hamming_window.overloads()
        if "out" not in x
    },
    aten.scatter_reduce.two: _scatter_mean,
    aten.scaled_dot_product_attention.default: _attention,
}
