"""The ATen ops on complex tensors that torch's exporter lacks, spelled on real and imaginary parts."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

aten = torch.ops.aten

# These treat the two parts alike. With each, the places of the values that may be real, or Python numbers.
_LINEAR: dict[Any, Sequence[int]] = {
    **dict.fromkeys((aten.select.int, aten.select_scatter.default, aten.slice_scatter.default), ()),
    **dict.fromkeys((aten.unsqueeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.unfold.default), ()),
    **dict.fromkeys((aten.split.Tensor, aten.split_with_sizes.default, aten.unbind.int), ()),
    **dict.fromkeys((aten.expand.default, aten.repeat.default, aten.zeros_like.default), ()),
    **dict.fromkeys((aten.index.Tensor, aten.index_select.default, aten.gather.default), ()),
    aten.cumsum.default: (),
    **dict.fromkeys((aten.copy.default, aten.fill.Tensor, aten.fill.Scalar), (1,)),
    aten.pad.default: (3,),
    aten.masked_fill.Scalar: (2,),
    **dict.fromkeys((aten.where.self, aten.where.ScalarSelf, aten.where.ScalarOther), (1, 2)),
}


def _is_complex(x: Any) -> bool:
    return x.is_complex() if isinstance(x, Tensor) else isinstance(x, complex)


def _parts(x: Any) -> tuple[Any, Any]:
    if isinstance(x, Tensor) and not x.is_complex():
        return x, torch.zeros_like(x)
    return (None, None) if x is None else (x.real, x.imag)


def _linear(op: Any, *args: Any, **options: Any) -> Any:
    pairs = [_parts(x) if i in _LINEAR[op] or _is_complex(x) else (x, x) for i, x in enumerate(args)]
    return pytree.tree_map(torch.complex, *(op(*half, **options) for half in zip(*pairs, strict=True)))


def _with_number(op: Any, x: Tensor, number: Any, *rest: Any, **options: Any) -> Tensor | None:
    if not isinstance(number, complex):
        return None
    dtype = torch.result_type(x, number).to_real()
    tensor = torch.complex(*(torch.full((), part, dtype=dtype, device=x.device) for part in _parts(number)))
    return op.overloadpacket(x, tensor, **options, **dict(zip(["alpha"], rest, strict=False)))


def _einsum(equation: str, operands: Sequence[Tensor], **options: Any) -> Tensor:
    """A sum over the ways to take one part of each operand. Each imaginary one turns it by a quarter."""
    turns: list[Any] = [0, 0, 0, 0]
    for chosen in product(*(enumerate(_parts(x) if x.is_complex() else [x]) for x in operands)):
        counts, parts = zip(*chosen, strict=True)
        turns[sum(counts) % 4] = turns[sum(counts) % 4] + torch.einsum(equation, *parts)
    return torch.complex(turns[0] - turns[2], turns[1] - turns[3])


def _angle(z: Tensor) -> Tensor:
    return torch.atan2(*reversed(_parts(z)))


def _power(z: Tensor, exponent: Any) -> Tensor | None:
    if _is_complex(exponent):
        return None
    return z * z if exponent == 2 else torch.polar(z.abs() ** exponent, _angle(z) * exponent)


def _on_complex(spell: Callable[..., Any], *args: Any, **options: Any) -> Any:
    return spell(*args, **options) if any(map(_is_complex, pytree.tree_leaves(args))) else None


_ARITHMETIC = (aten.add.Tensor, aten.sub.Tensor, aten.rsub.Scalar, aten.mul.Tensor, aten.div.Tensor)
_RULES: dict[Any, Callable[..., Any]] = {
    **{op: partial(_linear, op) for op in _LINEAR},
    **{op: partial(_with_number, op) for op in _ARITHMETIC},
    aten.einsum.default: _einsum,
    aten.angle.default: _angle,
    aten.exp.default: lambda z: torch.polar(_parts(z)[0].exp(), _parts(z)[1]),
    aten.log.default: lambda z: torch.complex(z.abs().log(), _angle(z)),
    aten.sgn.default: lambda z: z / torch.where(z.abs() == 0, 1.0, z.abs()),
    aten.sqrt.default: lambda z: _power(z, 0.5),
    aten.pow.Tensor_Scalar: _power,
}
SPELLINGS: dict[Any, Callable[..., Any]] = {op: partial(_on_complex, rule) for op, rule in _RULES.items()}
