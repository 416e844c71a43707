"""ATen's ops in the builder's vocabulary.

A rule takes the type of its result, which Dynamo knows, and then the op's own arguments. It returns None, or
raises, for a form that is to run in torch.
"""

import itertools
import operator
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch._decomp import _core_aten_decompositions_post_autograd, get_decompositions
from torch.nn import functional

from bridge._builder import Dim, F, Size, T, Value, call, vocabulary
from bridge._builder.graph.sizes import product
from bridge._builder.operations import indexing, recurrent, tensors
from bridge._builder.operations.tensors import as_value, cast
from bridge._builder.vocabulary.rules import registrar
from bridge._compile.spellings import transposed

aten: Any = torch.ops.aten
RULES: dict[Any, Callable[..., Any]] = {}  # by overload, or by the packet of all
_rule = registrar(RULES)
_ON_FLAGS = dict.fromkeys((torch.mul, torch.minimum), torch.logical_and)
_ON_FLAGS |= dict.fromkeys((torch.add, torch.maximum), torch.logical_or)
_INT8_WORK = 1_000_000  # multiply-adds with w_hh that repay a call of the kernel
_STRIDED = aten.unfold_copy, aten.diagonal_copy, aten.view_as_complex  # their parts read memory's layout


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """torch's own, for the ops that have no rule."""
    table: Any = _core_aten_decompositions_post_autograd() | get_decompositions([aten.linalg_vector_norm])
    return {
        op: parts for op, parts in table.items() if not rule_for(op) and op.overloadpacket not in _STRIDED
    }


def rule_for(op: Any) -> Callable[..., Any] | None:
    if op in vocabulary.RULES:
        return partial(_own, op)
    return RULES.get(op) or RULES.get(getattr(op, "overloadpacket", None))


def _own(op: Any, y: Any, *args: Any, **kwargs: Any) -> Any:
    """The CPU kernel multiplies int8 weights as they are, where native code would widen them at each call."""
    if op in recurrent.CALLS and (layer := recurrent.CALLS[op](*args, **kwargs)).w_hh_scale:
        work = product([*layer.x.shape[:2], *layer.w_hh[0].shape])
        if not kwargs.get("integers") and (isinstance(work, Size) or work > _INT8_WORK):
            return None
    return call(op, *args, **kwargs)


def _each(op: Any, y: Any, *operands: Any, alpha: Any = 1, **options: Any) -> Value:
    """torch promotes the operands of a call on each element, and the vocabulary does not."""
    dtype = torch.result_type(*map(_example, operands)) if op in vocabulary.COMPARISONS else y.dtype
    op = _ON_FLAGS.get(op, op) if dtype == torch.bool else op
    *first, last = (_as(dtype, x) for x in operands)
    return call(op, *first, last if alpha == 1 else _each(torch.mul, y, last, alpha), **options)


def _as(dtype: torch.dtype, x: Any) -> Value:
    return cast(as_value(x, dtype), dtype)


def _example(x: Any) -> Any:
    if isinstance(x, Value):
        return torch.empty([1] * min(x.ndim, 1), dtype=x.dtype)
    return x if isinstance(x, float | bool) else 0


for _op in (*vocabulary.FLOAT_UNARY, *vocabulary.UNARY, *vocabulary.BINARY, torch.logical_not):
    if getattr(torch, _op.__name__, None) is _op or _op in (functional.silu, functional.hardswish):
        RULES[getattr(aten, _op.__name__)] = partial(_each, _op)

