"""Type rules for the calls that work along axes."""

from collections.abc import Callable

import torch

from bridge._builder.graph.nodes import Dim, Type, Value
from bridge._builder.graph.sizes import axis_of
from bridge._builder.vocabulary.groups import FFTS, REDUCTIONS, SOFTMAXES
from bridge._builder.vocabulary.rules import (
    RULES,
    Ints,
    float_dtype,
    replace_axis,
    types,
)


@types(*REDUCTIONS)
def _reduction(x: Value, dim: Ints, keepdim: bool = False) -> Type:
    axes = {axis_of(axis, x.ndim) for axis in dim}
    dims = [1 if axis in axes else size for axis, size in enumerate(x.shape) if keepdim or axis not in axes]
    return Type(x.dtype, dims)


@types(torch.prod)
def _prod(x: Value, dim: int, keepdim: bool = False) -> Type:
    return _reduction(x, [dim], keepdim)


@types(torch.argmax, torch.argmin)
def _arg_extreme(x: Value, dim: int, keepdim: bool = False) -> Type:
    return Type(torch.int64, _reduction(x, [dim], keepdim).dims)


@types(*SOFTMAXES, torch.cumsum, torch.cumprod)
def _along(x: Value, dim: int) -> Type:
    if x.dims is not None:
        axis_of(dim, x.ndim)
    return x.type


def _fft(real_result: bool, half: bool) -> Callable[..., Type]:
    def rule(x: Value, n: Dim, dim: int) -> Type:
        dtype = float_dtype(x).to_real()
        return Type(
            dtype if real_result else dtype.to_complex(), replace_axis(x, dim, n // 2 + 1 if half else n)
        )

    return rule


RULES |= {op: _fft(op is torch.fft.irfft, op is torch.fft.rfft) for op in FFTS}


@types(torch.sort)
def _sort(x: Value, *, dim: int, descending: bool, stable: bool) -> tuple[Type, Type]:
    return _along(x, dim), Type(torch.int64, x.dims)
