"""The core's calls, and those others that TensorFlow has kernels for, with torch's values and gradients.

A rule takes its call's arguments with TensorFlow's tensors in place of values. The writer casts its result.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from bridge._builder import vocabulary
from bridge._builder.graph.sizes import OPS
from bridge._builder.vocabulary.rules import Ints, registrar
from bridge._exporters.tensorflow.tensors import Tensor, dtype_of, ints, moved, size_of, tf
from bridge._runtime import gradients


def _logical(on_bools: Any, on_integers: Any) -> Callable[..., Tensor]:
    return lambda *operands: (on_bools if operands[0].dtype == tf.bool else on_integers)(*operands)


# These take every dtype as it is. The others get narrow ones widened.
MOVES: dict[Any, Callable[..., Any]] = {
    **{op: op for op in OPS},
    torch.sym_max: lambda a, b: tf.maximum(ints(a), ints(b)),
    torch.sym_min: lambda a, b: tf.minimum(ints(a), ints(b)),
    torch.Tensor.size: size_of,
    torch.Tensor.item: lambda x: x,
    torch.Tensor.view: lambda x, dtype: tf.bitcast(x, dtype_of(dtype)),
    torch.arange: lambda end: tf.range(ints(end)),
    torch.full: lambda size, value: tf.fill(ints(size), ints(value)),
    torch.reshape: lambda x, shape: tf.reshape(x, ints(shape)),
    torch.broadcast_to: lambda x, size: tf.broadcast_to(x, ints(size)),
    torch.tile: lambda x, times: tf.tile(x, ints(times)),
    torch.select: lambda x, dim, index: x[(*[slice(None)] * (dim % x.shape.rank), index)],
    torch.permute: tf.transpose,
    torch.unsqueeze: tf.expand_dims,
    torch.flip: tf.reverse,
    torch.cat: tf.concat,
    torch.stack: tf.stack,
    torch.where: tf.where,
    torch.eq: tf.equal,
    torch.ne: tf.not_equal,
    torch.bitwise_and: _logical(tf.logical_and, tf.bitwise.bitwise_and),
    torch.bitwise_or: _logical(tf.logical_or, tf.bitwise.bitwise_or),
    torch.bitwise_xor: _logical(tf.not_equal, tf.bitwise.bitwise_xor),
    torch.logical_not: tf.logical_not,
    torch.detach: tf.stop_gradient,
    torch._assert_async: lambda condition, message: tf.raw_ops.Assert(condition=condition, data=[message]),
}
_SAME_NAME = "exp expm1 log log1p sqrt rsqrt reciprocal erf erfc sin cos tan asin acos atan atan2 sinh cosh"
_SAME_NAME += " tanh asinh acosh atanh sigmoid floor ceil round abs pow cumsum real imag"
RULES: dict[Any, Callable[..., Any]] = {
    **{getattr(torch, name): getattr(tf.math, name) for name in _SAME_NAME.split()},
    **{getattr(gradients, name): getattr(tf.math, name) for name in ("sqrt", "rsqrt", "reciprocal")},
    **{getattr(functional, name): getattr(tf.nn, name) for name in ("relu6", "softplus", "softsign")},
    **{getattr(torch, name): getattr(operator, name) for name in ("neg", "sub", "mul", "lt", "le")},
    torch.relu: tf.nn.relu,
    functional.elu: lambda x, alpha: tf.nn.elu(x),
    functional.leaky_relu: tf.nn.leaky_relu,
    torch.clamp_min: tf.maximum,
    torch.clamp_max: tf.minimum,
    torch.softmax: tf.nn.softmax,
    torch.sum: tf.reduce_sum,
    torch.prod: tf.reduce_prod,
    torch.amax: tf.reduce_max,
    torch.amin: tf.reduce_min,
    torch.nonzero: lambda x: tf.where(tf.not_equal(x, 0)),
    torch.matmul: tf.matmul,
    torch.det: tf.linalg.det,
    torch.complex: tf.complex,
    torch.rand_like: lambda x: tf.random.uniform(tf.shape(x), dtype=x.dtype),
    torch.randn_like: lambda x: tf.random.normal(tf.shape(x), dtype=x.dtype),
}
moves, writes = registrar(MOVES), registrar(RULES)


@moves(torch.Tensor.to)
def _to(x: Tensor, dtype: torch.dtype) -> Tensor:
    """As in torch, a float that is too large for a narrow integer wraps round."""
    wraps = x.dtype.is_floating and dtype_of(dtype).is_integer and dtype.itemsize < 4
    return tf.cast(x, tf.int64) if wraps else x


@writes(torch.add)
def _add(*terms: Tensor) -> Tensor:
    """Grappler takes one row beside a product for a bias, which its kernel then wants as a vector."""
    if any(x.op.type == "MatMul" and x.shape[0] != 1 for x in terms):
        terms = tuple(tf.squeeze(x, 0) if x.shape.rank == 2 and x.shape[0] == 1 else x for x in terms)
    return tf.add(*terms)


@writes(torch.clamp)
def _clamp(x: Tensor, low: float | None, high: float | None) -> Tensor:
    x = x if low is None else tf.maximum(x, low)
    return x if high is None else tf.minimum(x, high)


def _extreme(choose: Any, a: Tensor, b: Tensor) -> Tensor:
    """At a tie torch gives each side half of the gradient, and TensorFlow gives it all to the first."""
    return tf.where(tf.equal(a, b), a * 0.5 + b * 0.5, choose(a, b)) if a.dtype.is_floating else choose(a, b)


RULES |= {torch.maximum: partial(_extreme, tf.maximum), torch.minimum: partial(_extreme, tf.minimum)}


@writes(torch.div)
def _div(a: Tensor, b: Tensor, rounding_mode: str | None) -> Tensor:
    """Grappler would multiply by a constant's reciprocal, which can change a later floor."""
    if rounding_mode:
        return tf.truncatediv(a, b)
    is_constant = b.op.type == "Const" and tf.get_static_value(b).all()
    return tf.math.divide_no_nan(a, b) if is_constant else a / b


