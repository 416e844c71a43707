"""Turns float ops between DEQUANTIZE and QUANTIZE back into integer ops.

Before: `QUANTIZE(CONV_2D(DEQUANTIZE(x), DEQUANTIZE(filter), bias))`. After: `CONV_2D(x, filter, int32 bias)`.
The ops that this leaves unread are removed afterwards.
"""

import warnings
from dataclasses import replace
from typing import Any

import torch

from bridge._builder.operations.quantization import Grid
from bridge._builder.operations.rounding import OUTPUT_GRIDS
from bridge._exporters.tflite.graph import LAYERS, Graph, Operator, Tensor
from bridge._exporters.tflite.tidy import COPYING

# These only pick among their float inputs' elements, so they may round before or after.
_PICKING = COPYING | {"PAD", "PADV2", "MIRROR_PAD", "CONCATENATION", "SELECT_V2", "RESIZE_NEAREST_NEIGHBOR"}
_PICKING |= {"MAXIMUM", "MINIMUM", "MAX_POOL_2D", "REDUCE_MAX", "REDUCE_MIN"}
_SAME_GRID = {"AVERAGE_POOL_2D", "RESIZE_BILINEAR"}
_ANY_GRID = {"ADD", "SUB", "MUL", "MEAN", "RELU", "RELU6", "RELU_N1_TO_1", "LEAKY_RELU"}
_ANY_GRID_BY_DTYPE = {
    torch.int8: {"SUM", "BATCH_MATMUL", "SQUARED_DIFFERENCE", "PRELU", "HARD_SWISH", "GELU", "ELU"}
    | {"ABS", "EXP", "LOG", "RSQRT"},
    torch.uint8: {"SUM", "PRELU", "HARD_SWISH", "GELU", "DIV"},
    torch.int16: {"BATCH_MATMUL", "ABS", "EXP"},
}
_FIXED_GRIDS = {"LOGISTIC": torch.sigmoid, "SOFTMAX": torch.softmax, "LOG_SOFTMAX": torch.log_softmax}
_FIXED_GRIDS |= {"TANH": torch.tanh}
OF_FLOATS = "of floats"  # an option of a QUANTIZE whose input the module computes in float on purpose
_ORDER_ONLY = {"SHAPE", "ARG_MAX", "ARG_MIN"}


def with_integer_ops(graph: Graph) -> None:
    _signed_where_hidden(graph)
    operators, graph.operators = graph.operators, []
    converter = _Converter(graph)
    replaced: dict[Tensor, Tensor] = {}
    for operator in operators:
        operator.inputs = [replaced.get(tensor, tensor) for tensor in operator.inputs]
        integers = converter.exact(operator.inputs[0]) if operator.type in _ORDER_ONLY else None
        if integers and (integers.dtype != torch.int16 or operator.type == "SHAPE"):
            operator.inputs[0] = integers
        is_rounding = operator.type == "QUANTIZE" and _is_float(operator.inputs[0])
        if is_rounding and (grid := operator.outputs[0].grid):
            if operator.options.pop(OF_FLOATS, False) and not _only_picks(operator.inputs[0], grid):
                graph.add(operator)
                continue
            if rounded := converter.rounded(operator.inputs[0], grid):
                replaced[operator.outputs[0]] = rounded
                continue
            _warn_of_floats(operator.inputs[0])
            del operator.inputs[:-1]
        graph.add(operator)
    graph.outputs = [replaced.get(tensor, tensor) for tensor in graph.outputs]


def _signed_where_hidden(graph: Graph) -> None:
    """uint8 that only DEQUANTIZE reads becomes int8, whose layers may have a scale for each channel."""
    stored = (o.inputs[0] for o in graph.operators if o.type == "DEQUANTIZE" and o.inputs[0].data is not None)
    symmetric = [not _retyped(x, torch.int8).zero for x in stored if len(x.shape) > 1]
    if not all(symmetric) or any(x.dtype == torch.uint8 for x in graph.inputs):
        return
    seen = {*graph.outputs, *(x for o in graph.operators if o.type != "DEQUANTIZE" for x in o.inputs)}
    for operator in graph.operators:
        if operator.type == "QUANTIZE" and (x := operator.outputs[0]).dtype == torch.uint8 and x not in seen:
            x.dtype, x.zero = torch.int8, x.zero - 128


