"""Type rules for the torch calls that only ONNX's less common ops need."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from bridge._builder.graph.nodes import Type, Value
from bridge._builder.graph.sizes import agree, axis_of, broadcast
from bridge._builder.operations.tensors import as_value, cast
from bridge._builder.recorder.record import T
from bridge._builder.vocabulary import RULES
from bridge._errors import Invalid, Unsupported
from bridge._runtime import integer

Ints = Sequence[int]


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


def plain_attention(
    q: Value, k: Value, v: Value, bias: Value | None, is_causal: bool, scale: float | None
) -> Value:
    """`scaled_dot_product_attention` in simpler calls, for writers."""
    factor = T.rsqrt(as_value(q.shape[3], q.dtype)) if scale is None else scale
    scores = (q * factor) @ T.permute(k, [0, 1, 3, 2])
    if is_causal:
        scores = T.where(T.arange(k.shape[2]) <= T.arange(q.shape[2])[:, None], scores, -torch.inf)
    if bias is None:
        return T.softmax(scores, -1) @ v
    attends = T.amax(cast(bias > -torch.inf, torch.int32), [-1], True) > 0
    return T.where(attends, T.softmax(scores + bias, -1), 0.0) @ v


def _grid_sample(x: Value, grid: Value, *, mode: str, padding_mode: str, align_corners: bool) -> Type:
    agree(x.ndim, grid.ndim, what="the input's and the grid's ranks")
    agree(grid.shape[-1], x.ndim - 2, what="the grid's and the input's axes")
    return Type(x.dtype, [agree(x.shape[0], grid.shape[0]), x.shape[1], *grid.shape[1:-1]])


def _det(x: Value) -> Type:
    agree(x.shape[axis_of(-2, x.ndim)], x.shape[-1], what="the sides of a square matrix")
    return Type(x.dtype, x.shape[:-2])


def _view(x: Value, dtype: torch.dtype) -> Type:
    """Only the form that reads the same bits as another dtype of the same width."""
    if not isinstance(dtype, torch.dtype) or dtype.itemsize != x.dtype.itemsize:
        raise Unsupported(f"{x} cannot be viewed as {dtype}")
    return Type(dtype, x.dims)


def _dynamic_quantize(x: Value) -> tuple[Type, Type, Type]:
    return Type(torch.uint8, x.dims), Type(x.dtype, ()), Type(torch.uint8, ())


def _integer_matmul(a: Value, b: Value, a_zero: Value, b_zero: Value) -> Type:
    return Type(torch.int32, RULES[torch.matmul](*_as_floats(a, b)).dims)


def _integer_conv(
    x: Value,
    weight: Value,
    x_zero: Value,
    weight_zero: Value,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    groups: int,
) -> Type:
    typed = RULES[functional.conv2d](*_as_floats(x, weight), None, stride, padding, dilation, groups)
    return Type(torch.int32, typed.dims)


def _as_floats(*operands: Value) -> list[Value]:
    if any(x.dtype not in (torch.int8, torch.uint8) for x in operands):
        raise Invalid(f"its operands must be 8-bit integers, and are {' and '.join(map(str, operands))}")
    return [Value(Type(torch.float32, x.dims)) for x in operands]


RULES |= {
    functional.scaled_dot_product_attention: _attention,
    functional.grid_sample: _grid_sample,
    torch.det: _det,
    Tensor.view: _view,
    integer.dynamic_quantize: _dynamic_quantize,
    integer.integer_matmul: _integer_matmul,
    integer.integer_conv: _integer_conv,
}
