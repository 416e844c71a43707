"""Shared operations on whole tensors: casts, fills, shapes, reductions and products."""

import string
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from bridge._builder.graph.constants import literal
from bridge._builder.graph.nodes import Constant, Dim, Kind, Size, Value
from bridge._builder.graph.sizes import axis_of, ceil_div, largest, product
from bridge._builder.operations.quantization import is_quantized_weight
from bridge._builder.recorder.record import T, call
from bridge._builder.recorder.shape_values import read_items
from bridge._errors import Invalid
from bridge._runtime.small_inputs import extreme as extreme


def cast(x: Value, dtype: torch.dtype) -> Value:
    """A float result follows the module through `.half()` and `.double()`, as its weights do."""
    if x.dtype == dtype:
        return x
    if dtype.is_complex and not x.dtype.is_complex:
        return T.complex(cast(x, dtype.to_real()), literal(0, dtype.to_real()))
    if x.dtype.is_complex and not dtype.is_complex:
        return cast(T.real(x), dtype)
    if dtype.is_floating_point:
        return call(Tensor.type_as, x, literal([], dtype))
    return call(Tensor.to, x, dtype)


def reinterpreted(x: Value, dtype: torch.dtype) -> Value:
    """The same bits as `dtype`, whose width `.half()` and `.double()` do not change."""
    y = call(Tensor.view, call(Tensor.to, x, x.dtype), dtype)
    return call(Tensor.type_as, y, literal([], dtype)) if dtype.is_floating_point else y


def as_value(x: Value | Dim | float | Tensor, dtype: torch.dtype) -> Value:
    if isinstance(x, Value):
        return x
    return cast(T.full([], x), dtype) if isinstance(x, Size) else literal(x, dtype)


def from_sizes(dims: Sequence[Dim], dtype: torch.dtype = torch.int64) -> Value:
    if all(isinstance(dim, int) for dim in dims):
        return literal(list(dims), dtype)
    return cast(T.stack([as_value(dim, torch.int64) for dim in dims]), dtype)


def to_sizes(x: Value) -> list[Dim]:
    """The elements of an integer tensor whose length is known."""
    if isinstance(x, Constant):
        return [int(item) for item in x.tensor.flatten().tolist()]
    return list(read_items(x).flat)


def full(shape: Sequence[Dim], value: Value | float, dtype: torch.dtype) -> Value:
    return T.broadcast_to(as_value(value, dtype), shape)


def arange(start: Value, stop: Value, step: Value) -> Value:
    start, stop, step = (T.reshape(x, []) for x in (start, stop, step))
    if isinstance(step, Constant) and step.tensor.item() == 0:
        raise Invalid("the step is zero")
    if start.dtype.is_floating_point:
        (count,) = to_sizes(cast(T.ceil((stop - start) / step), torch.int64))
    else:
        (first,), (last,), (stride,) = map(to_sizes, (start, stop, step))
        forward = isinstance(stride, int) and stride > 0
        count = ceil_div(last - first, stride) if forward else -((first - last) // stride)
    return cast(T.arange(largest(count, 0)), start.dtype) * step + start


def require(condition: Value, message: str) -> None:
    """Stops the module at run time, with `message`, unless `condition` holds."""
    call(torch._assert_async, T.reshape(condition, []), message)


def squeeze(x: Value, axes: Iterable[int]) -> Value:
    for axis in sorted({axis_of(axis, x.ndim) for axis in axes}, reverse=True):
        # torch.squeeze would let the rank depend on a dynamic size.
        require(T.eq(as_value(x.shape[axis], torch.int64), 1), f"axis {axis} must have size 1 to be squeezed")
        x = T.select(x, axis, 0)
    return x


def unsqueeze(x: Value, axes: Sequence[int]) -> Value:
    if len(axes) == 1:
        return T.unsqueeze(x, axes[0])
    for axis in sorted(axis_of(axis, x.ndim + len(axes)) for axis in axes):
        x = T.unsqueeze(x, axis)
    return x


def move_axis(x: Value, source: int, destination: int) -> Value:
    order = list(range(x.ndim))
    order.insert(axis_of(destination, x.ndim), order.pop(axis_of(source, x.ndim)))
    return T.permute(x, order)


def along(vector: Value, axis: int, rank: int) -> Value:
    """`vector`, shaped to broadcast along `axis` of a tensor of that rank."""
    return T.reshape(vector, [-1] + [1] * (rank - 1 - axis_of(axis, rank)))


def reduce(op: Any, x: Value, axes: Iterable[int], keepdim: bool) -> Value:
    """`op` is torch's sum, mean, prod, amax, amin or logsumexp. No axes means no reduction."""
    axes = sorted({axis_of(axis, x.ndim) for axis in axes})
    if not axes:
        return x
    if op is torch.prod:
        for axis in reversed(axes):
            x = T.prod(x, axis, keepdim)
        return x
    if op in (torch.amax, torch.amin) and any(x.shape[axis] == 0 for axis in axes):
        return full(T.sum(x, axes, keepdim).shape, extreme(x.dtype, highest=op is torch.amin), x.dtype)
    if op is torch.mean and not (x.dtype.is_floating_point or x.dtype.is_complex):
        total = T.sum(cast(x, torch.int64), axes, keepdim)
        return cast(T.div(total, product(x.shape[axis] for axis in axes), rounding_mode="trunc"), x.dtype)
    if op is torch.logsumexp and not x.dtype.is_floating_point:
        return cast(T.logsumexp(call(Tensor.to, x, torch.float64), axes, keepdim), x.dtype)
    return call(op, x, axes, keepdim)


def einsum(equation: str, operands: Sequence[Value]) -> Value:
    """Spells out the ellipsis and an implicit output, so that writers meet letters only."""
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    terms = inputs.split(",")
    if len(terms) != len(operands) or not set(inputs + output) <= set(string.ascii_letters + ".,"):
        raise Invalid(f"{equation!r} is not an equation for {len(operands)} operands")
    if not arrow:
        once = [letter for letter, count in Counter(inputs).items() if count == 1 and letter.isalpha()]
        output = "..." + "".join(sorted(once))
    hidden = [
        max(0, x.ndim - len(term) + 3) * ("..." in term) for term, x in zip(terms, operands, strict=True)
    ]
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)[: max(hidden)]
    terms = [
        term.replace("...", spare[len(spare) - count :]) for term, count in zip(terms, hidden, strict=True)
    ]
    return T.einsum(f"{','.join(terms)}->{output.replace('...', spare)}", *operands)


def is_weight(x: Value) -> bool:
    """Whether `x` is a tensor that the source stores, as floats or as int8."""
    x = x.behind(torch.permute, torch.reshape, torch.detach)
    named = isinstance(x, Constant) and (bool(x.name) or x.kind != Kind.LITERAL)
    return named or is_quantized_weight(x)
