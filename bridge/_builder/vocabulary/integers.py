"""Type rules for the products of 8-bit integers, and for the rounding of their inputs."""

import torch
import torch.nn.functional as F

from bridge._builder.graph.nodes import Type, Value
from bridge._builder.vocabulary.layers import linear_dims
from bridge._builder.vocabulary.rules import RULES, Ints, float_dtype, types
from bridge._errors import Invalid
from bridge._runtime import int8, integer


@types(int8.linear)
def _int8_linear(x: Value, weight: Value, scale: Value, bias: Value | None = None) -> Type:
    return Type(float_dtype(x, scale, bias), linear_dims(x, weight))


@types(*int8.ROUNDINGS.values())
def _round_rows(x: Value, dims: Ints) -> Type:
    return Type(float_dtype(x), x.dims)


@types(integer.dynamic_quantize)
def _dynamic_quantize(x: Value) -> tuple[Type, Type, Type]:
    return Type(torch.uint8, x.dims), Type(x.dtype, ()), Type(torch.uint8, ())


@types(integer.integer_matmul)
def _integer_matmul(a: Value, b: Value, a_zero: Value, b_zero: Value) -> Type:
    return Type(torch.int32, RULES[torch.matmul](*_as_floats(a, b)).dims)


@types(integer.integer_conv)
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
    typed = RULES[F.conv2d](*_as_floats(x, weight), None, stride, padding, dilation, groups)
    return Type(torch.int32, typed.dims)


def _as_floats(*operands: Value) -> list[Value]:
    if any(x.dtype not in (torch.int8, torch.uint8) for x in operands):
        raise Invalid(f"its operands must be 8-bit integers, and are {' and '.join(map(str, operands))}")
    return [Value(Type(torch.float32, x.dims)) for x in operands]
