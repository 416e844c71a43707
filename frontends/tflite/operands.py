"""Gives an op real numbers for its quantised inputs, and rounds its results to the declared integers."""

from collections.abc import Sequence
from typing import Any

import torch

from bridge._builder import Constant, Kind, Value
from bridge._builder.graph import scope
from bridge._builder.operations.quantization import QUANTIZED_DTYPES, dequantize
from bridge._builder.operations.tensors import full
from bridge._errors import Invalid
from bridge.frontends.tflite.storage import Quantization, dtype_of, grid_of, has_zero_scale, quantization_of

# These see the integers themselves.
_RAW = {"CAST", "BITCAST", "SHAPE", "RANK", "DENSIFY", "IF", "WHILE", "STABLEHLO_COMPOSITE"}
_RAW |= {"READ_VARIABLE", "ASSIGN_VARIABLE"}
# These copy the integers of one input, whatever scale the output declares.
_COPIED_INPUT = dict.fromkeys(("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE", "GATHER", "GATHER_ND"), 0)
_COPIED_INPUT |= dict.fromkeys(("SLICE", "STRIDED_SLICE", "UNPACK", "SPLIT_V", "TILE", "BROADCAST_TO"), 0)
_COPIED_INPUT |= dict.fromkeys(("REVERSE_V2", "MIRROR_PAD", "SPACE_TO_DEPTH", "DEPTH_TO_SPACE"), 0)
_COPIED_INPUT |= dict.fromkeys(("RESIZE_NEAREST_NEIGHBOR", "MAX_POOL_2D"), 0)
_COPIED_INPUT |= {"SPLIT": 1, "FILL": 1}
# The positions of the input, the weight and the bias, whose scale is the product of the other two.
_LAYERS = dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"), (0, 1, 2))
_LAYERS |= {"TRANSPOSE_CONV": (2, 1, 3)}
# With a float input, these take 8-bit weights as signed and symmetric, whatever their declared type.
_RECURRENT = {"LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM", "BIDIRECTIONAL_SEQUENCE_LSTM", "SVDF"}
_RECURRENT |= {"RNN", "UNIDIRECTIONAL_SEQUENCE_RNN", "BIDIRECTIONAL_SEQUENCE_RNN"}
_HYBRID = {*_LAYERS, *_RECURRENT, "BATCH_MATMUL", "EMBEDDING_LOOKUP"}


class Operands:
    """One operator's inputs. `tensors` are their declarations, with None for one that is left out."""

    def __init__(
        self, type: str, values: Sequence[Any], tensors: Sequence[Any], outputs: Sequence[Any]
    ) -> None:
        self._type, self._tensors = type, tensors
        self._copied = _COPIED_INPUT.get(type)
        # A table stays in integers until its rows have been picked.
        self._raw = type in _RAW or (self._copied is not None and isinstance(values[self._copied], Constant))
        self._outputs = outputs
        self.hybrid = (
            type in _HYBRID
            and dtype_of(outputs[0]).is_floating_point
            and any(isinstance(x, Value) and x.dtype in (torch.int8, torch.uint8) for x in values)
        )
        self.values = [x if self._raw or x is None else self._real(x, i) for i, x in enumerate(values)]

    def _real(self, x: Value, position: int) -> Value:
        tensor = self._tensors[position]
        if (quantization := quantization_of(tensor)) is None:
            # Calibration gives a scale of zero to a tensor that was always zero, such as a first state.
            zero = x.dtype in QUANTIZED_DTYPES and has_zero_scale(tensor) and any(map(grid_of, self._outputs))
            return full(x.shape, 0.0, torch.float32) if zero else x
        if self._type in _LAYERS and position == _LAYERS[self._type][2]:
            a, b = (quantization_of(self._tensors[i]) for i in _LAYERS[self._type][:2])
            if a is None or b is None:
                raise Invalid("its bias is quantised, and its input or weight is not")
            quantization = Quantization(a.scale * b.scale.flatten(), torch.tensor(0))
        elif x.dtype not in QUANTIZED_DTYPES and self._type not in _RECURRENT:
            return x
        if isinstance(x, Constant):
            return _real_constant(x, quantization, self.hybrid)
        grid = grid_of(tensor)
        return x if grid is None else grid.dequantize(x)

    def stored(self, result: Any, tensor: Any) -> Any:
        """`result` as the declared `tensor` holds it."""
        if not isinstance(result, Value):
            return result
        if not self._raw and result.dtype.is_floating_point and (grid := grid_of(tensor)) is not None:
            grid = grid if self._copied is None else grid_of(self._tensors[self._copied]) or grid
            return grid.quantize(result)
        if result.dtype != dtype_of(tensor):
            raise Invalid(f"it makes {result.dtype}, and the file declares {dtype_of(tensor)}")
        return result


def _real_constant(x: Constant, quantization: Quantization, hybrid: bool) -> Value:
    key, recorded = (_real_constant, x, hybrid), scope.current.get().root.recorded
    scale, zero = quantization
    if x.dtype.itemsize > 1:
        return Constant(((x.tensor - zero).double() * scale).float(), x.name, Kind.STORED)
    if key not in recorded:  # layers that share a weight share its scale
        values = x.tensor
        if hybrid:
            values, zero = values.view(torch.int8), torch.zeros_like(zero)
        elif x.dtype == torch.uint8:
            values, zero = (values ^ 0x80).view(torch.int8), zero - 128
        name = x.name or "constant"
        recorded[key] = (
            x if values is x.tensor and x.name else Constant(values, name, Kind.STORED),
            Constant(scale, f"{name}_scale", Kind.STORED),
            Constant(zero.float(), f"{name}_zero", Kind.STORED) if zero.any() else None,
        )
    return dequantize(*recorded[key])
