"""Calls that compute what a plain torch call does, and have the source's gradient instead of torch's."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bridge._errors import BridgeError


def with_slope(y: Tensor, x: Tensor, slope: Tensor) -> Tensor:
    """`y`, whose gradient also reaches `x`, times `slope`. Zero times anything is zero here."""
    return _with_slope(y, x, slope) if torch.is_grad_enabled() else y


def refuse(y: Tensor, sources: Sequence[Tensor], message: str) -> Tensor:
    """`y`. A backward pass from it to any of `sources` raises `message`."""
    return _refuse(y.detach(), list(sources), message) if torch.is_grad_enabled() else y


def elu(x: Tensor, alpha: float) -> Tensor:
    """At zero it has the slope of its positive side."""
    return torch.where(x == 0, x, F.elu(x, alpha)) if _has_gradient(x) else F.elu(x, alpha)


# These three are infinitely steep at zero. Where a mask hides that result, torch's gradient is NaN.


def sqrt(x: Tensor) -> Tensor:
    y = torch.sqrt(x)
    return _with_slope(y.detach(), x, 0.5 / y) if _has_gradient(x) else y


def rsqrt(x: Tensor) -> Tensor:
    y = torch.rsqrt(x)
    return _with_slope(y.detach(), x, -0.5 * y**3) if _has_gradient(x) else y


def reciprocal(x: Tensor) -> Tensor:
    y = torch.reciprocal(x)
    return _with_slope(y.detach(), x, -y * y) if _has_gradient(x) else y


def _has_gradient(x: Tensor) -> bool:
    return torch.is_grad_enabled() and x.requires_grad


# They are ops because an exported program keeps an op's backward, and not an autograd function's.


@torch.library.custom_op("bridge::with_slope", mutates_args=())
def _with_slope(y: Tensor, x: Tensor, slope: Tensor) -> Tensor:
    return y.clone()


def _keep_slope(ctx: Any, inputs: Any, output: Tensor) -> None:
    _, x, slope = inputs
    ctx.shape = x.shape
    ctx.save_for_backward(slope)


def _sloped(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    (slope,) = ctx.saved_tensors
    vanishes = ((gradient == 0) & ~slope.isfinite()) | ((slope == 0) & ~gradient.isfinite())
    return gradient, torch.where(vanishes, 0, gradient * slope).sum_to_size(ctx.shape), None


_with_slope.register_fake(lambda y, x, slope: torch.empty_like(y))
_with_slope.register_autograd(_sloped, setup_context=_keep_slope)


@torch.library.custom_op("bridge::refuse_gradient", mutates_args=())
def _refuse(y: Tensor, sources: list[Tensor], message: str) -> Tensor:
    return y.clone()


@torch.library.custom_op("bridge::refused_gradient", mutates_args=())
def _refused(gradient: Tensor, source: Tensor, message: str) -> Tensor:
    """Compiling traces the backward pass, and only running it may fail."""
    raise BridgeError(message)


def _keep_sources(ctx: Any, inputs: Any, output: Tensor) -> None:
    _, sources, ctx.message = inputs
    ctx.save_for_backward(*sources)


def _refusing(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    return None, [_refused(gradient, x, ctx.message) for x in ctx.saved_tensors], None


_refuse.register_fake(lambda y, sources, message: torch.empty_like(y))
_refused.register_fake(lambda gradient, source, message: torch.empty_like(source))
_refuse.register_autograd(_refusing, setup_context=_keep_sources)