@writes(torch.fmod)
def _fmod(a: Tensor, b: Tensor) -> Tensor:
    if not a.dtype.is_floating:
        return tf.truncatemod(a, b)
    sign = tf.where(a < 0, -tf.ones([], a.dtype), 1)  # TruncateMod has no gradient
    return sign * tf.math.floormod(sign * a, tf.abs(b))


@writes(gradients.with_slope)
def _with_slope(y: Tensor, x: Tensor, slope: Tensor) -> Tensor:
    """Adds a zero that has the slope. A custom gradient would not survive every loader."""
    zero = tf.where(tf.math.is_finite(x), x - tf.stop_gradient(x), 0)
    return y + tf.cast(tf.math.multiply_no_nan(tf.stop_gradient(slope), zero), y.dtype)


@writes(gradients.refuse)
def _refuse(y: Tensor, sources: Sequence[Tensor], message: str) -> Tensor:
    total = tf.add_n([tf.cast(tf.reduce_sum(x), y.dtype) for x in sources])
    barred = tf.raw_ops.PreventGradient(input=total, message=message)
    return _with_slope(tf.stop_gradient(y), barred, tf.ones([], y.dtype))


@writes(torch.argmax)
def _argmax(x: Tensor, dim: int, keepdim: bool) -> Tensor:
    at = tf.argmax(x, dim)
    if x.dtype.is_floating:  # NaN is the highest
        at = tf.where(
            tf.reduce_any(nan := tf.math.is_nan(x), dim), tf.argmax(tf.cast(nan, tf.int32), dim), at
        )
    return tf.expand_dims(at, dim) if keepdim else at


