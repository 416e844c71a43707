"""Shared operations over windows: padding, convolution and pooling. Tensors are channels first."""

from collections.abc import Sequence

import torch

from bridge._builder import vocabulary
from bridge._builder.graph.constants import as_weight, number_in
from bridge._builder.graph.nodes import Dim, Size, Value
from bridge._builder.graph.sizes import ceil_div, largest, nonnegative, product, smallest
from bridge._builder.operations.indexing import gather
from bridge._builder.operations.quantization import picked
from bridge._builder.operations.tensors import along, cast, extreme, full, reduce
from bridge._builder.recorder.record import F, T, call
from bridge._errors import Invalid, Unsupported
from bridge._runtime import small_inputs

Ints = Sequence[int]
Pads = Sequence[tuple[Dim, Dim]]  # before and after, for the last axes in order


def pad(x: Value, pads: Pads, mode: str = "constant", value: Value | float = 0) -> Value:
    """`mode` is constant, edge, reflect, symmetric or wrap. A negative amount crops."""
    pads = list(pads)
    while pads and tuple(pads[0]) == (0, 0):
        del pads[0]
    if not pads:
        return x
    amounts = [amount for pair in reversed(pads) for amount in pair]
    if mode == "constant":
        number = number_in(value) if isinstance(value, Value) else value
        if isinstance(number, int | float) and (x.dtype.is_floating_point or abs(number) < 2**53):
            return F.pad(x, amounts, value=float(number))
        inside = F.pad(full(x.shape, True, torch.bool), amounts)
        return T.where(inside, F.pad(x, amounts), T.reshape(value, []) if isinstance(value, Value) else value)
    first = x.ndim - len(pads)
    # torch wraps round only once, and takes no empty axis but the batch.
    fits = all(isinstance(size, int) and size > 0 for size in x.shape[1:first]) and all(
        isinstance(amount, int)
        and amount >= 0
        and (mode != "wrap" if isinstance(size, Size) else amount < size)
        for size, pair in zip(x.shape[first:], pads, strict=True)
        for amount in pair
    )
    native = {"edge": "replicate", "reflect": "reflect", "wrap": "circular"}.get(mode)
    if native and fits and len(pads) <= 3 and first in (1, 2) and x.dtype.is_floating_point:
        return F.pad(x, amounts, native)
    return pad_by_index(x, pads, mode)


def pad_by_index(x: Value, pads: Pads, mode: str) -> Value:
    for axis, (before, after) in enumerate(pads, x.ndim - len(pads)):
        if (before, after) != (0, 0):
            x = gather(x, axis, _padded_indices(x.shape[axis], before, after, mode))
    return x


def _padded_indices(size: Dim, before: Dim, after: Dim, mode: str) -> Value:
    dropped = largest(-before, 0)  # cropping comes first, and what is left is mirrored
    kept = size - dropped - largest(-after, 0)
    at = T.arange(size + before + after) - largest(before, 0)
    if mode == "edge":
        return T.minimum(T.maximum(at, 0), kept - 1) + dropped
    if mode == "wrap":
        return at % kept + dropped
    period = largest(2 * kept - 2, 1) if mode == "reflect" else 2 * kept
    return T.minimum(at % period, (period - (mode == "symmetric")) - at % period) + dropped


def same_pads(
    sizes: Sequence[Dim],
    kernel: Sequence[Dim],
    strides: Sequence[Dim],
    dilations: Ints,
    extra_first: bool = False,
) -> Pads:
    """The padding that makes each output size ceil(size / stride)."""
    pads = []
    for size, k, stride, dilation in zip(sizes, kernel, strides, dilations, strict=True):
        total = largest(dilation * (k - 1) - (size + (stride - 1)) % stride, 0)
        small, large = total // 2, total - total // 2
        pads.append((large, small) if extra_first else (small, large))
    return pads


def even_pads(pads: Pads) -> list[int] | None:
    amounts = [
        before for before, after in pads if isinstance(before, int) and before == after and before >= 0
    ]
    return amounts if len(amounts) == len(pads) else None


def _by_rank(ops: Sequence[object], axes: int) -> object:
    if axes not in (1, 2, 3):
        raise Unsupported(f"torch has it for 1 to 3 spatial axes, not {axes}")
    return ops[axes - 1]