def _only_picks(x: Tensor, grid: Grid) -> bool:
    """Whether integer ops would give the very numbers of the float ops that make `x`."""
    if (operator := x.producer) is None:
        return x.data is not None
    if operator.type == "DEQUANTIZE":
        return _retyped(operator.inputs[0], grid.dtype).grid == grid
    picks = operator.type in _PICKING or operator.type.startswith("RELU")
    return picks and all(_only_picks(source, grid) for source in filter(_is_float, operator.inputs))


def _warn_of_floats(x: Tensor) -> None:
    types, pending, seen, between = set(), [x], set(), False
    while pending:
        if (operator := pending.pop().producer) is not None and operator not in seen:
            seen.add(operator)
            between |= operator.type == "DEQUANTIZE" and operator.inputs[0].data is None
            types.add(operator.type)
            pending += filter(_is_float, operator.inputs)
    if between:
        names = ", ".join(sorted(types - {"DEQUANTIZE"} - _PICKING))
        warnings.warn(
            f"{x.name!r} has no integer form in TFLite, and is computed in float: {names}", stacklevel=1
        )


def _is_float(x: Tensor | None) -> bool:
    return x is not None and x.dtype == torch.float32


def _rounded_constant(x: Tensor, scales: Any, zero: int, dtype: torch.dtype) -> Tensor:
    scales, limits = torch.tensor(scales, dtype=torch.float32).reshape(-1), torch.iinfo(dtype)
    levels = (x.data.double() / scales.double().squeeze()).round() + zero  # type: ignore[union-attr]
    data = levels.clamp(max(limits.min, -(2**62)), min(limits.max, 2**62)).to(dtype)
    return Tensor.holding(data, x.name, scales=tuple(scales.tolist()), zero=zero)


def _int16_constant(x: Tensor) -> Tensor:
    return _rounded_constant(x, x.data.abs().max().item() / 32767 or 1.0, 0, torch.int16)  # type: ignore[union-attr]


