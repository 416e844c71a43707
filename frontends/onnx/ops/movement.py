"""Constants, shapes, and ops that move elements without changing them."""

import operator
from collections.abc import Callable
from typing import Literal

import torch

from bridge._builder import Dim, T, Value
from bridge._builder.graph import sizes
from bridge._builder.graph.constants import from_source, literal
from bridge._builder.graph.sizes import axis_of, product
from bridge._builder.operations import control, indexing, tensors, windows
from bridge._builder.operations.tensors import as_value, cast, to_sizes
from bridge._errors import Invalid, Unsupported
from bridge.frontends.onnx import protos
from bridge.frontends.onnx.ops.table import op, widened
from bridge.frontends.registry import Floats, Ints, SizeArg, Sizes

_Reduction = Literal["none", "add", "mul", "max", "min", "mean"]
_REDUCTIONS = {"none": None, "add": "sum", "mul": "prod", "max": "amax", "min": "amin"}


@op
def Constant(
    *,
    value: Value | None = None,
    sparse_value: Value | None = None,
    value_float: float | None = None,
    value_floats: Floats | None = None,
    value_int: int | None = None,
    value_ints: Ints | None = None,
    _name: str,
) -> Value:
    """Not strings."""
    for numbers, dtype in (
        (value_float, "float32"),
        (value_floats, "float32"),
        (value_int, "int64"),
        (value_ints, "int64"),
    ):
        if numbers is not None:
            return from_source(torch.tensor(numbers, dtype=getattr(torch, dtype)), _name)
    if (tensor := sparse_value if value is None else value) is None:
        raise Unsupported("it has no value")
    return tensor


@op
def ConstantOfShape(shape: Sizes, *, value: Value | None = None) -> Value:
    return tensors.full(shape, 0.0 if value is None else T.reshape(value, []), torch.float32)


