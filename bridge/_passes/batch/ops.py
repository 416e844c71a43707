"""Each op for a new batch size. A rule returns the result, and where that holds the batch."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bridge._builder import Dim, T, call, vocabulary
from bridge._builder.graph.sizes import with_rank
from bridge._builder.operations import recurrent
from bridge._builder.vocabulary.rules import registrar
from bridge._errors import Unsupported
from bridge._passes.batch.rows import MIXES, Batch, IsTime, Place, Rows
from bridge._runtime import gradients, int8, small_inputs, training
from bridge._runtime.fixed_point import fixed_point, ops
from bridge._runtime.fixed_point.kernel import parsed

RULES: dict[Any, Callable[..., tuple[Any, Any]]] = {}
_frees = registrar(RULES)


def _values(argument: Any) -> Any:
    if isinstance(argument, tuple | list):
        return [_values(part) for part in argument]
    return argument.new if isinstance(argument, Rows) else argument


def _again(node: Any, *args: Any) -> Any:
    return call(node.op, *_values(args), **node.kwargs)


def _place(x: Rows, avoiding: Sequence[int] = (), shared: Sequence[Any] = ()) -> Place:
    """Where `x` holds the batch, for an op that works along some axes and reads other operands whole."""
    if x.place is None or x.place.axis in [axis % x.old.ndim for axis in avoiding]:
        raise Unsupported(MIXES)
    if any(isinstance(other, Rows) and other.place for other in shared):
        raise Unsupported(MIXES)
    return x.place


def _shifted(place: Place, by: int) -> Place:
    return place._replace(axis=place.axis + by)


def _aligned(batch: Batch, operands: Sequence[Any], rank: int) -> tuple[list[Any], Place]:
    """Operands that broadcast, with the batch in one place."""
    first = next(x for x in operands if isinstance(x, Rows) and x.place)
    place = _shifted(_place(first), rank - first.old.ndim)

    def fitted(x: Any) -> Any:
        if not isinstance(x, Rows):
            return x
        axis = place.axis - rank + x.old.ndim
        if x.place is None and (axis < 0 or x.old.shape[axis] == 1):
            return x
        if axis < 0:
            raise Unsupported(MIXES)
        return batch.at(x, place._replace(axis=axis))

    return list(map(fitted, operands)), place


@_frees(*vocabulary.ELEMENTWISE, gradients.with_slope)
def _elementwise(batch: Batch, node: Any, *args: Any, **_: Any) -> tuple[Any, Place]:
    if node.op in vocabulary.CASTS:
        return _again(node, *args), _place(args[0])
    operands, place = _aligned(batch, args, node.ndim)
    if node.shape[place.axis] != place.outer * batch.old * place.inner:
        raise Unsupported("it broadcasts the batch against another axis")
    return _again(node, *operands), place


@_frees(gradients.refuse)
def _refuse(batch: Batch, node: Any, y: Rows, *rest: Any) -> tuple[Any, Place | None]:
    return _again(node, y, *rest), y.place


@_frees(*vocabulary.REDUCTIONS, torch.prod, torch.argmax, torch.argmin)
def _reduction(batch: Batch, node: Any, x: Rows, dim: Any, keepdim: bool) -> tuple[Any, Place]:
    axes = [axis % x.old.ndim for axis in ([dim] if isinstance(dim, int) else dim)]
    place = _place(x, axes)
    return _again(node, x, dim, keepdim), _shifted(
        place, 0 if keepdim else -sum(a < place.axis for a in axes)
    )


def _along(axes_of: Callable[..., Sequence[int]]) -> Callable[..., tuple[Any, Any]]:
    def rule(batch: Batch, node: Any, x: Rows, *rest: Any, **options: Any) -> tuple[Any, Any]:
        place = _place(x, axes_of(x.old.ndim, *rest, **options), rest)
        return _again(node, x, *rest), (place, place) if node.op is torch.sort else place

    return rule


def _padded_axes(rank: int, pad: Sequence[Dim], *_: Any) -> list[int]:
    return [-1 - i for i in range(len(pad) // 2) if tuple(pad[2 * i : 2 * i + 2]) != (0, 0)]


_CHANNELS_FIRST = (
    *vocabulary.CONVS,
    *vocabulary.TRANSPOSED_CONVS,
    *vocabulary.MAX_POOLS,
    *vocabulary.AVERAGE_POOLS,
    small_inputs.pool,
    functional.group_norm,
    functional.interpolate,
)
_ALONG: dict[Any, Callable[..., Sequence[int]]] = {
    (*vocabulary.SOFTMAXES, torch.cumsum, torch.cumprod): lambda rank, dim: [dim],
    (torch.sort,): lambda rank, dim, **_: [dim],
    (torch.flip, int8.round_rows, int8.round_rows_asymmetric): lambda rank, dims: dims,
    vocabulary.FFTS: lambda rank, n, dim: [dim],
    (functional.pad,): _padded_axes,
    (torch.tile,): lambda rank, times: [axis for axis in range(rank) if times[axis] != 1],
    (functional.linear, int8.linear): lambda rank, *_: [-1],
    (functional.layer_norm,): lambda rank, shape, *_: range(-len(shape), 0),
    (functional.batch_norm,): lambda rank, *_, **__: [1],
    (training.dropout, *vocabulary.RANDOM): lambda rank, *_: [],
    _CHANNELS_FIRST: lambda rank, *_, **__: range(1, rank),
}
RULES |= {op: _along(axes_of) for ops, axes_of in _ALONG.items() for op in ops}


@_frees(training.batch_norm)
def _batch_norm(batch: Batch, node: Any, x: Rows, *rest: Any, **_: Any) -> tuple[Any, Place]:
    """In training its statistics do mix the rows, as the source's would at the new size."""
    place, mask = _place(x, [1], rest[:4]), rest[4]
    return _again(node, x, *rest[:4], mask and batch.at(mask, place)), place