@writes(torch.sort)
def _sort(x: Tensor, dim: int, descending: bool, stable: bool) -> Sequence[Tensor]:
    """TopK keeps equal keys in order, and does not order NaNs, so a second sort moves those to their end."""
    x = moved(x, dim, -1)
    picked = partial(tf.gather, batch_dims=x.shape.rank - 1, axis=x.shape.rank - 1)

    def order_of(keys: Tensor) -> Tensor:
        keys = keys if descending else -keys if keys.dtype.is_floating else tf.bitwise.invert(keys)
        return tf.math.top_k(keys, tf.shape(keys)[-1]).indices

    if x.dtype.is_floating:
        order = order_of(tf.where(nan := tf.math.is_nan(x), tf.zeros([], x.dtype), x))
        order = picked(order, order_of(picked(tf.cast(nan, tf.int32), order)))
    else:
        order = order_of(x)
    return moved(picked(x, order), -1, dim), moved(order, -1, dim)


def _from_start(index: Tensor, x: Tensor, axis: int) -> Tensor:
    if index.op.type == "Const" and (tf.get_static_value(index) >= 0).all():
        return index
    return tf.where(index < 0, index + size_of(x, axis), index)


@moves(operator.getitem)
def _getitem(x: Tensor, key: Sequence[Any]) -> Tensor:
    if not isinstance(key[-1], slice):
        return tf.gather(x, _from_start(key[-1], x, len(key) - 1), axis=len(key) - 1)
    return x[key]


@moves(functional.pad)
def _pad(x: Tensor, pad: Sequence[Any], mode: str, value: float | None) -> Tensor:
    pairs = [*[(0, 0)] * (x.shape.rank - len(pad) // 2), *zip(pad[-2::-2], pad[::-2], strict=True)]
    return tf.pad(x, ints(pairs), constant_values=x.dtype.as_numpy_dtype(value) if value else 0)


@moves(torch.index_put)
def _index_put(x: Tensor, indices: Sequence[Tensor], values: Tensor) -> Tensor:
    return tf.tensor_scatter_nd_update(x, _from_start(indices[0], x, 0)[:, None], values)


@writes(torch.scatter_reduce)
def _scatter_reduce(x: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str) -> Tensor:
    index = _from_start(index, x, 0)
    if reduce == "prod":
        return x * tf.math.unsorted_segment_prod(src, index, size_of(x, 0))
    how = {"sum": "add", "amax": "max", "amin": "min"}[reduce]
    return getattr(tf, f"tensor_scatter_nd_{how}")(x, index[:, None], src)


@writes(functional.linear)
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool = False) -> Tensor:
    rows = x if x.shape.rank == 2 else tf.reshape(x, ints([-1, size_of(weight, 0 if transposed else 1)]))
    y = tf.matmul(rows, weight, transpose_b=not transposed)
    if bias is not None:
        y = tf.nn.bias_add(y, bias) if bias.shape.rank == 1 and bias.shape[0] == y.shape[1] else y + bias
    if x is rows:
        return y
    return tf.reshape(y, tf.concat([tf.shape(x, tf.int64)[:-1], ints([size_of(y, 1)])], 0))


@writes(functional.layer_norm)
def _layer_norm(x: Tensor, shape: Ints, gain: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    """The one spelling that `to_torch` reads as one call, which it needs to fuse a cell again."""
    centred = x - tf.reduce_mean(x, -1, True)
    y = tf.math.divide_no_nan(centred, tf.sqrt(tf.reduce_mean(tf.square(centred), -1, True) + eps)) * gain
    return y if bias is None else tf.nn.bias_add(y, bias)


def _fourier(name: str, x: Tensor, n: Any, dim: int) -> Tensor:
    """The input is cut or padded here, since the real transforms' gradients assume that it fits."""
    x, length = moved(x, dim, -1), n // 2 + 1 if name == "irfft" else n
    if not (isinstance(length, int) and x.shape[-1] == length):
        x = x[..., :length]
        x = _pad(x, [0, length - size_of(x, -1)], "constant", None)
    if name in ("rfft", "irfft"):
        return moved(
            getattr(tf.signal, name)(x, [n if isinstance(n, int) else tf.cast(n, tf.int32)]), -1, dim
        )
    return moved(getattr(tf.signal, name)(x), -1, dim)


RULES |= {op: partial(_fourier, op.__name__.removeprefix("fft_")) for op in vocabulary.FFTS}
