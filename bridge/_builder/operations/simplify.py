"""Exact rewrites that are applied as each call is recorded. A rule returns None to leave the call."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bridge._builder.graph.constants import as_weight, is_zero, number_in
from bridge._builder.graph.nodes import Constant, Dim, Value
from bridge._builder.graph.sizes import with_rank
from bridge._builder.operations.quantization import (
    dequantize,
    follows_its_layer,
    is_quantized_weight,
    permuted,
    rearranged,
)
from bridge._builder.operations.tensors import is_weight
from bridge._builder.recorder.record import SIMPLIFICATIONS, F, T, call
from bridge._builder.vocabulary import CONVS, RULES, TRANSPOSED_CONVS
from bridge._builder.vocabulary.rules import registrar
from bridge._errors import Invalid
from bridge._runtime.quantization import fake_quantize_range

_simplifies = registrar(SIMPLIFICATIONS)


@_simplifies(Tensor.size)
def _size(x: Value, dim: int) -> Dim:
    return x.shape[dim]


@_simplifies(Tensor.item)
def _item(x: Value) -> Dim | None:
    return None if x.items is None else x.items.item()


@_simplifies(Tensor.to)
def _to(x: Value, dtype: torch.dtype) -> Value | None:
    # A cast to a named float type is there to hold that type after module.half().
    needless = x.dtype == dtype and (isinstance(x, Constant) or not dtype.is_floating_point)
    return x if needless else None


@_simplifies(torch.floor, torch.ceil, torch.round)
def _whole(x: Value) -> Value | None:
    return None if x.dtype.is_floating_point else x


@_simplifies(torch.reshape)
def _reshape(x: Value, shape: Sequence[Dim]) -> Value | None:
    dims = tuple(RULES[torch.reshape](x, shape).dims)
    if dims == x.dims:
        return x
    if -1 in shape and isinstance(dims[shape.index(-1)], int) and None not in dims:
        return T.reshape(x, dims)  # -1 is ambiguous for an empty batch
    if x.op is torch.nn.functional.linear and (flattened := _undo(x.args[0], torch.reshape)):
        rows = flattened[0]  # formats whose product takes only matrices flatten the rows around it
        if rows.dims and (*rows.shape[:-1], x.shape[-1]) == dims and rows.shape[-1] == x.args[0].shape[-1]:
            return F.linear(rows, *x.args[1:])
    if x.op is fake_quantize_range and is_quantized_weight(x) and x.args[1].dims in ((), dims[-1:]):
        return rearranged(x, lambda weight: T.reshape(weight, shape), lambda part: part)
    source = _undo(x, torch.reshape) or _undo(x, torch.unsqueeze)
    return T.reshape(source[0], shape) if source else None


@_simplifies(torch.permute)
def _permute(x: Value, dims: Sequence[int]) -> Value | None:
    if x.dims is not None and list(dims) == sorted(dims):
        return x
    if follows_its_layer(x):
        return permuted(x, dims)
    if x.op is torch.detach and isinstance(x.args[0], Constant):
        return T.detach(T.permute(x.args[0], dims))
    source = _undo(x, torch.permute)
    return T.permute(source[0], [source[1][axis] for axis in dims]) if source else None


@_simplifies(torch.select)
def _select(x: Value, dim: int, index: Dim) -> Value | None:
    if (
        x.op in (torch.unsqueeze, torch.stack)
        and isinstance(index, int)
        and x.args[1] % x.ndim == dim % x.ndim
    ):
        part = x.args[0] if x.op is torch.unsqueeze else x.args[0][index]
        return part if part.dims is not None else None
    is_stack = x.op is torch.cat and all(part.op is torch.unsqueeze and part.dims for part in x.args[0])
    if is_stack and isinstance(index, int) and x.args[1] % x.ndim == dim % x.ndim:
        return T.select(x.args[0][index], dim, 0) if all(p.shape[dim] == 1 for p in x.args[0]) else None
    if x.shape[dim] == 1 and isinstance(index, int) and not isinstance(x, Constant):  # a squeeze
        axis = dim % x.ndim
        if x.op is torch.reshape and x.args[0].dims == x.shape[:axis] + x.shape[axis + 1 :]:
            return x.args[0]
        if x.op is torch.permute and x.args[0].op in (torch.reshape, torch.unsqueeze):
            dropped = x.args[1][axis]
            order = [source - (source > dropped) for source in x.args[1] if source != dropped]
            return T.permute(T.select(x.args[0], dropped, 0), order)
    return None


def _undo(x: Value, op: Any) -> tuple[Any, ...] | None:
    made_by = (x.view if isinstance(x, Constant) else (x.op, x.args)) or (None, ())
    return made_by[1] if made_by[0] is op else None


@_simplifies(operator.getitem)
def _getitem(x: Value, key: Sequence[Any]) -> Value | None:
    if not key:
        return x
    return call(operator.getitem, x, key[:-1]) if key[-1] == slice(None) else None


@_simplifies(torch.broadcast_to)
def _broadcast_to(x: Value, size: Sequence[Dim]) -> Value | None:
    return x if x.dims == size else None


@_simplifies(torch.tile)
def _tile(x: Value, dims: Sequence[Dim]) -> Value | None:
    return x if all(times == 1 for times in dims) else None


@_simplifies(torch.cat)
def _cat(tensors: Sequence[Value], dim: int) -> Value | None:
    return tensors[0] if len(tensors) == 1 else None


@_simplifies(torch.stack)
def _stack(tensors: Sequence[Value], dim: int) -> Value | None:
    return T.unsqueeze(tensors[0], dim) if len(tensors) == 1 else None


@_simplifies(torch.flip)
def _flip(x: Value, dims: Sequence[int]) -> Value | None:
    return x if not dims else x.args[0] if x.op is torch.flip and x.args[1] == dims else None


@_simplifies(torch.real)
def _real(x: Value) -> Value | None:
    if not x.dtype.is_complex:
        return x
    return T.broadcast_to(x.args[0], x.shape) if x.op is torch.complex and x.dims is not None else None


@_simplifies(torch.imag)
def _imag(x: Value) -> Value | None:
    return T.broadcast_to(x.args[1], x.shape) if x.op is torch.complex and x.dims is not None else None


@_simplifies(torch.matmul)
def _matmul(a: Value, b: Value) -> Value | None:
    """A product with a weight is a linear layer, which passes and writers then find in one form."""
    activation = not isinstance(a, Constant) or is_zero(a)
    layer = activation and is_weight(b) and b.ndim == 2 and b.dtype.is_floating_point
    return F.linear(a, T.permute(as_weight(b), [1, 0])) if layer else None


@_simplifies(torch.add)
def _add(a: Value, b: Value) -> Value | None:
    if isinstance(a, Constant) and not isinstance(b, Constant):
        return b + a
    if (
        a.op is torch.nn.functional.linear
        and a.args[2] is None
        and is_weight(b)
        and b.dims == a.args[1].shape[:1]
    ):
        return F.linear(*a.args[:2], as_weight(b))
    if a.op in (*CONVS, *TRANSPOSED_CONVS) and a.args[2] is None and isinstance(b, Constant) and b.name:
        per_channel = with_rank(b.shape, a.ndim) == [1, a.shape[1], *[1] * (a.ndim - 2)] and b.ndim > 0
        return call(a.op, *a.args[:2], as_weight(T.reshape(b, [-1])), *a.args[3:]) if per_channel else None
    return None


@_simplifies(torch.mul)
def _mul(a: Value, b: Value) -> Value | None:
    if isinstance(a, Constant) and not isinstance(b, Constant):
        return b * a
    floats, zero = a.args if a.op is torch.sub else (a, None)
    if (values := _cast_weight(floats)) is not None and isinstance(b, Constant):
        # This is how a source spells a weight that its runtime must not fuse into an integer kernel.
        offset = zero if isinstance(zero, Constant | None) else _cast_weight(zero)
        if offset is not None or zero is None:
            return dequantize(values, b, offset)
    return a if b.dims == () and number_in(b) == 1 else None


def _cast_weight(x: Value) -> Constant | None:
    source = x.args[0] if x.op is Tensor.type_as else None
    return source if isinstance(source, Constant) and source.dtype in (torch.int8, torch.uint8) else None


@_simplifies(torch._assert_async)
def _assert(condition: Value, message: str) -> tuple[()] | None:
    if isinstance(condition, Constant) and not condition.tensor.item():
        raise Invalid(message)
    return () if isinstance(condition, Constant) else None
