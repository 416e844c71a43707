"""The torch calls that a program is made of, each with the rule that types its result.

A rule's signature is the canonical form of its call: passes and writers find every argument in that
position, with defaults filled in. Tensor operands of one call share a dtype, so nothing is promoted.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bridge._builder.graph.nodes import Dim, Size, Type, Value
from bridge._builder.graph.sizes import agree, axis_of, broadcast, exact_quotient, nonnegative, product
from bridge._calls import GruCall, LstmCall
from bridge._errors import Invalid, Unsupported
from bridge._runtime import int8, recurrent_ops, training

RULES: dict[Any, Callable[..., Any]] = {}

FLOAT_UNARY = (
    *(torch.exp, torch.expm1, torch.log, torch.log1p, torch.sqrt, torch.rsqrt, torch.reciprocal, torch.erf),
    *(torch.sin, torch.cos, torch.tan, torch.asin, torch.acos, torch.atan),
    *(torch.sinh, torch.cosh, torch.tanh, torch.asinh, torch.acosh, torch.atanh),
    *(torch.sigmoid, F.softplus, F.softsign, F.silu, F.mish, F.hardswish),
)
UNARY = (
    torch.abs,
    torch.neg,
    torch.sign,
    torch.floor,
    torch.ceil,
    torch.round,
    torch.relu,
    torch.bitwise_not,
)
ARITHMETIC = (torch.add, torch.sub, torch.mul, torch.pow, torch.fmod, torch.remainder)
BITWISE = (torch.bitwise_and, torch.bitwise_or, torch.bitwise_xor)
SHIFTS = (torch.bitwise_left_shift, torch.bitwise_right_shift)
COMPARISONS = (torch.eq, torch.ne, torch.lt, torch.le, torch.gt, torch.ge)
LOGICAL = (torch.logical_and, torch.logical_or, torch.logical_xor)
BINARY = (
    *ARITHMETIC,
    torch.div,
    torch.atan2,
    torch.maximum,
    torch.minimum,
    *BITWISE,
    *SHIFTS,
    *COMPARISONS,
    *LOGICAL,
)
REDUCTIONS = (torch.sum, torch.mean, torch.amax, torch.amin, torch.logsumexp)
CASTS = (Tensor.to, Tensor.type_as)
ELEMENTWISE = (
    *(*FLOAT_UNARY, *UNARY, *BINARY, *CASTS, torch.where, torch.clamp, torch.clone, torch.logical_not),
    *(F.elu, F.leaky_relu, F.gelu, torch.isnan, torch.isinf, torch.real, torch.imag, torch.complex),
)
TRAINING = (training.dropout, training.dropout_mask, training.batch_norm, training.refuse)
RANDOM = (torch.rand_like, torch.randn_like)
VIEWS = (torch.reshape, torch.permute, torch.unsqueeze, torch.select, torch.broadcast_to, operator.getitem)
FFTS = (torch.fft.fft, torch.fft.ifft, torch.fft.rfft, torch.fft.irfft)
FACTORIES = (torch.arange, torch.full)  # they make int64 tensors on the module's device
# Indexed by the number of spatial axes, less one.
CONVS = (F.conv1d, F.conv2d, F.conv3d)
TRANSPOSED_CONVS = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)
MAX_POOLS = (F.max_pool1d, F.max_pool2d, F.max_pool3d)
AVERAGE_POOLS = (F.avg_pool1d, F.avg_pool2d, F.avg_pool3d)

Ints = Sequence[int]


def _types(*ops: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(rule: Callable[..., Any]) -> Callable[..., Any]:
        RULES.update(dict.fromkeys(ops, rule))
        return rule

    return register


def _dtype(*values: Value | None) -> torch.dtype:
    dtypes = list(dict.fromkeys(value.dtype for value in values if value is not None))
    if len(dtypes) > 1:
        raise Invalid(f"its operands must share a dtype, and are {' and '.join(map(str, dtypes))}")
    return dtypes[0]


def _float(*values: Value | None) -> torch.dtype:
    if not ((dtype := _dtype(*values)).is_floating_point or dtype.is_complex):
        raise Unsupported(f"it is supported on floats only, not on {dtype}")
    return dtype


def _rank(x: Value, rank: int, what: str) -> tuple[Dim, ...]:
    if x.ndim != rank:
        raise Invalid(f"{what} must have rank {rank}, and is {x}")
    return x.shape


def _broadcast(*values: Value) -> Sequence[Dim | None] | None:
    return None if any(x.dims is None for x in values) else broadcast(*(x.shape for x in values))


def _replace(x: Value, axis: int, *dims: Dim | None) -> list[Dim | None]:
    axis = axis_of(axis, x.ndim)
    return [*x.shape[:axis], *dims, *x.shape[axis + 1 :]]


# Element by element


@_types(*UNARY, torch.logical_not, torch.clone)
def _unary(x: Value) -> Type:
    return x.type


@_types(torch.abs, torch.real, torch.imag)
def _real(x: Value) -> Type:
    return Type(x.dtype.to_real(), x.dims)


@_types(torch.complex)
def _complex(real: Value, imag: Value) -> Type:
    return Type(_float(real, imag).to_complex(), _broadcast(real, imag))


@_types(*FLOAT_UNARY, *RANDOM)
def _float_unary(x: Value) -> Type:
    return Type(_float(x), x.dims)


@_types(F.elu, F.leaky_relu)
def _sloped(x: Value, alpha: float, /) -> Type:
    return _float_unary(x)


@_types(F.gelu)
def _gelu(x: Value, *, approximate: str = "none") -> Type:
    return _float_unary(x)


@_types(torch.clamp)
def _clamp(x: Value, min: float | None = None, max: float | None = None) -> Type:
    return x.type


@_types(torch.isnan, torch.isinf)
def _predicate(x: Value) -> Type:
    return Type(torch.bool, x.dims)


@_types(*ARITHMETIC, torch.atan2, torch.maximum, torch.minimum, *BITWISE, *SHIFTS, *LOGICAL)
def _binary(a: Value, b: Value) -> Type:
    return Type(_dtype(a, b), _broadcast(a, b))


@_types(torch.div)
def _div(a: Value, b: Value, *, rounding_mode: str | None = None) -> Type:
    return Type((_dtype if rounding_mode else _float)(a, b), _broadcast(a, b))


@_types(*COMPARISONS)
def _comparison(a: Value, b: Value) -> Type:
    return Type(torch.bool, _binary(a, b).dims)


@_types(torch.where)
def _where(condition: Value, a: Value, b: Value) -> Type:
    if condition.dtype != torch.bool:
        raise Invalid(f"the condition must be bool, not {condition.dtype}")
    return Type(_dtype(a, b), _broadcast(condition, a, b))


@_types(Tensor.to)
def _to(x: Value, dtype: torch.dtype) -> Type:
    return Type(dtype, x.dims)


@_types(Tensor.type_as)
def _type_as(x: Value, other: Value) -> Type:
    return Type(other.dtype, x.dims)


# Along axes


@_types(*REDUCTIONS)
def _reduction(x: Value, dim: Ints, keepdim: bool = False) -> Type:
    axes = {axis_of(axis, x.ndim) for axis in dim}
    dims = [1 if axis in axes else size for axis, size in enumerate(x.shape) if keepdim or axis not in axes]
    return Type(x.dtype, dims)


@_types(torch.prod)
def _prod(x: Value, dim: int, keepdim: bool = False) -> Type:
    return _reduction(x, [dim], keepdim)


@_types(torch.argmax, torch.argmin)
def _arg_extreme(x: Value, dim: int, keepdim: bool = False) -> Type:
    return Type(torch.int64, _reduction(x, [dim], keepdim).dims)


@_types(torch.softmax, torch.log_softmax, torch.cumsum, torch.cumprod)
def _along(x: Value, dim: int) -> Type:
    if x.dims is not None:
        axis_of(dim, x.ndim)
    return x.type


def _fft(real_result: bool, half: bool) -> Callable[..., Type]:
    def rule(x: Value, n: Dim, dim: int) -> Type:
        dtype = _float(x).to_real()
        return Type(dtype if real_result else dtype.to_complex(), _replace(x, dim, n // 2 + 1 if half else n))

    return rule


RULES |= {op: _fft(op is torch.fft.irfft, op is torch.fft.rfft) for op in FFTS}


@_types(torch.sort)
def _sort(x: Value, *, dim: int, descending: bool, stable: bool) -> tuple[Type, Type]:
    return _along(x, dim), Type(torch.int64, x.dims)


# Movement


@_types(torch.reshape)
def _reshape(x: Value, shape: Sequence[Dim]) -> Type:
    if sum(dim == -1 for dim in shape) > 1 or any(isinstance(dim, int) and dim < -1 for dim in shape):
        raise Invalid(f"{list(shape)} is not a shape")
    given = [dim for dim in shape if dim != -1]
    rest = exact_quotient(x.shape, given) if x.dims is not None and all(map(nonnegative, given)) else None
    dims = [rest if dim == -1 else dim for dim in shape]
    static = x.static_numel is not None and all(isinstance(dim, int) for dim in given)
    if static and (rest is None if -1 in shape else product(given) != x.static_numel):
        raise Invalid(f"{x} cannot take the shape {list(shape)}")
    return Type(x.dtype, dims)


@_types(torch.permute)
def _permute(x: Value, dims: Ints) -> Type:
    if sorted(dims) != list(range(len(dims) if x.dims is None else x.ndim)):
        raise Invalid(f"{list(dims)} is not a permutation of the axes of {x}")
    return Type(x.dtype, [None if x.dims is None else x.dims[axis] for axis in dims])


@_types(torch.unsqueeze)
def _unsqueeze(x: Value, dim: int) -> Type:
    if x.dims is None:
        return x.type
    dim = axis_of(dim, x.ndim + 1)
    return Type(x.dtype, [*x.shape[:dim], 1, *x.shape[dim:]])


@_types(torch.select)
def _select(x: Value, dim: int, index: Dim) -> Type:
    size = x.shape[axis_of(dim, x.ndim)]
    if isinstance(size, int) and isinstance(index, int) and not -size <= index < size:
        raise Invalid(f"index {index} is out of range for axis {dim} of {x}")
    return Type(x.dtype, _replace(x, dim))


@_types(operator.getitem)
def _getitem(x: Value, key: Sequence[slice | Value]) -> Type:
    """The key is slices with positive steps, or else whole slices followed by int64 index tensors."""
    if len(key) > x.ndim:
        raise Invalid(f"{len(key)} indices are too many for {x}")
    dims = [_sliced(size, part) for size, part in zip(x.shape, key, strict=False) if isinstance(part, slice)]
    if indices := [part.shape for part in key if isinstance(part, Value)]:
        dims += broadcast(*indices)
    return Type(x.dtype, [*dims, *x.shape[len(key) :]])


def _sliced(size: Dim, part: slice) -> Dim | None:
    if part == slice(None):
        return size
    dynamic = any(isinstance(number, Size) for number in (size, part.start, part.stop))
    return None if dynamic else len(range(size)[part])


@_types(torch.flip)
def _flip(x: Value, dims: Ints) -> Type:
    return x.type


@_types(torch.cat)
def _cat(tensors: Sequence[Value], dim: int = 0) -> Type:
    if not (shapes := _ranked_shapes(tensors)):
        return Type(_dtype(*tensors), None)
    dim = axis_of(dim, len(shapes[0]))
    total = sum(shape[dim] for shape in shapes) if len(shapes) == len(tensors) else None
    columns = enumerate(zip(*shapes, strict=True))
    return Type(_dtype(*tensors), [total if axis == dim else agree(*sizes) for axis, sizes in columns])


@_types(torch.stack)
def _stack(tensors: Sequence[Value], dim: int = 0) -> Type:
    if not (shapes := _ranked_shapes(tensors)):
        return Type(_dtype(*tensors), None)
    dims = [agree(*sizes) for sizes in zip(*shapes, strict=True)]
    dims.insert(axis_of(dim, len(dims) + 1), len(tensors))
    return Type(_dtype(*tensors), dims)


def _ranked_shapes(tensors: Sequence[Value]) -> list[tuple[Dim, ...]]:
    shapes = [x.dims for x in tensors if x.dims is not None]
    agree(0 if not shapes else len(shapes[0]), *map(len, shapes), what="the inputs' ranks")
    return shapes


@_types(torch.broadcast_to)
def _broadcast_to(x: Value, size: Sequence[Dim]) -> Type:
    if x.dims is not None and len(broadcast(x.shape, size)) != len(size):
        raise Invalid(f"{x} cannot broadcast to {list(size)}")
    return Type(x.dtype, size)


@_types(torch.tile)
def _tile(x: Value, dims: Sequence[Dim]) -> Type:
    shape = _rank(x, len(dims), "the tiled tensor")
    return Type(x.dtype, [size * times for size, times in zip(shape, dims, strict=True)])


@_types(F.pad)
def _pad(x: Value, pad: Sequence[Dim], mode: str = "constant", value: float | None = None) -> Type:
    dims = list(x.shape)
    for i in range(len(pad) // 2):
        dims[-1 - i] += pad[2 * i] + pad[2 * i + 1]
    return Type(x.dtype, dims)


@_types(torch.gather)
def _gather(x: Value, dim: int, index: Value) -> Type:
    return Type(x.dtype, _rank(index, x.ndim, "the indices"))


@_types(torch.scatter)
def _scatter(x: Value, dim: int, index: Value, src: Value) -> Type:
    _rank(index, x.ndim, "the indices")
    return Type(_dtype(x, src), x.dims)


@_types(torch.scatter_reduce)
def _scatter_reduce(x: Value, dim: int, index: Value, src: Value, reduce: str) -> Type:
    return _scatter(x, dim, index, src)


@_types(torch.index_put)
def _index_put(x: Value, indices: Sequence[Value], values: Value) -> Type:
    return Type(_dtype(x, values), x.dims)


@_types(torch.nonzero)
def _nonzero(x: Value) -> Type:
    return Type(torch.int64, [None, x.ndim])


# Between sizes and tensors


@_types(Tensor.size)
def _size(x: Value, dim: int) -> type[int]:
    return int


@_types(Tensor.item)
def _item(x: Value) -> type[int]:
    """Only of an int64 scalar."""
    return int


@_types(torch.arange)
def _arange(end: Dim) -> Type:
    return Type(torch.int64, [end])


@_types(torch.full)
def _full(size: Sequence[Dim], fill_value: Dim) -> Type:
    return Type(torch.int64, size)


@_types(torch._assert_async)
def _assert(condition: Value, message: str) -> None:
    return None


# Layers


@_types(torch.matmul)
def _matmul(a: Value, b: Value) -> Type:
    if a.dims is None or b.dims is None:
        return Type(_dtype(a, b), None)
    if not (a.ndim and b.ndim):
        raise Invalid("a matrix product cannot take a scalar")
    agree(a.shape[-1], b.shape[-min(2, b.ndim)], what="the inner sizes of a matrix product")
    columns = b.shape[-1:] if b.ndim > 1 else ()
    return Type(_dtype(a, b), [*broadcast(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *columns])


@_types(F.linear)
def _linear(x: Value, weight: Value, bias: Value | None = None) -> Type:
    return Type(_float(x, weight, bias), _linear_dims(x, weight))


@_types(int8.linear)
def _int8_linear(x: Value, weight: Value, scale: Value, bias: Value | None = None) -> Type:
    return Type(_float(x, scale, bias), _linear_dims(x, weight))


def _linear_dims(x: Value, weight: Value) -> Sequence[Dim | None] | None:
    outputs, inputs = _rank(weight, 2, "the weight")
    if x.dims is None:
        return None
    agree(x.shape[axis_of(-1, x.ndim)], inputs, what="the inner sizes of a matrix product")
    return _replace(x, -1, outputs)


@_types(*int8.ROUNDINGS.values())
def _round_rows(x: Value, dims: Ints) -> Type:
    return _float_unary(x)


@_types(torch.einsum)
def _einsum(equation: str, *operands: Value) -> Type:
    """The equation has an arrow, and no spaces or ellipsis."""
    inputs, output = equation.split("->")
    sizes: dict[str, list[list[Dim]]] = {}
    for letters, x in zip(inputs.split(","), operands, strict=True):
        for letter, size in zip(letters, _rank(x, len(letters), f"operand {letters!r}"), strict=True):
            sizes.setdefault(letter, []).append([size])
    merged = {letter: broadcast(*found)[0] for letter, found in sizes.items()}
    return Type(_dtype(*operands), [merged[letter] for letter in output])


def _windows(
    sizes: Sequence[Dim], kernel: Sequence[Dim], stride: Ints, padding: Ints, dilation: Ints
) -> list[Dim]:
    counts = []
    for size, k, s, p, d in zip(sizes, kernel, stride, padding, dilation, strict=True):
        counts.append((size + (2 * p - d * (k - 1) - 1 + s)) // s)
        if isinstance(counts[-1], int) and counts[-1] < 1:
            raise Invalid(f"a window of {k} does not fit in an axis of {size}")
    return counts


@_types(*CONVS)
def _conv(
    x: Value, w: Value, bias: Value | None, stride: Ints, padding: Ints, dilation: Ints, groups: int
) -> Type:
    batch, channels, *sizes = _rank(x, w.ndim, "the input")
    agree(channels, w.shape[1] * groups, what="the input's and the weight's channels")
    return Type(
        _float(x, w, bias), [batch, w.shape[0], *_windows(sizes, w.shape[2:], stride, padding, dilation)]
    )


@_types(*TRANSPOSED_CONVS)
def _transposed_conv(
    x: Value,
    w: Value,
    bias: Value | None,
    stride: Ints,
    padding: Ints,
    extra: Ints,
    groups: int,
    dilation: Ints,
    /,
) -> Type:
    batch, channels, *sizes = _rank(x, w.ndim, "the input")
    agree(channels, w.shape[0], what="the input's and the weight's channels")
    axes = zip(sizes, w.shape[2:], stride, padding, extra, dilation, strict=True)
    sizes = [size * s + (d * (k - 1) + 1 + e - 2 * p - s) for size, k, s, p, e, d in axes]
    return Type(_float(x, w, bias), [batch, w.shape[1] * groups, *sizes])


@_types(*MAX_POOLS)
def _max_pool(x: Value, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints, /) -> Type:
    batch, channels, *sizes = _rank(x, len(kernel) + 2, "the input")
    return Type(_float(x), [batch, channels, *_windows(sizes, kernel, stride, padding, dilation)])


@_types(*AVERAGE_POOLS)
def _average_pool(x: Value, kernel: Ints, stride: Ints, padding: Ints, /, *, count_include_pad: bool) -> Type:
    return _max_pool(x, kernel, stride, padding, [1] * len(kernel))


@_types(F.interpolate)
def _interpolate(x: Value, size: Sequence[Dim], *, mode: str, align_corners: bool | None = None) -> Type:
    return Type(_float(x), [*_rank(x, len(size) + 2, "the input")[:2], *size])


@_types(F.batch_norm)
def _batch_norm(x: Value, mean: Value, var: Value, weight: Value, bias: Value, /, *, eps: float) -> Type:
    agree(x.shape[axis_of(1, x.ndim)], *(_rank(v, 1, "a statistic")[0] for v in (mean, var, weight, bias)))
    return Type(_float(x, mean, var, weight, bias), x.dims)


@_types(training.batch_norm)
def _training_batch_norm(
    x: Value,
    mean: Value,
    var: Value,
    weight: Value,
    bias: Value,
    mask: Value | None = None,
    *,
    eps: float,
    momentum: float,
    unbiased: bool = False,
) -> Type:
    return _batch_norm(x, mean, var, weight, bias, eps=eps)


@_types(training.refuse)
def _refuse(message: str) -> None:
    return None


@_types(training.dropout)
def _dropout(x: Value, rate: float, shared_axes: Ints = ()) -> Type:
    return _float_unary(x)


@_types(training.dropout_mask)
def _dropout_mask(x: Value, shape: Sequence[Dim], rate: float) -> Type:
    return Type(_float(x), shape)


@_types(F.layer_norm)
def _layer_norm(
    x: Value, normalized_shape: Ints, weight: Value | None, bias: Value | None, eps: float
) -> Type:
    return Type(_float(x, weight, bias), x.dims)


@_types(F.group_norm)
def _group_norm(x: Value, num_groups: int, weight: Value, bias: Value, eps: float) -> Type:
    agree(x.shape[axis_of(1, x.ndim)], *(_rank(v, 1, "the scale")[0] for v in (weight, bias)))
    return Type(_float(x, weight, bias), x.dims)


@_types(recurrent_ops.lstm)
def _lstm(
    x: Value, w_ih: Sequence[Value], w_hh: Sequence[Value], *more: Any, **options: Any
) -> tuple[Type, ...]:
    """Read a node's arguments by name with `LstmCall(*node.args, **node.kwargs)`."""
    call: Any = LstmCall(x, w_ih, w_hh, *more, **options)  # type: ignore[arg-type]
    return _recurrent(call, len(call.gates), [(call.h0, w_hh[0].shape[-1]), (call.c0, call.hidden_size)])


@_types(recurrent_ops.gru)
def _gru(
    x: Value, w_ih: Sequence[Value], w_hh: Sequence[Value], *more: Any, **options: Any
) -> tuple[Type, ...]:
    call: Any = GruCall(x, w_ih, w_hh, *more, **options)  # type: ignore[arg-type]
    return _recurrent(call, 3, [(call.h0, call.hidden_size)])


def _recurrent(call: Any, gates: int, states: list[tuple[Value | None, Dim]]) -> tuple[Type, ...]:
    steps, batch, inputs = _rank(call.x, 3, "the sequence")
    directions, dtype = len(call.w_hh), _float(call.x, *(state for state, _ in states))
    agree(inputs, _rank(call.w_ih[0], 2, "a weight")[1], what="the input's and the weight's features")
    agree(call.w_ih[0].shape[0], call.w_hh[0].shape[0], gates * call.hidden_size, what="the weights' rows")
    for state, size in states:
        if state is not None:
            for pair in zip(_rank(state, 3, "a state"), (directions, batch, size), strict=True):
                agree(*pair, what="the initial state's and the layer's sizes")
    finals = [Type(dtype, [directions, batch, size]) for _, size in states]
    return Type(dtype, [steps, batch, directions * states[0][1]]), *finals