def conv(
    x: Value, weight: Value, bias: Value | None, strides: Ints, pads: Pads, dilations: Ints, groups: int
) -> Value:
    """`weight` is [outputs, inputs / groups, *kernel]."""
    op = _by_rank(vocabulary.CONVS, weight.ndim - 2)
    if (padding := even_pads(pads)) is None:
        x, padding = pad(x, pads), [0] * len(pads)
    return call(op, x, as_weight(weight), as_weight(bias), strides, padding, dilations, groups)


def conv_transpose(
    x: Value, weight: Value, bias: Value | None, strides: Ints, crops: Pads, dilations: Ints, groups: int
) -> Value:
    """`weight` is [inputs, outputs / groups, *kernel]. A negative crop extends the result."""
    op = _by_rank(vocabulary.TRANSPOSED_CONVS, weight.ndim - 2)
    weight, bias = as_weight(weight), as_weight(bias)
    befores, extra = [before for before, _ in crops], [before - after for before, after in crops]
    static = all(isinstance(amount, int) and nonnegative(amount) for amount in (*befores, *extra))
    if static and all(amount < stride for amount, stride in zip(extra, strides, strict=True)):
        return call(op, x, weight, bias, strides, befores, extra, groups, dilations)
    zeros = [0] * len(crops)
    y = call(op, x, weight, None, strides, zeros, zeros, groups, dilations)
    y = pad(y, [(-before, -after) for before, after in crops])
    return y if bias is None else y + along(bias, 1, y.ndim)


def is_plain_transposed(padding: Ints, extra: Ints, groups: int, dilation: Ints) -> bool:
    """Whether a transposed convolution is a crop of one that has only a stride, as runtimes' kernels do."""
    return groups == 1 and set(dilation) == {1} and all(map(int.__le__, extra, padding))


