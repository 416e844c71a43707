"""Convolutions, pools and resizing with their channels last, for the back ends whose kernels want that.

Before: `conv(relu(conv(x)))`. After: `permute(channels_last(relu(channels_last(permute(x), conv)), conv))`.
"""

from collections import Counter
from typing import Any

import torch
from torch.nn import functional

from bridge._builder import vocabulary
from bridge._builder.graph.nodes import Block, Constant, Node, Type, Value
from bridge._builder.lowering.table import decomposed
from bridge._builder.operations import windows
from bridge._builder.operations.indexing import chunk
from bridge._builder.operations.tensors import along, move_axis
from bridge._builder.programs.layout import cancel_transposes
from bridge._builder.programs.program import Program, Rewriter, rewrite
from bridge._builder.recorder.record import T, call
from bridge._builder.vocabulary import AVERAGE_POOLS, CONVS, MAX_POOLS, TRANSPOSED_CONVS
from bridge._builder.vocabulary.rules import Ints, types
from bridge._errors import BridgeError, Unsupported
from bridge._runtime import int8
from bridge._runtime.fixed_point import fixed_point, ops
from bridge._runtime.fixed_point.kernel import parsed

LAYERS = (*CONVS, *TRANSPOSED_CONVS, *MAX_POOLS, *AVERAGE_POOLS, functional.interpolate)


def channels_last(x: torch.Tensor, op: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    """A call that only this pass records."""
    return op(x.movedim(-1, 1), *args, **kwargs).movedim(1, -1)


@types(channels_last)
def _channels_last_type(x: Value, op: Any, *args: Any, **kwargs: Any) -> Type:
    first = Value(Type(x.dtype, [x.shape[0], x.shape[-1], *x.shape[1:-1]]))
    dtype, (batch, channels, *sizes) = vocabulary.RULES[op](first, *args, **kwargs)
    return Type(dtype, [batch, *sizes, channels])


def fixed_point_last(operands: Any, *rest: Any) -> torch.Tensor:
    """Likewise, for an integer op on an image."""
    return fixed_point([operands[0].movedim(-1, 1), *operands[1:]], *rest).movedim(1, -1)


@types(fixed_point_last)
def _fixed_point_last_type(operands: Any, *rest: Any) -> Type:
    dtype, dims = vocabulary.RULES[fixed_point]([move_axis(operands[0], -1, 1), *operands[1:]], *rest)
    return Type(dtype, [dims[0], *dims[2:], dims[1]])


def is_plain(node: Node) -> bool:
    """Whether one of `LAYERS` has only the options that such kernels commonly take."""
    if node.op in TRANSPOSED_CONVS:
        return windows.is_plain_transposed(*node.args[4:])
    if node.op is functional.interpolate:
        return node.kwargs["mode"] in ("nearest", "linear", "bilinear")
    if node.op in AVERAGE_POOLS:
        return not any(node.args[-1])  # its padding
    return node.op in CONVS or set(node.args[-1]) == {1}  # a max pool's dilation


def with_channels_last(program: Program) -> Program:
    blocks = [program.body]
    for node in program.body.walk():
        blocks += [arg for arg in node.args if isinstance(arg, Block)]
    readers = Counter(x for block in blocks for node in block.nodes for x in node.inputs)
    readers.update(x for block in blocks for x in block.results)

    def rule(rewriter: Rewriter, node: Node) -> Value | None:
        try:
            if node.op is functional.batch_norm:
                return _batch_norm(readers[node.args[0]] == 1, *rewriter.new(node.args), **node.kwargs)
            if node.op in REWRITES:
                return REWRITES[node.op](node.op, *rewriter.new(node.args), **node.kwargs)
        except Unsupported as error:
            raise BridgeError(f"cannot lower {node.op_name} at {node.label!r}: {error}") from error
        return None

    return cancel_transposes(rewrite(program, rule))


def _last(op: Any, x: Value, *args: Any, **kwargs: Any) -> Value:
    return move_axis(call(channels_last, move_axis(x, 1, -1), op, *args, **kwargs), -1, 1)


def _fixed_point(op: Any, operands: Any, *rest: Any) -> Value | None:
    if parsed(rest[-1]).name not in ops.IMAGES:
        return None
    return move_axis(call(fixed_point_last, [move_axis(operands[0], 1, -1), *operands[1:]], *rest), -1, 1)


def _rounding(op: Any, x: Value, dims: Ints) -> Value | None:
    whole_items = x.ndim > 2 and sorted(axis % x.ndim for axis in dims) == list(range(1, x.ndim))
    return move_axis(call(op, move_axis(x, 1, -1), dims), -1, 1) if whole_items else None


def _batch_norm(
    alone: bool, x: Value, mean: Value, var: Value, weight: Value, bias: Value, eps: float
) -> Value:
    """It goes into the weights of a convolution whose result it `alone` reads."""
    scale = weight / T.sqrt(var + eps)
    layer = x.args[0] if x.op is torch.permute else x
    if alone and layer.op is channels_last and layer.args[1] in CONVS and x is move_axis(layer, -1, 1):
        source, op, filters, offset, *rest = layer.args
        if isinstance(filters, Constant):
            offset = (-mean if offset is None else offset - mean) * scale + bias
            filters = filters * along(scale, 0, x.ndim)
            return move_axis(call(channels_last, source, op, filters, offset, *rest), -1, 1)
    return decomposed(functional.batch_norm, x, mean, var, weight, bias, eps=eps)


def _conv(op: Any, x: Value, weight: Value, bias: Value | None, *geometry: Any) -> Value:
    *window, groups = geometry
    if x.ndim < 5 or groups == 1:
        return _last(op, x, weight, bias, *geometry)
    parts = zip(chunk(x, 1, groups), chunk(weight, 0, groups), strict=True)  # such kernels take no groups
    y = T.cat([_last(op, part, filters, None, *window, 1) for part, filters in parts], 1)
    return y if bias is None else y + along(bias, 1, x.ndim)


def _transposed_conv(op: Any, x: Value, weight: Value, bias: Value | None, *geometry: Any) -> Value:
    stride, padding, extra, groups, dilation = geometry
    y = _last(op, x, weight, bias, stride, [0] * len(stride), [0] * len(stride), groups, dilation)
    return windows.pad(y, [(-p, e - p) for p, e in zip(padding, extra, strict=True)])


# rewrite(op, *args, **kwargs) records the call with its channels last.
REWRITES: dict[Any, Any] = {
    **dict.fromkeys(LAYERS, _last),
    **dict.fromkeys((int8.round_rows, int8.round_rows_asymmetric), _rounding),
    fixed_point: _fixed_point,
    **dict.fromkeys(CONVS, _conv),
    **dict.fromkeys(TRANSPOSED_CONVS, _transposed_conv),
}
