"""Records `bridge::fixed_point`, and lets its kernels run on values."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bridge._builder import vocabulary
from bridge._builder.graph import scope
from bridge._builder.graph.constants import literal
from bridge._builder.graph.nodes import Constant, Dim, Size, Type, Value, map_nodes, nodes_in
from bridge._builder.operations import control
from bridge._builder.operations.quantization import Grid, grid_of
from bridge._builder.recorder.record import F, T, call
from bridge._builder.vocabulary.rules import float_dtype, types
from bridge._errors import Unsupported
from bridge._runtime import integer, quantization
from bridge._runtime.fixed_point import fixed_point, generic, ops
from bridge._runtime.fixed_point.kernel import Kernel, Operand, operands_of, parsed

_MOVES = (*vocabulary.VIEWS, torch.flip, torch.cat, torch.stack)
_PICKING = (*_MOVES, *vocabulary.MAX_POOLS, torch.amax, torch.amin, torch.tile)
_OUTPUT_AXES = {"FULLY_CONNECTED": 0, "CONV_2D": 0, "DEPTHWISE_CONV_2D": 0, "TRANSPOSE_CONV": 1}


@types(fixed_point)
def _type(operands: Sequence[Value], weight_scale: Value | None, sizes: Sequence[Dim], kernel: str) -> Type:
    float_dtype(*operands)
    known = {*sizes, *(dim for x in operands for dim in x.dims or ())}
    with scope.program_scope():  # which is thrown away
        dtype, dims = ops.in_floats(parsed(kernel), operands, sizes).type
    return Type(dtype, dims and [dim if isinstance(dim, int) or dim in known else None for dim in dims])


def record(kernel: Kernel, operands: Sequence[Value], sizes: Sequence[Dim] = ()) -> Value:
    """A weight that is stored or rounded about zero brings its own scales, whatever its grid says."""
    scale, grids = None, list(kernel.inputs)
    if kernel.name in _OUTPUT_AXES and (scale := symmetric_scale(weight := operands[1])) is not None:
        by_output = [
            size if axis == _OUTPUT_AXES[kernel.name] else 1 for axis, size in enumerate(weight.shape)
        ]
        if scale.static_numel != 1 and list(scale.shape) != by_output:
            raise Unsupported("its weight's scales do not follow its output channels")
        grids[1] = grids[1]._replace(scale=0.0)
    return call(fixed_point, operands, scale, sizes, str(kernel._replace(inputs=grids)))


def symmetric_scale(weight: Value) -> Value | None:
    is_rounded = weight.op in (quantization.dequantize, quantization.fake_quantize)
    is_stored = is_rounded and all(isinstance(part, Constant) for part in weight.args[:2])
    return weight.args[1] if is_stored and weight.args[2] is None else None


def grid_behind(x: Value) -> Grid | None:
    """The grid on which all of `x` is known to lie."""
    if x.op is fixed_point:
        return (grid := parsed(x.args[3]).output) and Grid(*grid)
    pads_zeros = x.op is functional.pad and not x.args[3]
    if (pads_zeros or x.op in _PICKING) and all(isinstance(part, Value) for part in nodes_in(x.args[0])):
        first, *others = (grid_behind(part) for part in nodes_in(x.args[0]) if isinstance(part, Value))
        return first if all(grid == first for grid in others) else None
    return grid_of(x) if x.op is not quantization.quantize else None


def known(x: Any) -> Any:
    """A literal, which calls fold, in place of a weight, its rounding and the moves after that."""

    def contents(node: Any) -> Tensor:
        if isinstance(node, Constant):
            return node.tensor
        if node.op not in (*_MOVES, *vocabulary.QUANTIZATION, *vocabulary.CASTS, torch.detach):
            raise LookupError
        return node.op(*map_nodes(node.args, contents), **node.kwargs)

    try:
        return Constant(contents(x)) if isinstance(x, Value) else x
    except LookupError:
        return x


def integer_operands(operands: Sequence[Value], weight_scale: Value | None, kernel: Kernel) -> list[Operand]:
    if not isinstance(weight_scale, Constant | None):
        raise Unsupported("its weight's scales must be constants")
    floats = list(map(known, operands))
    return operands_of(kernel, floats, None if weight_scale is None else weight_scale.tensor)


@generic.apply.register
def _apply(x: Value, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return call(op, x, *args, **kwargs)


@generic.constant.register
def _constant(like: Value, data: Any) -> Value:
    return literal(data)


@generic.arange.register
def _arange(like: Value, count: Dim) -> Value:
    return T.arange(count)


@generic.scan.register
def _scan(sequence: Value, body: Callable[..., Sequence[Value]], *carried: Value) -> Sequence[Value]:
    return control.scan(lambda *arguments: [*body(*arguments)] * 2, carried, [sequence])


@generic.largest.register
def _largest(x: Value) -> float:
    return generic.largest(x.tensor) if isinstance(x, Constant) else torch.inf


high_half = generic.high_half
types(high_half)(vocabulary.RULES[torch.mul])


@generic.sums.register
def _sums(x: Value, zero: int, op: Any, weight: Value, weight_zero: int, *rest: Any) -> Value:
    """In integer products where a back end may have them, and otherwise in floats that are wide enough."""
    if x.dtype == torch.int16:
        high, low = (
            generic.wide(_sums(generic.cast(part, dtype), offset, op, weight, weight_zero, *rest))
            for part, dtype, offset in ((x >> 8, torch.int8, zero >> 8), (x, torch.uint8, zero % 256))
        )
        return high * 256 + low
    zeros = literal(zero, x.dtype), literal(weight_zero, weight.dtype)
    is_stored = isinstance(weight, Constant) and weight.dtype.itemsize == 1
    if is_stored and op is functional.linear:
        return call(integer.integer_matmul, x, T.permute(weight, [1, 0]), *zeros)
    if is_stored and op is functional.conv2d and rest[-1] == 1:
        return call(integer.integer_conv, x, weight, *zeros, *rest[1:])
    dtype = torch.float32 if _reach(op, weight, weight_zero) * 255 <= 2**24 else torch.float64

    def centred(q: Value, zero: Value) -> Value:
        if q.op is functional.pad and q.args[3] == zero.tensor.item():  # type: ignore[attr-defined]
            return F.pad(centred(q.args[0], zero), q.args[1])
        return call(quantization.dequantize, q, literal(1.0, dtype), zero)

    totals = call(op, *map(centred, (x, weight), zeros), *rest)
    return generic.cast(totals, torch.int32 if dtype == torch.float32 else torch.int64)


def _reach(op: Any, weight: Value, zero: int) -> float:
    """The most that the magnitudes of one result's weights can add up to."""
    if isinstance(weight, Constant) and op is not torch.matmul and weight.static_numel:
        by_output = weight.tensor.transpose(0, int(op is functional.conv_transpose2d))
        return float((by_output.long() - zero).abs().flatten(1).sum(1).max())
    terms = weight.shape[-2:-1] if op is torch.matmul else weight.shape
    if any(isinstance(size, Size) for size in terms):
        return torch.inf
    return torch.Size(map(int, terms)).numel() * 256**weight.dtype.itemsize
