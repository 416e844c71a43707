"""What a TFLite tensor holds: its type, its stored numbers, and what its integers stand for."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bridge._builder.formats.tflite_schema import DTYPES, TYPE_NAMES, schema
from bridge._builder.graph import limits
from bridge._builder.operations.quantization import QUANTIZED_DTYPES, Grid
from bridge._errors import Invalid, Unsupported
from bridge.frontends.tflite.flatbuffer import ints

_PACKED_BITS = {schema.TensorType.INT4: 4, schema.TensorType.INT2: 2}  # these are widened to int8


class Quantization(NamedTuple):
    """Both broadcast against the tensor."""

    scale: Tensor
    zero: Tensor


def dtype_of(tensor: Any) -> torch.dtype:
    if tensor.type in _PACKED_BITS:
        return torch.int8
    if tensor.type not in DTYPES:
        raise Unsupported(f"tensors of type {TYPE_NAMES.get(tensor.type, tensor.type)} are not supported")
    return DTYPES[tensor.type]


def dims_of(tensor: Any) -> tuple[int | None, ...]:
    return tuple(None if size < 0 else size for size in ints(tensor.shapeSignature) or ints(tensor.shape))


def contents(tensor: Any, data: np.ndarray) -> Tensor:
    dtype, shape = dtype_of(tensor), ints(tensor.shape)
    if min(shape, default=0) < 0:
        raise Invalid(f"a constant has the shape {list(shape)}")
    if bits := _PACKED_BITS.get(tensor.type):  # lowest bits first; the right shift extends the sign
        data = (data[:, None] << np.arange(8 - bits, -1, -bits, dtype=np.uint8)).view(np.int8) >> (8 - bits)
    flat = torch.tensor(data.reshape(-1)[: data.size - data.size % dtype.itemsize])
    flat = flat != 0 if dtype == torch.bool else flat.view(dtype) if len(flat) else flat.to(dtype)
    if tensor.sparsity is not None:
        return _dense(flat, shape, tensor.sparsity)
    if len(flat) < math.prod(shape):
        raise Invalid(f"a constant of shape {list(shape)} holds only {len(flat)} numbers")
    return flat[: math.prod(shape)].reshape(shape)


def _dense(values: Tensor, shape: tuple[int, ...], sparsity: Any) -> Tensor:
    """Each level of the format is dense or compressed rows. Levels past the rank run inside blocks."""
    limits.check_size(shape, allocated=True)
    order, levels = ints(sparsity.traversalOrder), sparsity.dimMetadata or ()
    columns: list[np.ndarray] = []  # for each level so far, every stored element's index
    count = 1
    for level in levels:
        if level.format == schema.DimensionType.DENSE:
            if not 0 < count * level.denseSize <= max(math.prod(shape), 1) * bool(count):
                raise Invalid("a sparse constant's levels do not fit its shape")
            repeats, indices = np.full(count, level.denseSize), np.tile(np.arange(level.denseSize), count)
        else:
            repeats, indices = (
                np.diff(ints(level.arraySegments.values)),
                np.array(ints(level.arrayIndices.values)),
            )
        if len(repeats) != count or repeats.sum() != len(indices):
            raise Invalid("a sparse constant's segments do not fit its indices")
        if not (count := len(indices)):
            return values.new_zeros(shape)
        columns = [*(np.repeat(column, repeats) for column in columns), indices]
    by_axis = dict(zip(order, columns, strict=True))
    position = [by_axis[axis] for axis in range(len(shape))]
    for inner, axis in enumerate(ints(sparsity.blockMap), len(shape)):
        position[axis] = position[axis] * levels[order.index(inner)].denseSize + by_axis[inner]
    if len(values) != count:
        raise Invalid(f"a sparse constant has {count} positions and {len(values)} values")
    dense = values.new_zeros(math.prod(shape))
    dense[torch.from_numpy(np.ravel_multi_index(position, shape))] = values
    return dense.reshape(shape)


def quantization_of(tensor: Any) -> Quantization | None:
    parameters = tensor.quantization
    if parameters is None or tensor.type == schema.TensorType.RESOURCE or dtype_of(tensor).is_floating_point:
        return None
    if parameters.detailsType:
        raise Unsupported("only one scale for a tensor, or one for each index of an axis, is supported")
    if parameters.scale is None or not any(parameters.scale.tolist()):
        return None
    scale, zero = torch.tensor(parameters.scale), torch.tensor(ints(parameters.zeroPoint) or (0,))
    if not (scale.isfinite() & (scale >= 0)).all() or len(zero) not in (1, len(scale)):
        raise Invalid("its scales or zero points are malformed")
    if dtype_of(tensor) in QUANTIZED_DTYPES and (zero.to(dtype_of(tensor)) != zero).any():
        raise Invalid("a zero point is out of its type's range")
    if len(scale) == 1:
        return Quantization(scale[0], zero[0])
    shape = ints(tensor.shape)
    axis = parameters.quantizedDimension if len(shape) > 1 else 0  # old files give a bias its filter's axis
    if not 0 <= axis < len(shape) or shape[axis] != len(scale):
        raise Invalid(f"{len(scale)} scales do not fit axis {axis} of {list(shape)}")
    aligned = [-1 if i == axis else 1 for i in range(len(shape))]
    return Quantization(scale.reshape(aligned), zero.expand(len(scale)).reshape(aligned))


def grid_of(tensor: Any) -> Grid | None:
    """Of a tensor that is computed at run time."""
    if (quantization := quantization_of(tensor)) is None or dtype_of(tensor).itemsize > 2:
        return None
    if quantization.scale.ndim:
        raise Unsupported("a computed tensor with more than one scale is not supported")
    return Grid(dtype_of(tensor), quantization.scale.item(), int(quantization.zero))


def has_zero_scale(tensor: Any) -> bool:
    scale = tensor.quantization and tensor.quantization.scale
    return scale is not None and len(scale) == 1 and scale[0] == 0
