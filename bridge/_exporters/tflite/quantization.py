"""Integer ops, QUANTIZE and DEQUANTIZE. `integer.py` then fuses the float ops that remain between those."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from bridge._builder import Constant, Dim, T, Value
from bridge._builder.formats.tflite_schema import schema
from bridge._builder.graph.constants import literal
from bridge._builder.graph.nodes import Type
from bridge._builder.lowering import decomposed
from bridge._builder.lowering.channels_last import fixed_point_last
from bridge._builder.lowering.quantization import grid_of_range, rounded
from bridge._builder.operations.fixed_point import integer_operands
from bridge._builder.operations.quantization import Grid, grid_of
from bridge._errors import Unsupported
from bridge._exporters.tflite.graph import LAYERS, Tensor
from bridge._exporters.tflite.integer import OF_FLOATS
from bridge._exporters.tflite.writer import Writer, writes
from bridge._runtime.fixed_point import fixed_point
from bridge._runtime.fixed_point.kernel import Kernel, Operand, parsed
from bridge._runtime.quantization import dequantize, fake_quantize_range, quantize

_FILTER_ORDERS = {"CONV_2D": [0, 2, 3, 1], "DEPTHWISE_CONV_2D": [1, 2, 3, 0], "TRANSPOSE_CONV": [1, 2, 3, 0]}
_PAIRS = {"strides": ("strideH", "strideW"), "window": ("filterHeight", "filterWidth")}
_PAIRS |= {"dilations": ("dilationHFactor", "dilationWFactor")}


def _quantized(w: Writer, x: Value, grid: Grid, *exact: Value) -> Value:
    """Unless an integer op replaces it, QUANTIZE will read `exact`: `x` on the grid by the source's rule."""
    return w.op("QUANTIZE", x, *exact, like=w.declare(x.type).like(grid))


@writes(quantize)
def _quantize(w: Writer, x: Value, *_: Any, ties: str) -> Value | None:
    if (grid := grid_of(w.node)) is None or isinstance(x, Constant):
        return None
    if ties == "away":  # as QUANTIZE rounds
        return w.op("QUANTIZE", x, like=w.declare(x.type).like(grid), **{OF_FLOATS: True})
    exact = [] if ties == "any" else [rounded(x / grid.scale, ties) * grid.scale]
    return _quantized(w, x, grid, *exact)


@writes(dequantize)
def _dequantize(w: Writer, q: Value, *_: Any) -> Value | None:
    if (grid := grid_of(w.node)) is None or isinstance(q, Constant):
        return None
    integers = w.tensor(q)
    if integers.scales and integers.grid != grid:  # the same integers, with another meaning
        integers = w.tensor(w.op("CAST", integers, like=q))
    # The ops that take plain integers ignore a scale.
    integers.scales, integers.zero = (grid.scale,), grid.zero
    return w.op("DEQUANTIZE", integers)


@writes(fake_quantize_range)
def _fake_quantize_range(w: Writer, x: Value, *parts: Value, **options: Any) -> Value | None:
    if (grid := grid_of_range(w.node)) is None:
        return None
    return w.op("DEQUANTIZE", _quantized(w, x, grid, decomposed(w.node.op, x, *parts, **options)))


def integer_tensor(w: Writer, x: Operand, like: Value, axis: int = 0) -> Tensor:
    """The tensor of `x.q`, which `like` stands for."""
    scales = tuple(np.where(x.scale, x.scale, 1.0).flatten().tolist())  # runtimes refuse a scale of zero
    if isinstance(x.q, Constant):
        name = getattr(like, "name", "") or next((getattr(part, "name", "") for part in like.inputs), "")
        return Tensor.holding(x.q.tensor, name, scales=scales, zero=x.zero, axis=axis * (len(scales) > 1))
    return w.tensor(Grid(x.q.dtype, scales[0], x.zero).quantize(like))


def final_state(w: Writer, variable: Value, y: Value) -> Value:
    """Nothing orders a read of a variable after its op, unless the read also takes that op's result `y`."""
    tensor = w.tensor(variable)
    if y.dtype != variable.dtype:
        y = w.op("CAST", y, like=w.declare(y.type).like(tensor.grid))
    return w.op("SELECT_V2", literal(True), variable, y, like=tensor.like())