class _Converter:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._done: dict[tuple[Tensor, Grid], Tensor | None] = {}

    def _add(self, operator: Operator, inputs: list[Any], grid: Grid) -> Tensor | None:
        """`operator` on integer inputs, unless one that it needs is missing."""
        if any(new is None and old is not None for new, old in zip(inputs, operator.inputs, strict=True)):
            return None
        copy = replace(operator, inputs=inputs, outputs=[operator.outputs[0].like(grid)])
        return self._graph.add(copy).outputs[0]

    def exact(self, x: Tensor, dtype: torch.dtype | None = None) -> Tensor | None:
        """The integers that dequantise to `x`. A constant takes `dtype`."""
        if x.data is not None:
            return _int16_constant(x) if dtype == torch.int16 and x.data.numel() else None
        if (operator := x.producer) is None or x.variable or not _is_float(x):
            return None
        if operator.type == "DEQUANTIZE":
            return _retyped(operator.inputs[0], dtype)
        sources = list(filter(_is_float, operator.inputs))
        if operator.type in _PICKING and len(sources) == 1 and (source := self.exact(sources[0], dtype)):
            return source.grid and self.rounded(x, source.grid)
        return None

    def rounded(self, x: Tensor, grid: Grid) -> Tensor | None:
        """`x` on `grid`, if integer ops can make it."""
        if (x, grid) not in self._done:
            # What made a variable gave only its value before the LSTM ran.
            self._done[x, grid] = None if x.variable else self._rounded(x, grid)
        return self._done[x, grid]

    def _rounded(self, x: Tensor, grid: Grid) -> Tensor | None:
        if x.data is not None:
            return _rounded_constant(x, grid.scale, grid.zero, grid.dtype)
        if (operator := x.producer) is None:
            return None
        type = operator.type
        if type == "DEQUANTIZE":
            source = _retyped(operator.inputs[0], grid.dtype)
            return self._requantized(source, grid)
        if type in _PICKING:
            return self._add(
                operator, [self.rounded(t, grid) if _is_float(t) else t for t in operator.inputs], grid
            )
        if type in LAYERS:
            if (y := self._layer(operator, grid)) or grid.dtype == torch.int16:
                return y
            return self._requantized(self._layer(operator, _other_sign(grid)), grid)  # for its weight's sake
        if type == "RELU_N1_TO_1" and grid.dtype == torch.int16:  # LiteRT has no such kernel
            y = self.rounded(operator.inputs[0], grid)
            for name, bound in ("MAXIMUM", -1.0), ("MINIMUM", 1.0):
                limit = self.rounded(Tensor.holding(torch.tensor(bound)), grid)
                y = self._add(Operator(name, [x, x], [x]), [y, limit], grid)
            return y
        any_grid = type in _ANY_GRID or type in _ANY_GRID_BY_DTYPE[grid.dtype]
        if any_grid or type in _SAME_GRID or grid in OUTPUT_GRIDS.get(_FIXED_GRIDS.get(type), {}).values():
            inputs = [
                self._with_sign_of(grid, self.exact(t, grid.dtype)) if _is_float(t) else t
                for t in operator.inputs
            ]
            grids = [
                new and new.grid for new, old in zip(inputs, operator.inputs, strict=True) if _is_float(old)
            ]
            if all(g and (g == grid if type in _SAME_GRID else g.dtype == grid.dtype) for g in grids):
                return self._add(operator, inputs, grid)
        return None

    def _requantized(self, x: Tensor | None, grid: Grid) -> Tensor | None:
        if x is None or x.grid is None or x.grid == grid:
            return x and x.grid and x
        return self._add(Operator("QUANTIZE", [x], [x]), [x], grid)

    def _with_sign_of(self, grid: Grid, x: Tensor | None) -> Tensor | None:
        differs = x and x.grid and {x.dtype, grid.dtype} == {torch.int8, torch.uint8}
        return self._requantized(x, _other_sign(x.grid)) if differs else x  # type: ignore[union-attr, arg-type]

    def _layer(self, operator: Operator, grid: Grid) -> Tensor | None:
        at_x, at_weight, at_bias, channel_axis = LAYERS[operator.type]
        inputs, unsigned = list(operator.inputs), grid.dtype == torch.uint8
        x = self.exact(inputs[at_x])
        weight = inputs[at_weight] = self.exact(inputs[at_weight], torch.uint8 if unsigned else torch.int8)
        if not (x and weight and x.grid) or weight.dtype == torch.int16:
            return None
        if (weight.zero and not unsigned) or (
            len(weight.scales) > 1 and (unsigned or weight.axis != channel_axis)
        ):
            return None
        if x.dtype != grid.dtype and torch.int16 in (x.dtype, grid.dtype):
            return None
        inputs[at_x] = self._with_sign_of(grid, x)
        if at_bias < len(inputs) and (bias := inputs[at_bias]) is not None:
            inputs[at_bias] = _bias(
                bias, x.grid.scale, weight, torch.int64 if grid.dtype == torch.int16 else torch.int32
            )
        return self._add(operator, inputs, grid)


def _bias(bias: Tensor, input_scale: float, weight: Tensor, dtype: torch.dtype) -> Tensor | None:
    scales = [input_scale * scale for scale in weight.scales]
    return None if bias.data is None else _rounded_constant(bias, scales, 0, dtype)


def _other_sign(grid: Grid) -> Grid:
    signed = grid.dtype == torch.int8
    return Grid(torch.uint8 if signed else torch.int8, grid.scale, grid.zero + (128 if signed else -128))


def _retyped(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    """An 8-bit constant as the same numbers in the other signedness, if `dtype` asks for that."""
    if x.data is None or {x.dtype, dtype} != {torch.int8, torch.uint8}:
        return x
    shift = 128 if dtype == torch.uint8 else -128
    return replace(x, dtype=dtype, data=(x.data.int() + shift).to(dtype), zero=x.zero + shift)
