"""QuantizeLinear and DequantizeLinear, in the patterns from which runtimes make integer kernels.

A weight beside float activations is written as Cast and Mul instead, since onnxruntime would fuse its
DequantizeLinear into a kernel that also rounds the activations.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch.nn import functional

from bridge._builder import Constant, Kind, Node, T, Value, call, vocabulary
from bridge._builder.graph.constants import literal
from bridge._builder.lowering import decomposed
from bridge._builder.lowering.fixed_point import in_floats, with_float_kernels
from bridge._builder.lowering.quantization import grid_of_range, in_integer_steps, rounded
from bridge._builder.operations.quantization import Grid, grid_of, is_quantized_weight, levels_of, permuted
from bridge._builder.programs.program import Program, Rewriter, rewrite
from bridge._builder.recorder.record import add_node
from bridge._exporters.onnx import ops
from bridge._exporters.onnx.integers import unsaturating
from bridge._exporters.onnx.writer import Writer, writes
from bridge._runtime.fixed_point import fixed_point
from bridge._runtime.quantization import dequantize, fake_quantize_range, quantize

_LAYERS = (functional.linear, *vocabulary.CONVS, *vocabulary.TRANSPOSED_CONVS)
_ACTIVATIONS = (torch.relu, torch.clamp, functional.relu6)
_WIDE_OPSET = 21
_reduce_mean = ops.RULES[torch.mean]


class _KernelWeight(Constant):
    """Integers that an op reads beside quantised activations."""


def with_kernel_weights(program: Program) -> Program:
    program = in_integer_steps(with_float_kernels(program))
    if not any(map(_activation_grid, program.body.walk())):
        return program
    # Signed weights are the faster, but can saturate. Only an ONNX source's own choice of them stands.
    foreign = any(
        node.op is fake_quantize_range or node.kwargs.get("ties") == "any" for node in program.body.walk()
    )

    @cache
    def in_kernel(x: Value) -> Value:
        weight = _dequantized_last(x)
        if weight.op is not dequantize or not isinstance(weight.args[0], Constant):
            return x
        q, scale, zero = weight.args
        q, zero = unsaturating(q, zero) if foreign else (q, zero)
        return _in_kernel(q, scale, zero)

    def rule(rewriter: Rewriter, node: Node) -> Value | None:
        if node.op not in (*_LAYERS, torch.matmul, *vocabulary.BINARY):
            return None
        x, other, *rest = rewriter.new(node.args)
        source = _behind(x)
        padded = node.op in vocabulary.CONVS and source.op is functional.pad and not source.args[3]
        grid = _activation_grid(_behind(source.args[0]) if padded else source)
        if node.op not in (*_LAYERS, torch.matmul):
            beside = grid or _activation_grid(other)
            return call(node.op, in_kernel(x), in_kernel(other), **node.kwargs) if beside else None
        if grid is None:
            return None
        if not _activation_grid(x.args[0] if x.op is functional.pad else x):  # a pattern has no moves in it
            x = call(dequantize, grid.quantize(x), *grid.operands)
        if node.op is torch.matmul:
            return _product(x, in_kernel(other), None)
        if node.op is functional.linear and (x.dims is None or x.ndim != 2):
            return _product(x, in_kernel(T.permute(other, [1, 0])), rest[0])
        return call(node.op, x, in_kernel(other), _integer_bias(rest[0], grid, in_kernel(other)), *rest[1:])

    return rewrite(program, rule)


def _activation_grid(x: Any) -> Grid | None:
    """Of floats that are computed, and that stand for 8-bit integers."""
    if x.op not in (dequantize, fake_quantize_range) or isinstance(x.args[0], Constant):
        return None
    grid = grid_of(x) if x.op is dequantize else grid_of_range(x)
    return grid if grid and grid.dtype.itemsize == 1 else None


def _behind(x: Value, *passing: Any) -> Value:
    while x.op in (*vocabulary.VIEWS, *passing) and isinstance(x.args[0], Value):
        x = x.args[0]
    return x


def _dequantized_last(x: Value) -> Value:
    return permuted(*x.args) if x.op is torch.permute and is_quantized_weight(x.args[0]) else x


def _product(x: Value, columns: Value, bias: Value | None) -> Value:
    y = add_node(
        torch.matmul, (x, columns), {}, vocabulary.RULES[torch.matmul](x, columns)
    )  # not `linear` again
    return y if bias is None else y + bias


def _integer_bias(bias: Value | None, grid: Grid, weight: Value) -> Value | None:
    """`bias` as int32 on the grid of the layer's sums, if that loses nothing."""
    scale = weight.args[1] if weight.op is dequantize else None
    if not (isinstance(bias, Constant) and isinstance(scale, Constant)):
        return bias
    if (step := scale.tensor.squeeze() * grid.scale).shape not in ((), bias.shape):
        return bias
    levels = (bias.tensor.double() / step).round()
    if not (torch.allclose(levels.float() * step, bias.tensor, 1e-6, 0) and (levels.abs() < 2**31).all()):
        return bias
    return _in_kernel(Constant(levels.int(), bias.name), literal(step), None)