@writes(fixed_point, fixed_point_last)
def _fixed_point(
    w: Writer, floats: Sequence[Value], scale: Value | None, sizes: Sequence[Dim], text: str
) -> Value:
    kernel, node = parsed(text), w.node
    operands, floats, name = integer_operands(floats, scale, kernel), list(floats), kernel.name
    if name.startswith("SVDF"):
        return _svdf(w, kernel, operands, floats)
    if name == "SQUARED_DIFFERENCE" and operands[0].q.dtype == torch.int16:
        raise Unsupported("LiteRT has no SQUARED_DIFFERENCE of int16")
    options = _options(kernel)
    if name in _FILTER_ORDERS:
        floats[1] = T.permute(floats[1], _FILTER_ORDERS[name])
        operands[1] = operands[1]._replace(q=T.permute(operands[1].q, _FILTER_ORDERS[name]))
    axes = [0, LAYERS[name][3] if name in LAYERS else 0, 0]
    inputs: list[Any] = [
        integer_tensor(w, *arguments) for arguments in zip(operands, floats, axes, strict=False)
    ]
    if name in LAYERS and len(inputs) == 2 and name != "TRANSPOSE_CONV":
        inputs.append(
            None if name == "FULLY_CONNECTED" else _no_bias(inputs[0], inputs[1], int(node.shape[-1]))
        )
    if name == "FULLY_CONNECTED":
        options["keepNumDims"] = node.ndim != 2
    elif name == "DEPTHWISE_CONV_2D":
        options["depthMultiplier"] = node.shape[-1] // floats[0].shape[-1]
    elif name == "TRANSPOSE_CONV":
        inputs[:2] = w.ints([floats[0].shape[0], *sizes, node.shape[-1]]), inputs[1], inputs[0]
    elif sizes or "axes" in options:
        inputs.append(w.ints(sizes or options.pop("axes")))
    if kernel.output is None:
        return w.op(name, *inputs)
    return w.op("DEQUANTIZE", w.op(name, *inputs, like=w.declare(node.type).like(kernel.output), **options))


def _options(kernel: Kernel) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for key, value in kernel.options.items():
        names = _PAIRS.get(key) or [re.sub("_(.)", lambda match: match[1].upper(), key)]
        options |= dict(zip(names, value if key in _PAIRS else [value], strict=True))
    if kernel.activation != "NONE":
        options["fusedActivationFunction"] = getattr(schema.ActivationFunctionType, kernel.activation)
    return options


def _no_bias(x: Tensor, weight: Tensor, count: int) -> Tensor:
    zeros = torch.zeros(count, dtype=torch.int64 if x.dtype == torch.int16 else torch.int32)
    return Tensor.holding(zeros, scales=tuple(x.scales[0] * scale for scale in weight.scales))


def _svdf(w: Writer, kernel: Kernel, operands: Sequence[Operand], floats: Sequence[Value]) -> Value:
    """One op serves the call for its result and the call for its state."""
    if (key := ("SVDF", *floats)) not in w.written:
        *inputs, first = (integer_tensor(w, *pair) for pair in zip(operands, floats, strict=True))
        state = w.op(
            "BROADCAST_TO", first, w.ints(floats[4].shape), like=replace(first.like(), variable=True)
        )
        result = w.declare(Type(torch.int8, [floats[0].shape[0], *floats[3].shape])).like(inputs[0].grid)
        relu = schema.ActivationFunctionType.RELU  # the kernel asks for it, and skips it
        y = w.op(
            "SVDF", *inputs, state, like=result, rank=kernel.options["rank"], fusedActivationFunction=relu
        )
        w.written[key] = y, state
    y, state = w.written[key]
    if kernel.name != "SVDF":
        return w.op("DEQUANTIZE", final_state(w, state, y[:, :1]))
    w.tensor(y).scales, w.tensor(y).zero = (kernel.output.scale,), kernel.output.zero
    return w.op("DEQUANTIZE", y)
