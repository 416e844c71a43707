"""Random tensors. They come from torch's generator, so a node that asks for its own `seed` is refused."""

import torch

from bridge._builder import T, Value
from bridge._builder.operations.tensors import full
from bridge.frontends.onnx import protos
from bridge.frontends.onnx.ops.table import op
from bridge.frontends.registry import Ints


def _blank(like: Value, dtype: int) -> Value:
    return full(like.shape, 0.0, protos.dtype(dtype) if dtype else like.dtype)


@op
def RandomNormalLike(x: Value, *, dtype: int = 0, mean: float = 0.0, scale: float = 1.0) -> Value:
    """No `seed`."""
    return T.randn_like(_blank(x, dtype)) * scale + mean


@op
def RandomUniformLike(x: Value, *, dtype: int = 0, high: float = 1.0, low: float = 0.0) -> Value:
    """No `seed`."""
    return T.rand_like(_blank(x, dtype)) * (high - low) + low


@op
def RandomNormal(*, shape: Ints, dtype: int = 1, mean: float = 0.0, scale: float = 1.0) -> Value:
    """No `seed`."""
    return RandomNormalLike(full(shape, False, torch.bool), dtype=dtype, mean=mean, scale=scale)


@op
def RandomUniform(*, shape: Ints, dtype: int = 1, high: float = 1.0, low: float = 0.0) -> Value:
    """No `seed`."""
    return RandomUniformLike(full(shape, False, torch.bool), dtype=dtype, high=high, low=low)
