"""Tensors, dtypes and sizes on TensorFlow's side. A size is an int or an int64 scalar."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from bridge._errors import Unsupported
from bridge._native_logs import without_native_logs

with without_native_logs():
    import tensorflow as tf

Tensor = Any


def dtype_of(dtype: torch.dtype) -> Any:
    if (name := str(dtype).removeprefix("torch.")).endswith(("fnuz", "fnu", "complex32")):
        raise Unsupported(f"TensorFlow has no kernels for {dtype}")
    return tf.as_dtype(name)


def array_of(tensor: torch.Tensor) -> np.ndarray:
    """A copy. It goes by way of bytes, since torch hands NumPy no bfloat16 or float8."""
    flat = tensor.new_empty(tensor.shape).copy_(tensor).reshape(-1)
    return flat.view(torch.uint8).numpy().view(dtype_of(tensor.dtype).as_numpy_dtype).reshape(tensor.shape)


def static(dims: Sequence[Any] | None) -> Any:
    return tf.TensorShape(None if dims is None else [dim if isinstance(dim, int) else None for dim in dims])


def ints(sizes: Any) -> Tensor:
    return tf.convert_to_tensor(sizes, tf.int64)


def size_of(x: Tensor, axis: int) -> Any:
    return tf.shape(x, tf.int64)[axis] if x.shape[axis] is None else x.shape[axis]


def moved(x: Tensor, source: int, target: int) -> Tensor:
    order = list(range(rank := x.shape.rank))
    order.insert(target % rank, order.pop(source))
    return x if order == sorted(order) else tf.transpose(x, order)
