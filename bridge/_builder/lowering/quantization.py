"""Quantisation as plain arithmetic, and in the forms from which runtimes make integer layers."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bridge._builder.graph.constants import is_zero, literal
from bridge._builder.graph.nodes import Constant, Kind, Node, Value
from bridge._builder.lowering.table import decomposes, lowered
from bridge._builder.operations.quantization import Grid
from bridge._builder.programs.program import Program
from bridge._builder.recorder.record import F, T, call
from bridge._builder.vocabulary import CONVS, QUANTIZATION
from bridge._runtime import integer, quantization
from bridge._runtime.quantization import LEVELS, dequantize, quantize, rounded


def in_integer_steps(program: Program) -> Program:
    """For a writer: weights are integers, and a layer stands right between `dequantize` and `quantize`."""

    def stays(node: Node) -> bool:
        if node.op in (quantize, quantization.fake_quantize_range):
            return not all(isinstance(x, Constant) for x in node.inputs)
        return node.op not in (quantization.fake_quantize, quantization.requantize)

    if not any(node.op in QUANTIZATION and node.op is not dequantize for node in program.body.walk()):
        return program
    return lowered(program, stays)


def _as(x: Value, dtype: torch.dtype) -> Value:
    return x if x.dtype == dtype else call(Tensor.to, x, dtype)


def _saturated(steps: Value, zero: Value | None, levels: str, ties: str) -> Value:
    dtype, lowest, highest = LEVELS[levels]
    steps = _as(steps, torch.promote_types(steps.dtype, torch.float32))
    steps = steps if dtype.is_floating_point else rounded(steps, ties)
    return _as(T.clamp(steps if zero is None else steps + _as(zero, steps.dtype), lowest, highest), dtype)


@decomposes(quantize)
def _quantize(x: Value, scale: Value, zero: Any, levels: str, ties: Any) -> Value:
    if isinstance(x, Constant) and isinstance(scale, Constant) and isinstance(zero, Constant | None):
        offset = None if zero is None else zero.tensor
        return Constant(quantize(x.tensor, scale.tensor, offset, levels, ties=ties), x.name, Kind.STORED)
    return _saturated(x / _as(scale, x.dtype), zero, levels, ties)


@decomposes(dequantize)
def _dequantize(q: Value, scale: Value, zero: Value | None) -> Value:
    values = _as(q, scale.dtype)
    return (values if zero is None else values - _as(zero, scale.dtype)) * scale


@decomposes(quantization.fake_quantize)
def _fake_quantize(x: Value, scale: Value, zero: Value | None, levels: str, ties: str) -> Value:
    return call(dequantize, call(quantize, x, scale, zero, levels, ties=ties), scale, zero)


@decomposes(quantization.fake_quantize_range)
def _fake_quantize_range(
    x: Value, high: Value, low: Value, inverse: Value, scale: Value, ties: str, form: str
) -> Value:
    held = T.maximum(T.minimum(x, high), low)
    if form == "product":
        steps = held * inverse
    else:
        steps = (held - low) * inverse if form == "shifted product" else (held - low) / scale
        steps = steps - T.floor(0.5 - low * inverse)
    steps = rounded(steps, ties)
    stored = _stored(steps, scale)
    return steps * scale if stored is None else stored


def _stored(steps: Value, scale: Value) -> Value | None:
    """A weight of whole `steps` as 8-bit integers, if they span few enough."""
    if not (isinstance(steps, Constant) and isinstance(scale, Constant) and steps.tensor.numel() > 1):
        return None
    least, most = steps.tensor.min().item(), steps.tensor.max().item()
    if -128 <= least <= most <= 127:
        return call(dequantize, Constant(steps.tensor.to(torch.int8), steps.name, Kind.STORED), scale)
    if not max(most, 0) - (least := min(least, 0)) <= 255:
        return None
    values = Constant((steps.tensor - least).to(torch.uint8), steps.name, Kind.STORED)
    return call(dequantize, values, scale, literal(-least, torch.uint8))


def grid_of_range(node: Value) -> Grid | None:
    """The grid whose 256 levels are exactly those of a `fake_quantize_range`."""
    x, *parts = node.args
    if x.dtype != torch.float32 or not all(isinstance(p, Constant) and p.dims == () for p in parts):
        return None
    high, low, _, scale = (part.tensor.item() for part in parts)
    spans = scale > 0 and low <= 0 <= high and abs((high - low) / scale - 255) < 0.5
    return Grid(torch.int8, scale, -128 - round(low / scale)) if spans else None


@decomposes(quantization.requantize)
def _requantize(sums: Value, multiplier: Value, zero: Value | None, levels: str, units: Any) -> Value:
    """A product with a stored weight becomes a float layer between steps, which runtimes fuse again."""
    product, bias = sums.args if sums.op is torch.add else (sums, None)
    if not _is_layer(product, multiplier, bias):
        return _saturated(_as(sums, multiplier.dtype) * multiplier, zero, levels, "even")
    (x, weight, x_zero, weight_zero, *window), (x_scale, y_scale) = product.args, map(literal, units)
    scale = T.reshape(_as(multiplier, torch.float32), [-1]) * (y_scale / x_scale)
    op, rows = (CONVS[weight.ndim - 3], weight) if window else (functional.linear, T.permute(weight, [1, 0]))
    column = [-1, *[1] * (rows.ndim - 1)]
    offset = None if is_zero(weight_zero) else T.reshape(weight_zero, column)
    weight = call(dequantize, rows, T.reshape(scale, column), offset)
    bias = None if bias is None else T.reshape(_as(bias, torch.float32), [-1]) * (scale * x_scale)
    return call(quantize, call(op, _floats(x, x_scale, x_zero), weight, bias, *window), y_scale, zero, levels)


def _is_layer(product: Value, multiplier: Any, bias: Value | None) -> bool:
    """Whether all but its input is stored, and varies with the output channel alone."""
    if product.op not in (integer.integer_conv, integer.integer_matmul):
        return False
    _, weight, x_zero, *_ = product.args
    if not all(isinstance(x, Constant | None) for x in (*product.args[1:4], multiplier, bias)):
        return False
    by_column = weight.ndim == 2 and multiplier.ndim < 2 and (bias is None or bias.dims == weight.shape[1:])
    fits = by_column or product.op is integer.integer_conv
    return fits and x_zero.static_numel == 1 and bool((multiplier.tensor > 0).all())


def _floats(x: Value, scale: Value, zero: Any) -> Value:
    """`x` dequantised. Padding with its zero point comes after, where a convolution can take it over."""
    padded = x.args[0] if x.op is quantize and x.args[2] is zero else x
    if padded.op is functional.pad and padded.args[0].op is dequantize and not padded.args[3]:
        q, *grid = padded.args[0].args
        if grid == list(x.args[1:3]) and q.dtype == x.dtype:
            return F.pad(call(dequantize, q, scale, zero), *padded.args[1:])
    return call(dequantize, x, scale, zero)
