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
from bridge._builder.graph import scope
from bridge._builder.graph.constants import literal
from bridge._builder.lowering import decomposed
from bridge._builder.lowering.fixed_point import in_floats, with_float_kernels
from bridge._builder.lowering.quantization import grid_of_range, in_integer_steps, rounded
from bridge._builder.lowering.recurrent_loops import as_loops
from bridge._builder.operations.quantization import Grid, grid_of, is_quantized_weight, levels_of, permuted
from bridge._builder.programs.program import Program, Rewriter, rewrite
from bridge._builder.recorder.record import add_node
from bridge._calls import LstmCall
from bridge._exporters.onnx import ops
from bridge._exporters.onnx.integers import unsaturating
from bridge._exporters.onnx.writer import Writer, writes
from bridge._runtime.fixed_point import fixed_point
from bridge._runtime.quantization import dequantize, fake_quantize_range, quantize

_LAYERS = (functional.linear, *vocabulary.CONVS, *vocabulary.TRANSPOSED_CONVS)
_ACTIVATIONS = (torch.relu, torch.clamp, functional.relu6)
_UNARY = (torch.sigmoid, torch.softmax, functional.leaky_relu, torch.mean, *vocabulary.AVERAGE_POOLS)
_WIDE_OPSET = 21
_reduce_mean = ops.RULES[torch.mean]


class _KernelWeight(Constant):
    """Integers that an op reads beside quantised activations."""


def with_kernel_weights(program: Program, opset: int | None) -> Program:
    if any("integers" in node.kwargs for node in program.body.walk()):
        program = rewrite(program, _as_loop)
    program = in_integer_steps(with_float_kernels(program))
    widths = {grid.dtype.itemsize for grid in map(_activation_grid, program.body.walk()) if grid}
    has_steps = 1 in widths or (2 in widths and (opset or _WIDE_OPSET) >= _WIDE_OPSET)
    return rewrite(program, _Patterns(program).rule) if has_steps else program


def opset_for_steps(program: Program) -> int | None:
    """Under it, 16-bit steps are written as arithmetic."""
    steps = (node for node in program.body.walk() if node.op in (quantize, dequantize))
    return _WIDE_OPSET if any((grid := grid_of(x)) and grid.dtype == torch.int16 for x in steps) else None  # type: ignore[arg-type]


def _as_loop(rewriter: Rewriter, node: Node) -> Any:
    """ONNX has no integer LSTM, but a loop's products can be integer."""
    if "integers" not in node.kwargs:
        return None
    return as_loops(LstmCall(*rewriter.new(node.args), **rewriter.new(node.kwargs)), exact=False)


class _Patterns:
    def __init__(self, program: Program) -> None:
        nodes, self._results = list(program.body.walk()), program.body.results
        self._weight = cache(self._stored)
        # Signed operands are the faster, but can saturate. Only an ONNX source's own choice of them stands.
        self._foreign = any(
            node.op is fake_quantize_range or node.kwargs.get("ties") == "any" for node in nodes
        )
        # 16-bit steps between 8-bit products, as in a GRU, have no kernels and would keep those from theirs.
        read = [node.args[0] for node in nodes if node.op in _LAYERS]
        grids = filter(None, map(_grid_behind, [*read, *map(_unrounded, read)]))
        self._skips_wide = any(grid.dtype.itemsize == 1 for grid in grids)

    def rule(self, rewriter: Rewriter, node: Any) -> Value | None:
        if _unrounded(node) is not node and node.args[0].kwargs["ties"] == "any" and (grid := grid_of(node)):
            x = rewriter.new(_unrounded(node))
            if grid.dtype.itemsize == 1:
                return self._pair(x, grid)
            return _saturated(x, grid) if self._skips_wide else None
        if node.op is quantize and node in self._results and self._foreign and (grid := grid_of(node)):
            return grid.quantize(self._pair(rewriter.new(node.args[0]), grid))
        if node.op not in (*_LAYERS, torch.matmul, *vocabulary.BINARY, *_UNARY):
            return None
        args = rewriter.new(node.args)
        if node.op in (*_LAYERS, torch.matmul):
            return (grid := _grid_behind(args[0])) and self._layer(node.op, grid, *args)
        beside = any(_grid_behind(x) for x in args if isinstance(x, Value))
        return call(node.op, *map(self._operand, args), **node.kwargs) if beside else None

    def _layer(self, op: Any, grid: Grid, x: Value, other: Value, *rest: Any) -> Value:
        takes_pad = x.op is functional.pad and _activation_grid(x.args[0]) and not self._foreign
        x = x if takes_pad else self._operand(x)
        if op is torch.matmul:
            return _product(x, self._operand(other), None)
        if op is functional.linear and (x.dims is None or x.ndim != 2):
            return _product(x, self._weight(T.permute(other, [1, 0])), rest[0])
        weight = self._weight(other)
        return call(op, x, weight, _integer_bias(rest[0], grid, weight, self._foreign), *rest[1:])

    def _operand(self, x: Any) -> Any:
        """A pattern has no moves in it, and lies in one graph."""
        if not isinstance(x, Value) or (grid := _grid_behind(x)) is None:
            return self._weight(x) if isinstance(x, Value) else x
        fits = x.scope is scope.current.get() and not (self._foreign and grid.dtype == torch.int8)
        return x if fits and _activation_grid(x) else self._pair(x, grid)

    def _pair(self, x: Value, grid: Grid) -> Value:
        if x.op is torch.mean and (source := _grid_behind(x.args[0])) and source.scale >= 256 * grid.scale:
            x = T.minimum(x, torch.inf)  # onnxruntime's integer pool may stop at such a ratio
        if self._foreign and grid.dtype == torch.int8:
            grid = Grid(torch.uint8, grid.scale, grid.zero + 128)
        q = _as_given(quantize, x, *grid.operands, levels_of(grid.dtype), ties="any")
        return _as_given(dequantize, q, *grid.operands)

    def _stored(self, x: Value) -> Value:
        weight = permuted(*x.args) if x.op is torch.permute and is_quantized_weight(x.args[0]) else x
        if weight.op is not dequantize or not isinstance(weight.args[0], Constant):
            return x
        q, scale, zero = weight.args
        q, zero = unsaturating(q, zero) if self._foreign else (q, zero)
        return _in_kernel(q, scale, zero)