@_frees(training.dropout_mask)
def _dropout_mask(batch: Batch, node: Any, x: Rows, shape: Sequence[Dim], rate: float) -> tuple[Any, Place]:
    place = _place(x)._replace(axis=len(shape) - 2)
    return _again(node, x, batch.shape(shape, place), rate), place


@_frees(torch.reshape)
def _reshape(batch: Batch, node: Any, x: Rows, shape: Sequence[Dim]) -> tuple[Any, Place]:
    place = batch.after_reshape(x, node.shape)
    return T.reshape(x.new, batch.shape(shape, place)), place


@_frees(torch.permute)
def _permute(batch: Batch, node: Any, x: Rows, dims: Sequence[int]) -> tuple[Any, Place]:
    place = _place(x)
    return _again(node, x, dims), place._replace(axis=dims.index(place.axis))


@_frees(torch.unsqueeze)
def _unsqueeze(batch: Batch, node: Any, x: Rows, dim: int) -> tuple[Any, Place]:
    place = _place(x)
    return _again(node, x, dim), _shifted(place, dim % node.ndim <= place.axis)


@_frees(torch.select)
def _select(batch: Batch, node: Any, x: Rows, dim: int, index: Dim) -> tuple[Any, Place]:
    dim %= x.old.ndim
    if x.place == Place(dim) and x.old.shape[dim : dim + 2] == (1, 1):  # a reshape chose the wrong one
        x = batch.at(x, Place(dim + 1))
    place = _place(x, [dim])
    return _again(node, x, dim, index), _shifted(place, -(dim < place.axis))


@_frees(torch.broadcast_to)
def _broadcast_to(batch: Batch, node: Any, x: Rows, size: Sequence[Dim]) -> tuple[Any, Place]:
    place = _shifted(_place(x), len(size) - x.old.ndim)
    if node.shape[place.axis] != with_rank(x.old.shape, len(size))[place.axis]:
        raise Unsupported("it broadcasts the batch against another axis")
    return T.broadcast_to(x.new, batch.shape(size, place)), place


@_frees(torch.cat, torch.stack)
def _join(batch: Batch, node: Any, tensors: Sequence[Rows], dim: int) -> tuple[Any, Place]:
    place, dim = next(x.place for x in tensors if x.place), dim % node.ndim
    if node.op is torch.cat and dim == place.axis:  # steps laid end to end, each a whole batch
        places = [_place(x) for x in tensors]
        if any((other.axis, other.inner) != (dim, place.inner) for other in places):
            raise Unsupported(MIXES)
        return _again(node, tensors, dim), place._replace(outer=sum(other.outer for other in places))
    result = _again(node, [batch.at(x, place) for x in tensors], dim)
    return result, _shifted(place, node.op is torch.stack and dim <= place.axis)


