"""Gives an op real numbers for its quantised inputs, and rounds its results to the declared integers."""

from collections.abc import Sequence
from typing import Any

import torch

from bridge._builder import Constant, Kind, Value
from bridge._builder.graph import scope
from bridge._builder.operations.fixed_point import integer_operands, record
from bridge._builder.operations.quantization import QUANTIZED_DTYPES, Grid, dequantize
from bridge._builder.operations.tensors import full
from bridge._errors import Invalid, Unsupported
from bridge._runtime.fixed_point import fixed_point
from bridge._runtime.fixed_point.kernel import Kernel, parsed
from bridge.frontends.tflite.storage import Quantization, dtype_of, grid_of, has_zero_scale, quantization_of

# These see the integers themselves.
_RAW = {"CAST", "BITCAST", "SHAPE", "RANK", "DENSIFY", "IF", "WHILE", "STABLEHLO_COMPOSITE"}
_RAW |= {"READ_VARIABLE", "ASSIGN_VARIABLE", "FLOOR_DIV", "FLOOR_MOD"}
# These copy the integers of one input, whatever scale the output declares.
_COPIED_INPUT = dict.fromkeys(("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE", "GATHER", "GATHER_ND"), 0)
_COPIED_INPUT |= dict.fromkeys(("SLICE", "STRIDED_SLICE", "UNPACK", "SPLIT_V", "TILE", "BROADCAST_TO"), 0)
_COPIED_INPUT |= dict.fromkeys(("REVERSE_V2", "MIRROR_PAD", "SPACE_TO_DEPTH", "DEPTH_TO_SPACE"), 0)
_COPIED_INPUT |= dict.fromkeys(("RESIZE_NEAREST_NEIGHBOR", "MAX_POOL_2D", "AVERAGE_POOL_2D"), 0)
_COPIED_INPUT |= dict.fromkeys(("RESIZE_BILINEAR", "SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND"), 0)
_COPIED_INPUT |= {"SPLIT": 1, "FILL": 1}
# These take the integers of every input to be on the output's grid.
_MERGING = {
    "MAXIMUM",
    "MINIMUM",
    "SELECT",
    "SELECT_V2",
    "PAD",
    "PADV2",
    "CONCATENATION",
    "DYNAMIC_UPDATE_SLICE",
}
# The positions of the input, the weight and the bias, whose scale is the product of the other two.
LAYERS = dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"), (0, 1, 2))
LAYERS |= {"TRANSPOSE_CONV": (2, 1, 3)}
# With a float input, these take 8-bit weights as signed and symmetric, whatever their declared type.
_RECURRENT = {"LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM", "BIDIRECTIONAL_SEQUENCE_LSTM", "SVDF"}
_RECURRENT |= {"RNN", "UNIDIRECTIONAL_SEQUENCE_RNN", "BIDIRECTIONAL_SEQUENCE_RNN"}
_HYBRID = {*LAYERS, *_RECURRENT, "BATCH_MATMUL", "EMBEDDING_LOOKUP"}


class Operands:
    """One operator's inputs. `tensors` are their declarations, with None for one that is left out."""

    def __init__(
        self, type: str, values: Sequence[Any], tensors: Sequence[Any], outputs: Sequence[Any]
    ) -> None:
        self._type, self._tensors, self.given = type, list(tensors), values
        self._copied = _COPIED_INPUT.get(type)
        # A table stays in integers until its rows have been picked.
        self._raw = type in _RAW or (self._copied is not None and isinstance(values[self._copied], Constant))
        self._outputs = outputs
        self.output = grid_of(outputs[0]) if outputs and not self._raw else None
        if self.output and self._copied is not None:
            self.output = grid_of(tensors[self._copied]) or self.output
        if self.output and type in _MERGING and (type, self.output.dtype) != ("CONCATENATION", torch.uint8):
            alike = [x and x.type == outputs[0].type and quantization_of(x) for x in tensors]
            self._tensors = [outputs[0] if same else x for x, same in zip(tensors, alike, strict=True)]
        self.hybrid = (
            type in _HYBRID
            and dtype_of(outputs[0]).is_floating_point
            and any(isinstance(x, Value) and x.dtype in (torch.int8, torch.uint8) for x in values)
        )
        self.values = [x if self._raw or x is None else self._real(x, i) for i, x in enumerate(values)]

    def grid(self, position: int) -> Grid | None:
        """That of an input, or of its first channel. A layer's bias has a scale of 0."""
        tensor, dtype = self._tensors[position], dtype_of(self._tensors[position])
        if not self.values[position].dtype.is_floating_point or dtype.is_floating_point:
            return None
        if (quantization := quantization_of(tensor)) is None:  # it is always zero
            return Grid(dtype, 2.0**-126, 0)
        if self._type in LAYERS and position == LAYERS[self._type][2]:
            return Grid(dtype, 0.0, 0)
        scale, zero = (part.flatten() for part in quantization)
        if (scale != scale[0]).any() and (zero.any() or position != LAYERS.get(self._type, (0, -1))[1]):
            raise Unsupported("only a layer's symmetric weight may have a scale for each channel")
        return Grid(dtype, scale[0].item(), int(zero[0]))

    def _real(self, x: Value, position: int) -> Value:
        tensor = self._tensors[position]
        if (quantization := quantization_of(tensor)) is None:
            # Calibration gives a scale of zero to a tensor that was always zero, such as a first state.
            zero = x.dtype in QUANTIZED_DTYPES and has_zero_scale(tensor) and any(map(grid_of, self._outputs))
            return full(x.shape, 0.0, torch.float32) if zero else x
        if self._type in LAYERS and position == LAYERS[self._type][2]:
            a, b = (quantization_of(self._tensors[i]) for i in LAYERS[self._type][:2])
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
            # Any other result is on its grid already.
            rounds = (self._type == "QUANTIZE" and result.op is not fixed_point) or result.op is torch.clamp
            return grid.quantize(result, "away" if rounds else "any")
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


def recorded(kernel: Kernel, floats: Sequence[Value], given: Sequence[Any], sizes: Any = ()) -> Value:
    """`given` are the file's own integers, which say what a bias has lost as a float."""
    y = record(kernel, floats, sizes)
    for i, (grid, bias) in enumerate(zip(kernel.inputs, given, strict=True)):
        if grid.dtype.itemsize > 2 and isinstance(bias, Constant) and not isinstance(y, Constant):
            found: Any = integer_operands(y.args[0], y.args[1], parsed(y.args[3]))[i].q
            if (rest := bias.tensor.flatten().long() - found.tensor).any():
                return record(kernel._replace(rest=rest.tolist()), floats, sizes)
    return y