RULES |= {
    aten.isnan: lambda y, x: T.isnan(x),
    aten.isinf: lambda y, x: T.isinf(x),
    aten.gelu: lambda y, x, **options: F.gelu(x, **options),
    aten.leaky_relu: lambda y, x, slope=0.01: F.leaky_relu(x, slope),
    aten.elu: lambda y, x, alpha=1.0, scale=1, inner=1: F.elu(x, alpha) * scale if inner == 1 else None,
    aten.where.self: lambda y, condition, a, b: T.where(condition, _as(y.dtype, a), _as(y.dtype, b)),
    torch.ops.prims.convert_element_type: lambda y, x, dtype: cast(x, dtype),
    aten.true_divide: partial(_each, torch.div),
    aten._to_copy: lambda y, x, **_: cast(x, y.dtype),
    aten.copy: lambda y, x, source, *_: T.broadcast_to(cast(source, y.dtype), y.dims),
    aten.expand: lambda y, x, *_, **__: T.broadcast_to(x, y.dims),
    aten.permute: lambda y, x, order: T.permute(x, [axis % x.ndim for axis in order]),
    aten.t: lambda y, x: transposed(x, 0, -1),
    aten.transpose.int: lambda y, x, *axes: transposed(x, *axes),
    aten.unsqueeze: lambda y, x, axis: T.unsqueeze(x, axis % (x.ndim + 1)),
    aten.select.int: lambda y, x, axis, index: T.select(x, axis % x.ndim, index),
    aten.slice.Tensor: lambda y, x, dim=0, start=None, end=None, step=1: indexing.slice_axis(
        x, dim, start, end, step
    ),
    aten.split_with_sizes: lambda y, x, sizes, axis=0: indexing.split(x, axis, sizes),
    aten.flip: lambda y, x, axes: T.flip(x, [axis % x.ndim for axis in axes]),
    aten.repeat: lambda y, x, times: T.tile(x, times),
    aten.cat: lambda y, parts, axis=0: T.cat([cast(x, y.dtype) for x in parts], axis % len(y.dims)),
    aten.constant_pad_nd: lambda y, x, amounts, value=0: F.pad(x, amounts, value=float(value)),
    aten.full: lambda y, _, value, **__: tensors.full(y.dims, value, y.dtype),
    aten.full_like: lambda y, _, value, **__: tensors.full(y.dims, value, y.dtype),
    aten.scalar_tensor: lambda y, value, **_: as_value(value, y.dtype),
    aten.embedding: lambda y, table, indices, *_: indexing.gather(table, 0, indexing.unwrapped(indices)),
    aten.index_select: lambda y, x, axis, indices: indexing.gather(x, axis, indexing.unwrapped(indices)),
    aten.gather: lambda y, x, axis, indices: T.gather(
        x, axis % x.ndim, indexing.checked(indices, x.shape[axis])
    ),
    aten.mm.default: lambda y, a, b: _product(a, b),
    aten.bmm.default: lambda y, a, b: a @ b,
    aten.addmm.default: lambda y, bias, a, b: (
        _product(a, b, bias) if bias.dims == y.dims[1:] else _product(a, b) + bias
    ),
    aten._softmax: lambda y, x, axis, _: T.softmax(x, axis),
    aten._log_softmax: lambda y, x, axis, _: T.log_softmax(x, axis),
    aten.cumsum: lambda y, x, axis, **_: T.cumsum(cast(x, y.dtype), axis),
    aten.argmax: lambda y, x, axis, keepdim=False: T.argmax(x, axis, keepdim),
    aten.argmin: lambda y, x, axis, keepdim=False: T.argmin(x, axis, keepdim),
    aten._assert_tensor_metadata: lambda y, *_, **__: (),
}


@_rule(aten.view.default, aten._unsafe_view, aten.squeeze, aten.clone, aten.alias, aten.lift_fresh_copy)
def _same_elements(y: Any, x: Value, *_: Any, **__: Any) -> Value:
    return T.reshape(x, y.dims)


@_rule(aten.empty, aten.empty_like, aten.empty_strided, aten.empty_permuted, aten.zeros, aten.new_zeros)
def _zeros(y: Any, *_: Any, **__: Any) -> Value:
    return tensors.full(y.dims, 0, y.dtype)


@_rule(aten.clamp)
def _clamp(y: Any, x: Value, min: Any = None, max: Any = None) -> Value:
    x = cast(x, y.dtype) if min is None else T.maximum(cast(x, y.dtype), _as(y.dtype, min))
    return x if max is None else T.minimum(x, _as(y.dtype, max))


RULES[aten.hardtanh] = lambda y, x, low=-1.0, high=1.0: _clamp(y, x, low, high)


@_rule(aten._assert_async.msg)
def _assert(y: None, condition: Value, message: str) -> tuple[()]:
    return call(torch._assert_async, T.reshape(cast(condition, torch.bool), []), message)


@_rule(aten.arange.start_step)
def _arange(y: Any, start: Any, end: Any, step: Any = 1, **_: Any) -> Value | None:
    is_whole = isinstance(start, Dim) and isinstance(step, Dim)
    return cast(T.arange(y.dims[0]) * step + start, y.dtype) if is_whole else None


@_rule(aten.slice_scatter)
def _slice_scatter(
    y: Any, x: Value, part: Value, axis: int = 0, start: Any = 0, end: Any = None
) -> Value | None:
    """What an assignment to a slice becomes."""
    if not isinstance(start, int) or start < 0:
        return None
    before, after = (
        indexing.slice_axis(x, axis, *ends) for ends in ((0, start), (start + part.shape[axis], None))
    )
    return T.cat([x for x in (before, cast(part, y.dtype), after) if x.shape[axis] != 0], axis % x.ndim)


@_rule(aten.index.Tensor)
def _index(y: Any, x: Value, key: Sequence[Any]) -> Value | None:
    indices = list(itertools.dropwhile(lambda part: part is None, key))
    if any(part is None or part.dtype != torch.int64 or not part.ndim for part in indices):
        return None
    return call(operator.getitem, x, [*[slice(None)] * (len(key) - len(indices)), *indices])


