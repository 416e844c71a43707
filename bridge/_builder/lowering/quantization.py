"""Quantisation as plain arithmetic, and in the forms from which runtimes make integer layers."""

from typing import Any

import torch
from torch import Tensor

from bridge._builder.graph.constants import is_zero, literal
from bridge._builder.graph.nodes import Constant, Kind, Node, Value
from bridge._builder.lowering.table import decomposes, lowered
from bridge._builder.operations.quantization import Grid
from bridge._builder.programs.program import Program
from bridge._builder.recorder.record import T, call
from bridge._builder.vocabulary import CONVS, QUANTIZATION
from bridge._runtime import gradients, integer, quantization
from bridge._runtime.quantization import LEVELS, dequantize, quantize


def in_integer_steps(program: Program) -> Program:
    """For a writer: weights are integers, and a layer stands right between `dequantize` and `quantize`."""

    def stays(node: Node) -> bool:
        if node.op in (quantize, quantization.fake_quantize_range):
            return not all(isinstance(x, Constant) for x in node.inputs)
        return node.op not in (quantization.fake_quantize, quantization.requantize, gradients.with_slope)

    if not any(node.op in QUANTIZATION and node.op is not dequantize for node in program.body.walk()):
        return program
    return lowered(program, lambda node: stays(node) and node.op is not torch.detach)


def _as(x: Value, dtype: torch.dtype) -> Value:
    return x if x.dtype == dtype else call(Tensor.to, x, dtype)


def rounded(steps: Value, ties: str) -> Value:
    if ties == "up":
        return T.floor(steps + 0.5)
    even = T.round(steps)
    return (
        T.where(T.eq(T.abs(steps - even), 0.5), steps + T.sign(steps) * 0.5, even) if ties == "away" else even
    )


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
    is_conv = product.op is integer.integer_conv
    if is_conv or product.op is integer.integer_matmul:
        x, weight, x_zero, weight_zero, *window = product.args
        known = all(isinstance(part, Constant | None) for part in (weight, multiplier, bias, x_zero, zero))
        per_output = is_conv or (
            weight.ndim == 2 and all(p is None or p.ndim < 2 for p in (multiplier, bias))
        )
        if known and per_output and x_zero.static_numel == 1 and (multiplier.tensor > 0).all():  # type: ignore[attr-defined]
            x_scale, y_scale = (literal(unit, torch.float32) for unit in units)
            scale = T.reshape(_as(multiplier, torch.float32), [-1]) * (y_scale / x_scale)
            rows = weight if is_conv else T.permute(weight, [1, 0])
            column = [-1, *[1] * (rows.ndim - 1)]
            offset = None if is_zero(weight_zero) else T.reshape(weight_zero, column)
            operands = (
                call(dequantize, x, x_scale, x_zero),
                call(dequantize, rows, T.reshape(scale, column), offset),
            )
            bias = None if bias is None else T.reshape(_as(bias, torch.float32), [-1]) * (scale * x_scale)
            y = call(
                CONVS[rows.ndim - 3] if is_conv else torch.nn.functional.linear, *operands, bias, *window
            )
            return call(quantize, y, y_scale, zero, levels)
    return _saturated(_as(sums, multiplier.dtype) * multiplier, zero, levels, "even")
