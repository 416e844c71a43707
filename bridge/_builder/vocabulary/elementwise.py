"""Type rules for the calls that work element by element."""

import torch
import torch.nn.functional as F
from torch import Tensor

from bridge._builder.graph.nodes import Type, Value
from bridge._builder.vocabulary.groups import (
    ARITHMETIC,
    BITWISE,
    COMPARISONS,
    FLOAT_UNARY,
    LOGICAL,
    RANDOM,
    SHIFTS,
    UNARY,
)
from bridge._builder.vocabulary.rules import broadcast_dims, float_dtype, shared_dtype, types
from bridge._errors import Invalid, Unsupported


@types(*UNARY, torch.logical_not, torch.clone)
def _unary(x: Value) -> Type:
    return x.type


@types(torch.abs, torch.real, torch.imag)
def _real(x: Value) -> Type:
    return Type(x.dtype.to_real(), x.dims)


@types(torch.complex)
def _complex(real: Value, imag: Value) -> Type:
    return Type(float_dtype(real, imag).to_complex(), broadcast_dims(real, imag))


@types(*FLOAT_UNARY, *RANDOM)
def _float_unary(x: Value) -> Type:
    return Type(float_dtype(x), x.dims)


@types(F.elu, F.leaky_relu)
def _sloped(x: Value, alpha: float, /) -> Type:
    return Type(float_dtype(x), x.dims)


@types(F.gelu)
def _gelu(x: Value, *, approximate: str = "none") -> Type:
    return Type(float_dtype(x), x.dims)


@types(torch.clamp)
def _clamp(x: Value, min: float | None = None, max: float | None = None) -> Type:
    return x.type


@types(torch.isnan, torch.isinf)
def _predicate(x: Value) -> Type:
    return Type(torch.bool, x.dims)


@types(*ARITHMETIC, torch.atan2, torch.maximum, torch.minimum, *BITWISE, *SHIFTS, *LOGICAL)
def _binary(a: Value, b: Value) -> Type:
    return Type(shared_dtype(a, b), broadcast_dims(a, b))


@types(torch.div)
def _div(a: Value, b: Value, *, rounding_mode: str | None = None) -> Type:
    return Type((shared_dtype if rounding_mode else float_dtype)(a, b), broadcast_dims(a, b))


@types(*COMPARISONS)
def _comparison(a: Value, b: Value) -> Type:
    return Type(torch.bool, _binary(a, b).dims)


@types(torch.where)
def _where(condition: Value, a: Value, b: Value) -> Type:
    if condition.dtype != torch.bool:
        raise Invalid(f"the condition must be bool, not {condition.dtype}")
    return Type(shared_dtype(a, b), broadcast_dims(condition, a, b))


@types(Tensor.to)
def _to(x: Value, dtype: torch.dtype) -> Type:
    return Type(dtype, x.dims)


@types(Tensor.type_as)
def _type_as(x: Value, other: Value) -> Type:
    return Type(other.dtype, x.dims)


@types(Tensor.view)
def _view(x: Value, dtype: torch.dtype) -> Type:
    """Only the form that reads the same bits as another dtype of the same width."""
    if not isinstance(dtype, torch.dtype) or dtype.itemsize != x.dtype.itemsize:
        raise Unsupported(f"{x} cannot be viewed as {dtype}")
    return Type(dtype, x.dims)