def ceil_pads(sizes: Sequence[Dim], kernel: Ints, strides: Ints, pads: Pads, dilations: Ints) -> Pads:
    """`pads`, extended to fit a last partial window, unless that one would start in the padding."""
    extended = []
    for size, k, stride, (before, after), dilation in zip(
        sizes, kernel, strides, pads, dilations, strict=True
    ):
        span = dilation * (k - 1) + 1
        last = smallest(ceil_div(size + (before + after - span), stride), (size + (before - 1)) // stride)
        needed = last * stride + (span - before) - size
        extended.append(
            (before, after if isinstance(needed, int) and 0 <= after - needed < stride else needed)
        )
    return extended


def overhung_pads(sizes: Sequence[Dim], kernel: Ints, strides: Ints, pads: Pads, dilations: Ints) -> Pads:
    """`pads`, extended to fit one window in an axis that is short of it by less than a stride."""
    extended = []
    for size, k, stride, (before, after), dilation in zip(
        sizes, kernel, strides, pads, dilations, strict=True
    ):
        least = dilation * (k - 1) + 1 - before - after
        may_overhang = stride > 1 and isinstance(least, int) and least > 1
        extended.append((before, after + smallest(largest(least - size, 0), stride - 1) * int(may_overhang)))
    return extended


def window_counts(
    sizes: Sequence[Dim], kernel: Sequence[Dim], strides: Sequence[Dim], pads: Pads, dilations: Ints
) -> list[Dim]:
    axes = zip(sizes, kernel, strides, pads, dilations, strict=True)
    return [largest((size + (a + b + s - d * (k - 1) - 1)) // s, 0) for size, k, s, (a, b), d in axes]


def windows(x: Value, kernel: Sequence[Dim], strides: Sequence[Dim], dilations: Ints) -> Value:
    """[N, C, *sizes] as [N, C, *window counts, elements of a window], for what torch's pools lack."""
    if x.ndim != len(kernel) + 2:
        raise Invalid(f"a window of {len(kernel)} axes does not fit {x}")
    counts = window_counts(x.shape[2:], kernel, strides, [(0, 0)] * len(kernel), dilations)
    for i, (count, k, stride, dilation) in enumerate(zip(counts, kernel, strides, dilations, strict=True)):
        x = gather(x, 2 + 2 * i, T.arange(count)[:, None] * stride + T.arange(k) * dilation)
    x = T.permute(x, [0, 1, *range(2, x.ndim, 2), *range(3, x.ndim, 2)])
    return T.reshape(x, [*x.shape[: 2 + len(kernel)], product(kernel)])


def pool(
    x: Value, kind: str, kernel: Ints, strides: Ints, pads: Pads, dilations: Ints, overhang: bool
) -> Value:
    """As `small_inputs.pool`, but with any pads."""
    axes = zip(x.shape[2:], kernel, pads, dilations, strict=True)
    least = [d * (k - 1) + 1 - a - b for size, k, (a, b), d in axes if isinstance(size, Size)]
    may_be_short = any(isinstance(size, int) and size > 1 for size in least)
    if (
        may_be_short
        and (kind == "max" or len(kernel) < 3)
        and (padding := _native_padding(x, kind, kernel, pads, dilations))
    ):
        return call(small_inputs.pool, x, kind, kernel, strides, padding, dilations, overhang)
    return plain_pool(x, kind, kernel, strides, pads, dilations, overhang)


def plain_pool(
    x: Value, kind: str, kernel: Ints, strides: Ints, pads: Pads, dilations: Ints, overhang: bool
) -> Value:
    """`pool` in torch's own calls, which fail if a dynamic axis gives no results."""
    pads = overhung_pads(x.shape[2:], kernel, strides, pads, dilations) if overhang else pads
    if 0 in (counts := window_counts(x.shape[2:], kernel, strides, pads, dilations)):
        return T.reshape(x[:0], [*x.shape[:2], *counts])
    if kind == "max":
        return max_pool(x, kernel, strides, pads, dilations)
    return average_pool(x, kernel, strides, pads, dilations, pads if kind == "padded mean" else None)


def _native_padding(x: Value, kind: str, kernel: Ints, pads: Pads, dilations: Ints) -> list[int] | None:
    """The padding for torch's own pool, if that can do the whole job."""
    padding, axes = even_pads(pads), zip(x.shape[2:], kernel, strict=True)
    if not padding or len(kernel) > 3 or not x.dtype.is_floating_point:
        return None
    # avg_pool3d wants the window to fit before it pads.
    fits = len(kernel) < 3 or not any(padding) or all(isinstance(n, int) and n >= k for n, k in axes)
    takes = kind == "max" or (fits and set(dilations) == {1})
    return padding if takes and all(2 * p <= k for p, k in zip(padding, kernel, strict=True)) else None


def max_pool(x: Value, kernel: Ints, strides: Ints, pads: Pads, dilations: Ints) -> Value:
    if x.dtype in (torch.int8, torch.uint8) and len(kernel) <= 3:
        return picked(x, lambda floats: max_pool(floats, kernel, strides, pads, dilations))
    if (padding := _native_padding(x, "max", kernel, pads, dilations)) is None:
        x, padding = pad(x, pads, value=extreme(x.dtype, highest=False)), [0] * len(pads)
    if x.dtype.is_floating_point and len(kernel) <= 3:
        return call(_by_rank(vocabulary.MAX_POOLS, len(kernel)), x, kernel, strides, padding, dilations)
    return reduce(torch.amax, windows(x, kernel, strides, dilations), [-1], False)


def first_maxima(
    x: Value, y: Value, positions: Value, kernel: Ints, strides: Ints, pads: Pads, dilations: Ints
) -> Value:
    """Of the `positions` of the elements of `x`, that of the first in each window which equals its `y`."""
    values, positions = (
        windows(pad(t, pads, value=fill), kernel, strides, dilations) for t, fill in ((x, 0), (positions, -1))
    )
    first = T.argmax(cast(T.eq(values, y[..., None]) & (positions >= 0), torch.int32), -1, True)
    return T.gather(positions, -1, first)[..., 0]


def average_pool(
    x: Value, kernel: Ints, strides: Ints, pads: Pads, dilations: Ints, counted: Pads | None = None
) -> Value:
    """`counted` is the part of `pads` that counts towards a window's size. By default none does."""
    nothing = [(0, 0)] * len(kernel)
    counts_padding, counted = counted is not None, list(counted or nothing)
    padding = _native_padding(x, "mean", kernel, pads, dilations)
    if padding and counted in (nothing, list(pads)):
        op = _by_rank(vocabulary.AVERAGE_POOLS, len(kernel))
        return call(
            op, x, kernel, strides, padding, count_include_pad=counts_padding and counted == list(pads)
        )
    if list(pads) == nothing:
        return reduce(torch.mean, windows(x, kernel, strides, dilations), [-1], False)
    mean = average_pool(pad(x, pads), kernel, strides, nothing, dilations)
    if counted == list(pads):
        return mean
    sizes = [size + before + after for size, (before, after) in zip(x.shape[2:], counted, strict=True)]
    uncounted = [(a - b, c - d) for (a, c), (b, d) in zip(pads, counted, strict=True)]
    return mean / average_pool(
        pad(full([1, 1, *sizes], 1.0, x.dtype), uncounted), kernel, strides, nothing, dilations
    )