@_frees(operator.getitem)
def _getitem(batch: Batch, node: Any, x: Rows, key: Sequence[Any]) -> tuple[Any, Place]:
    indices = [part for part in key if isinstance(part, Rows)]
    first, grown = len(key) - len(indices), node.ndim - x.old.ndim
    if indices and x.place is None:  # a table lookup
        aligned, place = _aligned(batch, indices, grown + len(indices))
        return _again(node, x, [*key[:first], *aligned]), _shifted(place, first)
    place = _place(x, range(first, len(key)), indices)
    if indices or place.axis >= len(key) or (part := key[place.axis]) == slice(None):
        return _again(node, x, key), _shifted(place, grown if place.axis >= len(key) else 0)
    step = batch.old * place.inner
    start, stop, stride = part.indices(place.outer * step)
    if start % step or stop % step or stride != 1 or place.outer == 1:
        raise Unsupported(MIXES)
    rows = slice(*(batch.new * (bound // batch.old) for bound in (start, stop)))
    place = place._replace(outer=(stop - start) // step)
    result = _again(node, x, [*key[: place.axis], rows, *key[place.axis + 1 :]])
    return T.reshape(result, batch.shape(result.shape, place)), place


@_frees(torch.gather, torch.scatter, torch.scatter_reduce)
def _by_index(batch: Batch, node: Any, *args: Any) -> tuple[Any, Place]:
    place = _place(next(x for x in args if isinstance(x, Rows) and x.place), [args[1]])
    return _again(node, *(batch.at(x, place) if isinstance(x, Rows) else x for x in args)), place


@_frees(torch.matmul)
def _matmul(batch: Batch, node: Any, a: Rows, b: Rows) -> tuple[Any, Place]:
    if min(a.old.ndim, b.old.ndim) < 2:
        return _again(node, a, b), _place(a, [-1], [b])
    for x, other, own in ((a, b, -2), (b, a, -1)):  # the batch is a's rows or b's columns
        if x.place and x.place.axis >= x.old.ndim - 2:
            return _again(node, a, b), _place(x, [-3 - own], [other])._replace(axis=node.ndim + own)
    operands, place = _aligned(batch, [a, b], node.ndim)
    return _again(node, *operands), place


@_frees(torch.einsum)
def _einsum(batch: Batch, node: Any, equation: str, *operands: Rows) -> tuple[Any, Place]:
    inputs, output = equation.split("->")
    terms = list(zip(inputs.split(","), operands, strict=True))
    letter, place = next((term[x.place.axis], x.place) for term, x in terms if x.place)
    if letter not in output or any(
        term.count(letter) > 1 or (x.place and letter not in term) for term, x in terms
    ):
        raise Unsupported(MIXES)
    fitted = [
        batch.at(x, place._replace(axis=term.index(letter))) if letter in term else x for term, x in terms
    ]
    return _again(node, equation, *fitted), place._replace(axis=output.index(letter))


@_frees(fixed_point)
def _fixed_point(batch: Batch, node: Any, operands: Sequence[Rows], *rest: Any) -> tuple[Any, Place]:
    (x, *others), kernel = operands, parsed(rest[-1])
    if kernel.name in ops.ELEMENTWISE or (kernel.name == "BATCH_MATMUL" and others[0].place):
        operands, place = _aligned(batch, operands, node.ndim)
        if kernel.name == "BATCH_MATMUL" and place.axis >= node.ndim - 2:
            raise Unsupported(MIXES)
    elif "rank" in kernel.options:  # SVDF, whose last operand is its state
        operands = [x, *others[:-1], batch.at(others[-1], place := _place(x, [-1]))]
    elif axes := kernel.options.get("axes"):
        place = _place(x, axes)
        place = _shifted(place, 0 if node.ndim == x.old.ndim else -sum(a < place.axis for a in axes))
    else:
        is_image = kernel.name in ops.IMAGES
        place = _shifted(_place(x, [1, 2, 3] if is_image else [-1], others), node.ndim - x.old.ndim)
    return _again(node, operands, *rest), place


@_frees(*recurrent.CALLS)
def _recurrent(batch: Batch, node: Any, *args: Any, **options: Any) -> tuple[Any, Any]:
    arguments = recurrent.CALLS[node.op](*args, **options)._asdict()
    axes = {"x": 1, "h0": 1, "c0": 1, "mask": 1, "lengths": 0, "x_noise": 3, "h_noise": 2}
    x, changes = arguments["x"], {}
    if x.place and x.place.axis == 0 and x.old.shape[:2] != (1, 1):
        raise IsTime
    place = next((rows.place for name in axes if (rows := arguments.get(name)) and rows.place), None)
    weights = [w for name, tensors in arguments.items() if isinstance(tensors, tuple) for w in tensors]
    if place is None or any(weight.place for weight in weights):
        raise Unsupported(MIXES)
    for name, value in arguments.items():
        changes[name] = _values(
            batch.at(value, place._replace(axis=axes[name])) if value and name in axes else value
        )
    results = recurrent.record(node.op, recurrent.CALLS[node.op](**changes))
    return results, (place._replace(axis=1),) * len(results)


@_frees(Tensor.size)
def _size(batch: Batch, node: Any, x: Rows, dim: int) -> tuple[Any, None]:
    _place(x, [dim])
    return x.new.shape[dim], None
