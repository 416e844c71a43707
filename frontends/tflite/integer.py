"""The exact form of an integer operator. It comes after the float form, which checks the operands."""

from typing import Any

import torch
from torch.nn import functional

from bridge._builder import T, Value
from bridge._builder.graph.sizes import axis_of
from bridge._builder.operations.fixed_point import record
from bridge._builder.operations.tensors import move_axis, to_sizes
from bridge._runtime.fixed_point import ops, tables
from bridge._runtime.fixed_point.kernel import Kernel
from bridge.frontends.tflite.operands import LAYERS, Operands, recorded
from bridge.frontends.tflite.ops.layers import FILTER_ORDERS, as_rows

_IGNORED = ("asymmetric_quantize_inputs", "quantized_bias_type", "depth_multiplier", "keep_num_dims", "adj_x")


def exact(name: str, operands: Operands, options: dict[str, Any], activation: str, y: Any) -> Value | None:
    """What replaces `y`, the float form's result. None if that is exact already, or is no integer op."""
    if (name not in ops.FORMS and name not in tables.FLOATS) or name in ("CONCATENATION", "SVDF"):
        return None
    values, sizes = operands.values, ()
    wanted = LAYERS.get(name, range(1 + (name in ops.BINARY or name == "BATCH_MATMUL")))
    positions = [i for i in wanted if i < len(values) and values[i] is not None]
    floats, grids = [values[i] for i in positions], [operands.grid(i) for i in positions]
    if not all(grids) or (operands.output is None and y.dtype != torch.bool):
        return None
    if name == "QUANTIZE" and grids[0] == operands.output:
        return None
    given, options = options, {key: value for key, value in options.items() if key not in _IGNORED}
    if name in FILTER_ORDERS:
        floats[1], options = T.permute(floats[1], FILTER_ORDERS[name]), {"padding": 0} | options
        sizes = y.shape[1:3] if name == "TRANSPOSE_CONV" else ()
    elif name == "FULLY_CONNECTED":
        floats[0] = floats[0] if given.get("keep_num_dims") else as_rows(*floats[:2])
        floats[2:] = [T.reshape(bias, [-1]) for bias in floats[2:]]
    elif name == "BATCH_MATMUL":
        floats[0] = move_axis(floats[0], -1, -2) if given.get("adj_x") else floats[0]
        if y.op is functional.linear:  # as its weight is stored
            floats[1], options = y.args[1], {"adj_y": True}
    elif name in ops.REDUCTIONS:
        options["axes"] = sorted(
            {axis_of(int(axis), floats[0].ndim) for axis in to_sizes(values[1]) if floats[0].ndim}
        )
    elif name == "AVERAGE_POOL_2D":
        window = [options.pop("filter_height"), options.pop("filter_width")]
        options = {"padding": 0, "window": window} | options
    elif name == "RESIZE_BILINEAR":
        sizes = y.shape[1:3]
    kernel = Kernel(name, grids, operands.output, options, activation)
    floats[0] = move_axis(floats[0], -1, 1) if name in ops.IMAGES else floats[0]
    y = recorded(kernel, floats, [operands.given[i] for i in positions], sizes)
    return move_axis(y, 1, -1) if name in ops.IMAGES else y


def rescaled_for_joining(operands: Operands) -> list[Value]:
    """Of the concatenations, only that of uint8 moves its parts to the result's grid."""
    grid: Any = operands.output
    return [
        x if (own := operands.grid(i)) in (None, grid) else record(Kernel("CONCATENATION", [own], grid), [x])
        for i, x in enumerate(operands.values)
    ]
