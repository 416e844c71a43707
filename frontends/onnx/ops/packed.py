"""GGUF's block formats. A decoder takes each block's bytes as a row of int64, and returns its floats."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from bridge._builder import T, Value, call
from bridge._builder.graph.constants import literal
from bridge._builder.graph.sizes import product
from bridge._builder.operations.indexing import gather
from bridge._builder.operations.resize import float32
from bridge._builder.operations.tensors import cast
from bridge.frontends.onnx import protos
from bridge.frontends.onnx.ops.table import op
from bridge.frontends.registry import Ints

Format = Literal[
    "gguf:q4_0", "gguf:q4_1", "gguf:q5_0", "gguf:q5_1", "gguf:q8_0", "gguf:q2_k", "gguf:iq4_nl", "gguf:mxfp4"
]

_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_TWICE_FLOAT4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


def _half(blocks: Value, at: int) -> Value:
    bits = cast(blocks[:, at + 1] * 256 + blocks[:, at], torch.int16)
    return float32(call(Tensor.view, bits, torch.float16))[:, None]


def _nibbles(blocks: Value) -> Value:
    return T.cat([blocks[:, -16:] % 16, blocks[:, -16:] // 16], 1)


def _linear(blocks: Value, bits: int, has_offset: bool) -> Value:
    codes = _nibbles(blocks)
    if bits == 5:  # the four bytes before the nibbles hold the fifth bits
        places = literal([1 << i % 8 for i in range(32)])
        codes = codes + gather(blocks, 1, T.arange(32) // 8 - 20) // places % 2 * 16
    if has_offset:
        return float32(codes) * _half(blocks, 0) + _half(blocks, 2)
    return float32(codes - 2 ** (bits - 1)) * _half(blocks, 0)


def _q2_k(blocks: Value) -> Value:
    at = T.arange(256)
    codes = gather(blocks, 1, at // 128 * 32 + at % 32 + 16) // T.pow(literal(4), at % 128 // 32) % 4
    scales = gather(blocks, 1, at // 16)
    return _half(blocks, 80) * float32(scales % 16) * float32(codes) - _half(blocks, 82) * float32(
        scales // 16
    )


def _looked_up(table: tuple[int, ...], blocks: Value) -> Value:
    return float32(gather(literal(table), 0, _nibbles(blocks)))


def _mxfp4(blocks: Value) -> Value:
    half_scales = literal([2.0 ** (exponent - 128) for exponent in range(256)], torch.float64)
    return _looked_up(_TWICE_FLOAT4, blocks) * float32(gather(half_scales, 0, blocks[:, :1]))


# The values and the bytes in a block, and its decoder.
_FORMATS: dict[str, tuple[int, int, Callable[[Value], Value]]] = {
    "q4_0": (32, 18, partial(_linear, bits=4, has_offset=False)),
    "q4_1": (32, 20, partial(_linear, bits=4, has_offset=True)),
    "q5_0": (32, 22, partial(_linear, bits=5, has_offset=False)),
    "q5_1": (32, 24, partial(_linear, bits=5, has_offset=True)),
    "q8_0": (32, 34, lambda blocks: float32(cast(blocks[:, 2:], torch.int8)) * _half(blocks, 0)),
    "q2_k": (256, 84, _q2_k),
    "iq4_nl": (32, 18, lambda blocks: _looked_up(_IQ4, blocks) * _half(blocks, 0)),
    "mxfp4": (32, 17, _mxfp4),
}


@op
def DequantizePacked(x: Value, *, format: Format, shape: Ints, output_dtype: int = 1) -> Value:
    values, size, decode = _FORMATS[format.removeprefix("gguf:")]
    y = decode(cast(T.reshape(x, [product(shape) // values, size]), torch.int64))
    return call(Tensor.type_as, T.reshape(y, shape), literal([], protos.dtype(output_dtype)))
