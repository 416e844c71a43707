"""Type rules for products, convolutions, pools, resizing and normalisations."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from bridge._builder.graph.nodes import Dim, Type, Value
from bridge._builder.graph.sizes import agree, axis_of, broadcast, largest, smallest
from bridge._builder.vocabulary.groups import AVERAGE_POOLS, CONVS, MAX_POOLS, TRANSPOSED_CONVS
from bridge._builder.vocabulary.rules import Ints, float_dtype, of_rank, replace_axis, shared_dtype, types
from bridge._errors import Invalid
from bridge._runtime import small_inputs


@types(torch.matmul)
def _matmul(a: Value, b: Value) -> Type:
    if a.dims is None or b.dims is None:
        return Type(shared_dtype(a, b), None)
    if not (a.ndim and b.ndim):
        raise Invalid("a matrix product cannot take a scalar")
    agree(a.shape[-1], b.shape[-min(2, b.ndim)], what="the inner sizes of a matrix product")
    columns = b.shape[-1:] if b.ndim > 1 else ()
    return Type(shared_dtype(a, b), [*broadcast(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *columns])


@types(F.linear)
def _linear(x: Value, weight: Value, bias: Value | None = None) -> Type:
    return Type(float_dtype(x, weight, bias), linear_dims(x, weight))


def linear_dims(x: Value, weight: Value) -> Sequence[Dim | None] | None:
    outputs, inputs = of_rank(weight, 2, "the weight")
    if x.dims is None:
        return None
    agree(x.shape[axis_of(-1, x.ndim)], inputs, what="the inner sizes of a matrix product")
    return replace_axis(x, -1, outputs)


@types(torch.einsum)
def _einsum(equation: str, *operands: Value) -> Type:
    """The equation has an arrow, and no spaces or ellipsis."""
    inputs, output = equation.split("->")
    sizes: dict[str, list[list[Dim]]] = {}
    for letters, x in zip(inputs.split(","), operands, strict=True):
        for letter, size in zip(letters, of_rank(x, len(letters), f"operand {letters!r}"), strict=True):
            sizes.setdefault(letter, []).append([size])
    merged = {letter: broadcast(*found)[0] for letter, found in sizes.items()}
    return Type(shared_dtype(*operands), [merged[letter] for letter in output])


def _windows(
    sizes: Sequence[Dim], kernel: Sequence[Dim], stride: Ints, padding: Ints, dilation: Ints
) -> list[Dim]:
    counts = []
    for size, k, s, p, d in zip(sizes, kernel, stride, padding, dilation, strict=True):
        counts.append((size + (2 * p - d * (k - 1) - 1 + s)) // s)
        if isinstance(counts[-1], int) and counts[-1] < 1:
            raise Invalid(f"a window of {k} does not fit in an axis of {size}")
    return counts


@types(*CONVS)
def _conv(
    x: Value, w: Value, bias: Value | None, stride: Ints, padding: Ints, dilation: Ints, groups: int
) -> Type:
    batch, channels, *sizes = of_rank(x, w.ndim, "the input")
    agree(channels, w.shape[1] * groups, what="the input's and the weight's channels")
    return Type(
        float_dtype(x, w, bias), [batch, w.shape[0], *_windows(sizes, w.shape[2:], stride, padding, dilation)]
    )


@types(*TRANSPOSED_CONVS)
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
    batch, channels, *sizes = of_rank(x, w.ndim, "the input")
    agree(channels, w.shape[0], what="the input's and the weight's channels")
    axes = zip(sizes, w.shape[2:], stride, padding, extra, dilation, strict=True)
    sizes = [size * s + (d * (k - 1) + 1 + e - 2 * p - s) for size, k, s, p, e, d in axes]
    return Type(float_dtype(x, w, bias), [batch, w.shape[1] * groups, *sizes])


@types(*MAX_POOLS)
def _max_pool(x: Value, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints, /) -> Type:
    batch, channels, *sizes = of_rank(x, len(kernel) + 2, "the input")
    return Type(float_dtype(x), [batch, channels, *_windows(sizes, kernel, stride, padding, dilation)])


@types(*AVERAGE_POOLS)
def _average_pool(x: Value, kernel: Ints, stride: Ints, padding: Ints, /, *, count_include_pad: bool) -> Type:
    return _max_pool(x, kernel, stride, padding, [1] * len(kernel))


@types(small_inputs.pool)
def _pool(
    x: Value, kind: str, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints, overhang: bool
) -> Type:
    batch, channels, *sizes = of_rank(x, len(kernel) + 2, "the input")
    counts = []
    for size, k, s, p, d in zip(sizes, kernel, stride, padding, dilation, strict=True):
        least = d * (k - 1) + 1 - 2 * p
        short = smallest(largest(least - size, 0), s - 1) if overhang and least > 1 and s > 1 else 0
        count = (size + short + (s - least)) // s
        counts.append(max(count, 0) if isinstance(count, int) else count)
    return Type(float_dtype(x), [batch, channels, *counts])


@types(F.interpolate)
def _interpolate(x: Value, size: Sequence[Dim], *, mode: str, align_corners: bool | None = None) -> Type:
    return Type(float_dtype(x), [*of_rank(x, len(size) + 2, "the input")[:2], *size])


@types(F.batch_norm)
def _batch_norm(x: Value, mean: Value, var: Value, weight: Value, bias: Value, /, *, eps: float) -> Type:
    agree(x.shape[axis_of(1, x.ndim)], *(of_rank(v, 1, "a statistic")[0] for v in (mean, var, weight, bias)))
    return Type(float_dtype(x, mean, var, weight, bias), x.dims)


@types(F.layer_norm)
def _layer_norm(
    x: Value, normalized_shape: Ints, weight: Value | None, bias: Value | None, eps: float
) -> Type:
    return Type(float_dtype(x, weight, bias), x.dims)


@types(F.group_norm)
def _group_norm(x: Value, num_groups: int, weight: Value, bias: Value, eps: float) -> Type:
    agree(x.shape[axis_of(1, x.ndim)], *(of_rank(v, 1, "the scale")[0] for v in (weight, bias)))
    return Type(float_dtype(x, weight, bias), x.dims)


@types(F.scaled_dot_product_attention)
def _attention(
    q: Value, k: Value, v: Value, bias: Value | None, /, *, is_causal: bool, scale: float | None
) -> Type:
    """Tensors are [batch, heads, steps, size]. `bias` is a float mask, and excludes `is_causal`."""
    if not q.dtype == k.dtype == v.dtype or not q.ndim == k.ndim == v.ndim == 4:
        raise Invalid(f"attention cannot take {q}, {k} and {v}")
    for axis in range(2):
        agree(q.shape[axis], k.shape[axis], v.shape[axis], what="the batches and heads of attention")
    agree(q.shape[3], k.shape[3], what="the sizes of queries and keys")
    if bias is not None:
        broadcast(bias.shape, [*q.shape[:3], k.shape[2]])
    return Type(q.dtype, [*q.shape[:3], v.shape[3]])


@types(F.grid_sample)
def _grid_sample(x: Value, grid: Value, *, mode: str, padding_mode: str, align_corners: bool) -> Type:
    agree(x.ndim, grid.ndim, what="the input's and the grid's ranks")
    agree(grid.shape[-1], x.ndim - 2, what="the grid's and the input's axes")
    return Type(x.dtype, [agree(x.shape[0], grid.shape[0]), x.shape[1], *grid.shape[1:-1]])


@types(torch.det)
def _det(x: Value) -> Type:
    agree(x.shape[axis_of(-2, x.ndim)], x.shape[-1], what="the sides of a square matrix")
    return Type(x.dtype, x.shape[:-2])