@_rule(aten.index_put)
def _index_put(y: Any, x: Value, indices: Sequence[Any], values: Value) -> Value | None:
    is_plain = all(part is not None and part.dtype == torch.int64 for part in indices)
    return T.index_put(x, indices, cast(values, y.dtype)) if is_plain else None


def _product(a: Value, b: Value, bias: Value | None = None) -> Value:
    return F.linear(a, T.permute(b, [1, 0]), bias)


@_rule(aten.convolution)
def _convolution(y: Any, x: Value, weight: Value, bias: Value | None, *window: Any) -> Value:
    *sizes, is_transposed, extra, groups = window
    stride, padding, dilation, extra = (_for_each_axis(x.ndim - 2, part) for part in (*sizes, extra))
    if is_transposed:
        op = vocabulary.TRANSPOSED_CONVS[x.ndim - 3]
        return call(op, x, weight, bias, stride, padding, extra, groups, dilation)
    return call(vocabulary.CONVS[x.ndim - 3], x, weight, bias, stride, padding, dilation, groups)


def _for_each_axis(count: int, sizes: Sequence[int]) -> Sequence[int]:
    return tuple(map(operator.index, sizes)) * (count // len(sizes))


@_rule(aten.max_pool2d_with_indices)
def _max_pool(
    y: Any, x: Value, kernel: Any, stride: Any = (), padding: Any = (0,), dilation: Any = (1,)
) -> Any:
    window = (_for_each_axis(2, part) for part in (kernel, stride or kernel, padding, dilation))
    return F.max_pool2d(x, *window), None


@_rule(aten.avg_pool2d)
def _average_pool(
    y: Any,
    x: Value,
    kernel: Any,
    stride: Any = (),
    padding: Any = (0,),
    ceil: bool = False,
    pads: bool = True,
) -> Value | None:
    window = (_for_each_axis(2, part) for part in (kernel, stride or kernel, padding))
    return None if ceil else F.avg_pool2d(x, *window, count_include_pad=pads)


@_rule(aten.native_layer_norm)
def _layer_norm(y: Any, x: Value, *rest: Any) -> Any:
    return F.layer_norm(x, *rest), None, None


@_rule(aten.native_group_norm)
def _group_norm(y: Any, x: Value, weight: Any, bias: Any, *sizes: Any) -> Any:
    return F.group_norm(x, sizes[-2], *_affine(x, weight, bias), sizes[-1]), None, None


@_rule(aten._native_batch_norm_legit_no_training)
def _batch_norm(
    y: Any, x: Value, weight: Any, bias: Any, mean: Value, var: Value, _: float, eps: float
) -> Any:
    return F.batch_norm(x, mean, var, *_affine(x, weight, bias), eps=eps), None, None


def _affine(x: Value, *given: Value | None) -> list[Value]:
    pairs = zip(given, (1, 0), strict=True)
    return [tensors.full(x.shape[1:2], absent, x.dtype) if part is None else part for part, absent in pairs]


@_rule(aten.any)
def _any(y: Any, x: Value, axes: Any = None, keepdim: bool = False) -> Value:
    axes = range(x.ndim) if axes is None else [axes] if isinstance(axes, int) else axes
    return cast(tensors.reduce(torch.sum, cast(cast(x, torch.bool), torch.int64), axes, keepdim) > 0, y.dtype)


@_rule(aten.max.dim)
def _max(y: Any, x: Value, axis: int, keepdim: bool = False) -> Any:
    return T.amax(x, axis, keepdim), T.argmax(x, axis, keepdim)


def _reduction(op: Any, y: Any, x: Value, axes: Any = None, keepdim: bool = False, **_: Any) -> Value:
    return tensors.reduce(op, cast(x, y.dtype), axes or range(x.ndim), keepdim)


RULES[aten.max.default] = partial(_reduction, torch.amax)
RULES |= {
    getattr(aten, name): partial(_reduction, getattr(torch, name)) for name in ("sum", "mean", "amax", "amin")
}


@_rule(aten.var_mean.correction, aten.var.correction)
def _variance(y: Any, x: Value, axes: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    axes = axes or range(x.ndim)
    mean = tensors.reduce(torch.mean, x, axes, True)
    freedom = _as(x.dtype, product(x.shape[axis] for axis in axes)) - (
        1 if correction is None else correction
    )
    variance = tensors.reduce(torch.sum, (x - mean) * (x - mean), axes, keepdim) / T.relu(freedom)
    return (variance, T.reshape(mean, variance.shape)) if isinstance(y, list) else variance