def _unrounded(x: Any) -> Value:
    """What `x` is a rounding of, or else `x`."""
    is_pair = (
        x.op is dequantize and x.args[0].op is quantize and grid_of(x) and grid_of(x) == grid_of(x.args[0])
    )
    return x.args[0].args[0] if is_pair else x


def _saturated(x: Value, grid: Grid) -> Value:
    low, high = -(2**15) * grid.scale, (2**15 - 1) * grid.scale
    if x.op in _LAYERS:  # before a Clip, onnxruntime would leave it in float
        return T.minimum(T.maximum(x, low), high)
    return x if _grid_behind(x) or x.op in (torch.sigmoid, torch.tanh) else T.clamp(x, low, high)


def _grid_behind(x: Value) -> Grid | None:
    x = x.behind(*vocabulary.VIEWS, *vocabulary.MAX_POOLS, torch.flip)
    if x.op is torch.cat and len(grids := set(map(_grid_behind, x.args[0]))) == 1:
        return grids.pop()
    return _grid_behind(x.args[0]) if x.op is functional.pad and not x.args[3] else _activation_grid(x)


def _activation_grid(x: Any) -> Grid | None:
    """Of floats that are computed, and that stand for integers."""
    if x.op not in (dequantize, fake_quantize_range) or isinstance(x.args[0], Constant):
        return None
    return grid_of(x) if x.op is dequantize else grid_of_range(x)


def _as_given(op: Any, *args: Any, **kwargs: Any) -> Value:
    """A call that is not simplified, folded or shared."""
    return add_node(op, args, kwargs, vocabulary.RULES[op](*args, **kwargs))


def _product(x: Value, columns: Value, bias: Value | None) -> Value:
    y = _as_given(torch.matmul, x, columns)  # not `linear` again
    return y if bias is None else y + bias


def _integer_bias(bias: Value | None, grid: Grid, weight: Value, rounds: bool) -> Value | None:
    """`bias` as int32 on the grid of the layer's sums, if that loses nothing or the source `rounds` it so."""
    scale = weight.args[1] if weight.op is dequantize else None
    if not (isinstance(bias, Constant) and isinstance(scale, Constant)):
        return bias
    if (step := scale.tensor.squeeze() * grid.scale).shape not in ((), bias.shape):
        return bias
    levels = (bias.tensor.double() / step).round()
    is_exact = rounds or torch.allclose(levels.float() * step, bias.tensor, 1e-6, 0)
    if not (is_exact and (levels.abs() < 2**31).all()):
        return bias
    return _in_kernel(Constant(levels.int(), bias.name), literal(step), None)


def _in_kernel(q: Constant, scale: Value, zero: Value | None) -> Value:
    return _as_given(dequantize, _KernelWeight(q.tensor, q.name, Kind.STORED), scale, zero)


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
    layer = x.behind(*vocabulary.VIEWS, *_ACTIVATIONS)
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
