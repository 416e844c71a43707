"""GGUF's simple block formats. Each block holds 32 values, after a float16 scale."""

from typing import Literal

import torch
from torch import Tensor

from bridge._builder import T, Value, call
from bridge._builder.constants import literal
from bridge._builder.indexing import gather
from bridge._builder.sizes import product
from bridge._builder.tensors import cast
from bridge.frontends.onnx import protos
from bridge.frontends.onnx.ops.table import op
from bridge.frontends.registry import Ints

Format = Literal["gguf:q4_0", "gguf:q4_1", "gguf:q5_0", "gguf:q5_1", "gguf:q8_0"]


def _half(low: Value, high: Value) -> Value:
    return call(
        Tensor.to, call(Tensor.view, cast(high * 256 + low, torch.int16), torch.float16), torch.float32
    )


@op
def DequantizePacked(x: Value, *, format: Format, shape: Ints, output_dtype: int = 1) -> Value:
    bits, has_offset = int(format[-3]), format.endswith("_1")
    start = 4 if has_offset else 2
    blocks = cast(T.reshape(x, [product(shape) // 32, start + 4 * bits]), torch.int64)
    if bits == 8:
        codes = cast(blocks[:, start:], torch.int8)
    else:
        codes = T.cat([blocks[:, -16:] % 16, blocks[:, -16:] // 16], 1)
        if bits == 5:  # four bytes hold the fifth bits
            masks = literal([1 << i % 8 for i in range(32)])
            codes = codes + gather(blocks, 1, T.arange(32) // 8 + start) // masks % 2 * 16
        codes = codes if has_offset else codes - 2 ** (bits - 1)
    y = call(Tensor.to, codes, torch.float32) * _half(blocks[:, :1], blocks[:, 1:2])
    y = y + _half(blocks[:, 2:3], blocks[:, 3:4]) if has_offset else y
    return call(Tensor.type_as, T.reshape(y, shape), literal([], protos.dtype(output_dtype)))
