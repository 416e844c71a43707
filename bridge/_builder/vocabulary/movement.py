"""Type rules for the calls that make, move or pick elements, and that go between sizes and tensors."""

import operator
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from bridge._builder.graph.nodes import Dim, Size, Type, Value
from bridge._builder.graph.sizes import agree, axis_of, broadcast, exact_quotient, nonnegative, product
from bridge._builder.vocabulary.rules import (
    Ints,
    of_rank,
    replace_axis,
    shared_dtype,
    types,
)
from bridge._errors import Invalid


@types(torch.reshape)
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


@types(torch.permute)
def _permute(x: Value, dims: Ints) -> Type:
    if sorted(dims) != list(range(len(dims) if x.dims is None else x.ndim)):
        raise Invalid(f"{list(dims)} is not a permutation of the axes of {x}")
    return Type(x.dtype, [None if x.dims is None else x.dims[axis] for axis in dims])


@types(torch.unsqueeze)
def _unsqueeze(x: Value, dim: int) -> Type:
    if x.dims is None:
        return x.type
    dim = axis_of(dim, x.ndim + 1)
    return Type(x.dtype, [*x.shape[:dim], 1, *x.shape[dim:]])


@types(torch.select)
def _select(x: Value, dim: int, index: Dim) -> Type:
    size = x.shape[axis_of(dim, x.ndim)]
    if isinstance(size, int) and isinstance(index, int) and not -size <= index < size:
        raise Invalid(f"index {index} is out of range for axis {dim} of {x}")
    return Type(x.dtype, replace_axis(x, dim))


@types(operator.getitem)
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


@types(torch.flip)
def _flip(x: Value, dims: Ints) -> Type:
    return x.type


@types(torch.cat)
def _cat(tensors: Sequence[Value], dim: int = 0) -> Type:
    if not (shapes := _ranked_shapes(tensors)):
        return Type(shared_dtype(*tensors), None)
    dim = axis_of(dim, len(shapes[0]))
    total = sum(shape[dim] for shape in shapes) if len(shapes) == len(tensors) else None
    columns = enumerate(zip(*shapes, strict=True))
    return Type(shared_dtype(*tensors), [total if axis == dim else agree(*sizes) for axis, sizes in columns])


@types(torch.stack)
def _stack(tensors: Sequence[Value], dim: int = 0) -> Type:
    if not (shapes := _ranked_shapes(tensors)):
        return Type(shared_dtype(*tensors), None)
    dims = [agree(*sizes) for sizes in zip(*shapes, strict=True)]
    dims.insert(axis_of(dim, len(dims) + 1), len(tensors))
    return Type(shared_dtype(*tensors), dims)


def _ranked_shapes(tensors: Sequence[Value]) -> list[tuple[Dim, ...]]:
    shapes = [x.dims for x in tensors if x.dims is not None]
    agree(0 if not shapes else len(shapes[0]), *map(len, shapes), what="the inputs' ranks")
    return shapes


@types(torch.broadcast_to)
def _broadcast_to(x: Value, size: Sequence[Dim]) -> Type:
    if x.dims is not None and len(broadcast(x.shape, size)) != len(size):
        raise Invalid(f"{x} cannot broadcast to {list(size)}")
    return Type(x.dtype, size)


@types(torch.tile)
def _tile(x: Value, dims: Sequence[Dim]) -> Type:
    shape = of_rank(x, len(dims), "the tiled tensor")
    return Type(x.dtype, [size * times for size, times in zip(shape, dims, strict=True)])


@types(F.pad)
def _pad(x: Value, pad: Sequence[Dim], mode: str = "constant", value: float | None = None) -> Type:
    dims = list(x.shape)
    for i in range(len(pad) // 2):
        dims[-1 - i] += pad[2 * i] + pad[2 * i + 1]
    return Type(x.dtype, dims)


@types(torch.gather)
def _gather(x: Value, dim: int, index: Value) -> Type:
    return Type(x.dtype, of_rank(index, x.ndim, "the indices"))


@types(torch.scatter)
def _scatter(x: Value, dim: int, index: Value, src: Value) -> Type:
    of_rank(index, x.ndim, "the indices")
    return Type(shared_dtype(x, src), x.dims)


@types(torch.scatter_reduce)
def _scatter_reduce(x: Value, dim: int, index: Value, src: Value, reduce: str) -> Type:
    return _scatter(x, dim, index, src)


@types(torch.index_put)
def _index_put(x: Value, indices: Sequence[Value], values: Value) -> Type:
    return Type(shared_dtype(x, values), x.dims)


@types(torch.nonzero)
def _nonzero(x: Value) -> Type:
    return Type(torch.int64, [None, x.ndim])


@types(Tensor.size)
def _size(x: Value, dim: int) -> type[int]:
    return int


@types(Tensor.item)
def _item(x: Value) -> type[int]:
    """Only of an int64 scalar."""
    return int


@types(torch.arange)
def _arange(end: Dim) -> Type:
    return Type(torch.int64, [end])


@types(torch.full)
def _full(size: Sequence[Dim], fill_value: Dim) -> Type:
    return Type(torch.int64, size)


@types(torch._assert_async)
def _assert(condition: Value, message: str) -> None:
    return None