@op
def Range(start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    wide = torch.float32 if start.dtype in (torch.float16, torch.bfloat16) else start.dtype
    return cast(tensors.arange(*(cast(x, wide) for x in (start, limit, delta))), start.dtype)


@op
def Shape(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return tensors.from_sizes(x.shape[start:end])


op.add("Size", lambda x: as_value(product(x.shape), torch.int64))


@op
def Reshape(x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    def resolved(axis: int, size: Dim) -> Dim:
        if allowzero or (size != 0 and (isinstance(size, int) or x.dims is None or axis >= x.ndim)):
            return size
        copied = x.shape[axis_of(axis, x.ndim)]  # 0 means the input's size
        if size == 0:
            return copied
        if _is_made_of(size, x.shape):  # it is 0 only if there are no elements to place
            return size
        return size + copied * (1 - sizes.smallest(size if sizes.nonnegative(size) else size * size, 1))

    return T.reshape(x, [resolved(axis, size) for axis, size in enumerate(to_sizes(shape))])


def _is_made_of(size: Dim, dims: Sizes) -> bool:
    """Whether `size` is a product of factors of `dims`, and of positive numbers."""
    if isinstance(size, int):
        return size > 0
    if size.op is operator.mul:
        return all(_is_made_of(part, dims) for part in size.args)
    return sizes.exact_quotient(dims, [size]) is not None


@op
def Flatten(x: Value, *, axis: int = 1) -> Value:
    return T.reshape(x, [product(x.shape[:axis]), product(x.shape[axis:])])


@op
def Squeeze(x: Value, axes: Ints | None = None) -> Value:
    """Without `axes`, the rest of the graph is converted for each rank that dynamic sizes allow."""
    return tensors.squeeze(x, axes) if axes else control.squeeze_ones(x)


@op
def Unsqueeze(x: Value, axes: Ints) -> Value:
    return tensors.unsqueeze(x, axes)


@op
def Transpose(x: Value, *, perm: Ints | None = None) -> Value:
    return T.permute(x, perm if perm is not None else list(reversed(range(x.ndim))))


@op
def Concat(x: Value, *xs: Value, axis: int) -> Value:
    return T.cat([x, *xs], axis)


@op
def Split(
    x: Value, split: Sizes | None = None, *, axis: int = 0, num_outputs: int = 0, _outputs: int, _opset: int
) -> list[Value]:
    if not split and _opset < 18:
        return indexing.chunk(x, axis_of(axis, x.ndim), _outputs)
    if not split:
        size = x.shape[axis_of(axis, x.ndim)]
        firsts = [sizes.ceil_div(size, _outputs)] * (_outputs - 1)
        split = [*firsts, size - sum(firsts)]
    return indexing.split(x, axis, split)


def _bounds(given: Value | Ints, count: int, default: int) -> Sizes:
    """A slice's starts or ends. If their number is known only at run time, `default` fills it to `count`."""
    if not isinstance(given, Value):
        return given
    if given.static_numel is None:
        given = T.reshape(T.cat([cast(given, torch.int64), literal([default] * count)])[:count], [count])
    return to_sizes(given)


@op
def Slice(
    x: Value, starts: Value | Ints, ends: Value | Ints, axes: Ints | None = None, steps: Ints | None = None
) -> Value:
    known = (getattr(bounds, "static_numel", None) for bounds in (starts, ends))
    count = len(axes or steps or ()) or next(filter(None, known), x.ndim)
    key, firsts, lasts = [slice(None)] * x.ndim, _bounds(starts, count, 0), _bounds(ends, count, 2**63 - 1)
    axes, steps = axes or range(len(firsts)), steps or [1] * len(firsts)
    if not len(firsts) == len(lasts) == len(axes) == len(steps):
        raise Invalid("its starts, ends, axes and steps differ in number")
    for axis, start, end, step in zip(axes, firsts, lasts, steps, strict=True):
        axis = axis_of(axis, x.ndim)
        if step < 0 and start != -1:  # a start before the first element is clamped to it, unlike in Python
            start = sizes.largest(start, -x.shape[axis])
        key[axis] = slice(start, end, step)
    return x[tuple(key)]


@op
def Expand(x: Value, shape: Sizes) -> Value:
    return T.broadcast_to(x, sizes.common_shape(x.shape, shape))


@op
def Tile(x: Value, repeats: Sizes) -> Value:
    return T.tile(x, repeats)


@op
def Pad(
    x: Value,
    pads: Sizes,
    value: Value | float = 0,
    axes: Ints | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Value:
    axes = [axis_of(axis, x.ndim) for axis in axes or range(x.ndim)]
    if len(pads) != 2 * len(axes):
        raise Invalid(f"{len(pads)} pads do not fit {len(axes)} axes")
    pairs = dict(zip(axes, zip(pads[: len(axes)], pads[len(axes) :], strict=True), strict=True))
    amounts = [pairs.get(axis, (0, 0)) for axis in range(x.ndim)]
    if mode != "constant" or all(map(sizes.nonnegative, pads)):
        return windows.pad(x, amounts, mode, value)
    # torch crops first, and one side's crop may reach into the other's padding.
    grown = windows.pad(x, [(sizes.largest(a, 0), sizes.largest(b, 0)) for a, b in amounts], value=value)
    return windows.pad(grown, [(sizes.smallest(a, 0), sizes.smallest(b, 0)) for a, b in amounts])


@op
def Gather(x: Value, indices: Value, *, axis: int = 0) -> Value:
    return indexing.gather(x, axis, indices)


@op
def GatherElements(x: Value, indices: Value, *, axis: int = 0) -> Value:
    return T.gather(x, axis, _positions(x, axis, indices))


def _positions(x: Value, axis: int, indices: Value) -> Value:
    return indexing.flat_position([indices], [x.shape[axis_of(axis, x.ndim)]])


@op
def GatherND(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    return indexing.gather_nd(x, indices, batch_dims)


@op
def ScatterElements(
    x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: _Reduction = "none"
) -> Value:
    if reduction == "mean":
        return _scattered_mean(
            lambda to, more: ScatterElements(to, indices, more, axis=axis, reduction="add"), x, updates
        )
    arguments = x, axis, _positions(x, axis, indices), updates
    return (
        T.scatter(*arguments) if reduction == "none" else T.scatter_reduce(*arguments, _REDUCTIONS[reduction])
    )


def _scattered_mean(add: Callable[[Value, Value], Value], x: Value, updates: Value) -> Value:
    floats = x.dtype.is_floating_point
    wide = [widened(t) if floats else cast(t, torch.int64) for t in (x, updates)]
    counts = add(*(tensors.full(t.shape, 1, t.dtype) for t in wide))
    return cast(T.div(add(*wide), counts, rounding_mode=None if floats else "floor"), x.dtype)


op.add("Scatter", ScatterElements)


@op
def ScatterND(x: Value, indices: Value, updates: Value, *, reduction: _Reduction = "none") -> Value:
    if reduction == "mean":
        return _scattered_mean(lambda to, more: indexing.scatter_nd(to, indices, more, "sum"), x, updates)
    return indexing.scatter_nd(x, indices, updates, _REDUCTIONS[reduction])


@op
def OneHot(indices: Value, depth: SizeArg, values: Value, *, axis: int = -1) -> Value:
    # Opset 9's text leaves negative indices off, but every runtime wraps them, as opset 11 does.
    off, on = (unlearned(T.select(T.reshape(values, [2]), 0, i)) for i in (0, 1))
    return indexing.one_hot(indexing.wrap_negative(indices, depth), depth, on, off, axis)


def unlearned(x: Value) -> Value:
    """`x`, from a slot that never holds a weight."""
    return literal(tensor) if (tensor := getattr(x, "tensor", None)) is not None else x


@op
def ReverseSequence(x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0) -> Value:
    return indexing.reverse_sequence(x, indexing.unwrapped(lengths), time_axis, batch_axis)


@op
def Trilu(x: Value, k: SizeArg = 0, *, upper: int = 1) -> Value:
    offsets = T.arange(x.shape[-1]) - T.arange(x.shape[axis_of(-2, x.ndim)])[:, None]
    return T.where(offsets >= k if upper else offsets <= k, x, 0)


@op
def NonZero(x: Value) -> Value:
    return T.permute(T.nonzero(x), [1, 0])


@op
def Compress(x: Value, condition: Value, *, axis: int | None = None) -> Value:
    x, axis = (T.reshape(x, [-1]), 0) if axis is None else (x, axis)
    return indexing.gather(x, axis, T.nonzero(condition[: x.shape[axis_of(axis, x.ndim)]])[:, 0])


@op
def EyeLike(x: Value, *, dtype: int = 0, k: int = 0) -> Value:
    ones = T.eq(T.arange(x.shape[axis_of(1, x.ndim)]) - T.arange(x.shape[0])[:, None], k)
    return cast(ones, protos.dtype(dtype) if dtype else x.dtype)


@op
def TensorScatter(
    cache: Value,
    update: Value,
    starts: Value | None = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Value:
    at = tensors.along(T.arange(update.shape[axis_of(axis, update.ndim)]), axis, update.ndim)
    at = at if starts is None else at + tensors.along(indexing.unwrapped(starts), 0, update.ndim)
    at = at % cache.shape[axis] if mode == "circular" else indexing.checked(at, cache.shape[axis])
    return T.scatter(cache, axis, T.broadcast_to(at, update.shape), update)


@op
def DepthToSpace(x: Value, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Value:
    (batch, channels, height, width), b = x.shape, blocksize
    blocks = [b, b, channels // b**2] if mode == "DCR" else [channels // b**2, b, b]
    order = [0, 3, 4, 1, 5, 2] if mode == "DCR" else [0, 1, 4, 2, 5, 3]
    x = T.permute(T.reshape(x, [batch, *blocks, height, width]), order)
    return T.reshape(x, [batch, channels // b**2, height * b, width * b])


@op
def SpaceToDepth(x: Value, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Value:
    (batch, channels, height, width), b = x.shape, blocksize
    order = [0, 3, 5, 1, 2, 4] if mode == "DCR" else [0, 1, 3, 5, 2, 4]
    x = T.permute(T.reshape(x, [batch, channels, height // b, b, width // b, b]), order)
    return T.reshape(x, [batch, channels * b**2, height // b, width // b])