def _in_kernel(q: Constant, scale: Value, zero: Value | None) -> Value:
    args = _KernelWeight(q.tensor, q.name, Kind.STORED), scale, zero
    return add_node(dequantize, args, {}, vocabulary.RULES[dequantize](*args))  # not folded


def _linear(w: Writer, op_type: str, x: Value, scale: Value, zero: Value | None, dtype: torch.dtype) -> Any:
    """The op, if it takes these types, and one scale or one for each index of an axis."""
    dtypes = [torch.int8, torch.uint8, *([torch.int16] if w.opset >= _WIDE_OPSET else [])]
    if dtype not in dtypes and not (dtype == torch.int32 and isinstance(x, _KernelWeight)):
        return None
    if not (isinstance(scale, Constant) and isinstance(zero, Constant | None)) or x.dims != w.node.dims:
        return None
    steps, zeros = torch.broadcast_tensors(
        scale.tensor, torch.zeros(()) if zero is None else zero.tensor.float()
    )
    axes = [axis - steps.ndim for axis, size in enumerate(steps.shape) if size != 1]
    if len(axes) > 1 or scale.dtype != torch.float32 or not torch.equal(zeros.to(dtype).float(), zeros):
        return None
    # With `x64quantprecision`, onnxruntime fails on a zero point that two weights share.
    offset = (Constant if isinstance(x, Constant) else literal)(zeros.squeeze().to(dtype))
    return w.op(op_type, x, literal(steps.squeeze()), offset, axis=axes[0] + x.ndim if axes else None)


def _is_sum(x: Value) -> bool:
    """Whether a layer of quantised operands makes `x`. Its ties depend on the order of its sums anyway."""
    layer = _behind(x, *_ACTIVATIONS)
    return layer.op in _LAYERS and any(isinstance(q, _KernelWeight) for q in layer.args[1].inputs)


@writes(quantize)
def _quantize(w: Writer, x: Value, scale: Value, zero: Value | None, levels: str, ties: str) -> Any:
    if isinstance(x, Constant) or x.dtype != torch.float32 or levels != levels_of(w.node.dtype):
        return None
    exact = x if ties in ("even", "any") else rounded(x / scale, ties) * scale
    return _linear(w, "QuantizeLinear", exact, scale, zero, w.node.dtype)


@writes(dequantize)
def _dequantize(w: Writer, q: Value, scale: Value, zero: Value | None) -> Any:
    is_plain_weight = isinstance(q, Constant) and not isinstance(q, _KernelWeight)
    return None if is_plain_weight else _linear(w, "DequantizeLinear", q, scale, zero, q.dtype)


@writes(fake_quantize_range)
def _fake_quantize_range(w: Writer, x: Value, *parts: Value, **options: Any) -> Value | None:
    if (grid := grid_of_range(w.node)) is None:
        return None
    exact = x if _is_sum(x) else decomposed(w.node.op, x, *parts, **options)
    return call(dequantize, grid.quantize(exact), *grid.operands)


@writes(fixed_point)
def _fixed_point(w: Writer, *args: Any) -> Value:
    """Of a traced module."""
    return in_floats(*args)


@writes(torch.mean)
def _mean(w: Writer, x: Value, dims: Sequence[int], keepdim: bool) -> Any:
    """Runtimes have an integer kernel for the pool, and none for the reduction."""
    is_pool = (
        keepdim and _activation_grid(x) and sorted(axis % x.ndim for axis in dims) == list(range(2, x.ndim))
    )
    return w.op("GlobalAveragePool", x) if is_pool else _reduce_mean(w, x, dims, keepdim)
