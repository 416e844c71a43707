"""Chooses the integer op of TFLite for a float call whose operands lie on grids."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional

from bridge._builder import vocabulary
from bridge._builder.graph.nodes import Value
from bridge._builder.graph.sizes import pad_pairs
from bridge._builder.operations import recurrent, windows
from bridge._builder.operations.fixed_point import grid_behind, known, record, symmetric_scale
from bridge._builder.operations.quantization import Grid
from bridge._builder.operations.tensors import move_axis
from bridge._builder.recorder.record import T, call
from bridge._errors import Unsupported
from bridge._runtime import precision
from bridge._runtime.fixed_point.arithmetic import single
from bridge._runtime.fixed_point.kernel import CLAMPS, Kernel
from bridge._runtime.fixed_point.layers import SAME, VALID

_UNIT = {torch.int8: Grid(torch.int8, 2**-8, -128), torch.uint8: Grid(torch.uint8, 2**-8, 0)}
_SIGNED = {torch.int8: Grid(torch.int8, 2**-7, 0), torch.uint8: Grid(torch.uint8, 2**-7, 128)}
_WIDE = {torch.int16: Grid(torch.int16, 2**-15, 0)}
# The kernels of these calls have no other grid for their result.
OUTPUT_GRIDS: dict[Any, dict[torch.dtype, Grid]] = {
    torch.sigmoid: _UNIT | _WIDE,
    torch.softmax: _UNIT | _WIDE,
    torch.tanh: _SIGNED | _WIDE,
    torch.log_softmax: {torch.int8: Grid(torch.int8, 2**-4, 127), torch.uint8: Grid(torch.uint8, 2**-4, 255)},
}
OUTPUT_GRIDS[precision.log_softmax] = OUTPUT_GRIDS[torch.log_softmax]
_NAMES: dict[Any, str] = {
    **{
        getattr(torch, name.lower()): name
        for name in ["ABS", "EXP", "LOG", "RSQRT", "SQRT", "TANH", "ADD", "SUB", "MUL", "DIV"]
    },
    torch.sigmoid: "LOGISTIC",
    functional.hardswish: "HARD_SWISH",
    functional.leaky_relu: "LEAKY_RELU",
    functional.elu: "ELU",
    functional.gelu: "GELU",
    precision.gelu: "GELU",
    torch.matmul: "BATCH_MATMUL",
    torch.softmax: "SOFTMAX",
    torch.log_softmax: "LOG_SOFTMAX",
    precision.log_softmax: "LOG_SOFTMAX",
    torch.mean: "MEAN",
    torch.sum: "SUM",
    functional.linear: "FULLY_CONNECTED",
    functional.interpolate: "RESIZE_BILINEAR",
    **dict.fromkeys(vocabulary.CONVS[:2], "CONV_2D"),
    **dict.fromkeys(vocabulary.TRANSPOSED_CONVS[:2], "TRANSPOSE_CONV"),
    **dict.fromkeys(vocabulary.AVERAGE_POOLS[:2], "AVERAGE_POOL_2D"),
}
_WITH_WEIGHTS = ("FULLY_CONNECTED", "CONV_2D", "TRANSPOSE_CONV")
_ACTIVATED = (*_WITH_WEIGHTS, "ADD", "SUB", "MUL", "AVERAGE_POOL_2D")
_ONLY_NARROW = ("ELU", "HARD_SWISH", "LOG_SOFTMAX", "RELU_N1_TO_1", "RELU_0_TO_1")
_Emit = Callable[..., Value]  # from its first operand, and options, to the kernel's result


def rounded(y: Value, grid: Grid) -> Value:
    """`y` on `grid`: by an integer op if one can make it, and otherwise as QUANTIZE rounds a float."""
    grid, activation = _stored(grid), _activation(y)
    if activation in ("RELU", "RELU6", "RELU_N1_TO_1") and _NAMES.get(y.args[0].op) in _ACTIVATED:
        result = _by_a_kernel(y.args[0], grid, activation)
    else:
        result = _by_a_kernel(y, grid, "NONE")
    return grid.dequantize(grid.quantize(y, "away")) if result is None else result


def _stored(grid: Grid) -> Grid:
    return grid._replace(scale=float(single(grid.scale)))


def _activation(y: Value) -> str | None:
    fixed = {torch.relu: (0, None), functional.relu6: (0, 6)}
    bounds = y.args[1:] if y.op is torch.clamp else fixed.get(y.op)
    return next((name for name in CLAMPS if CLAMPS[name] == bounds), None)


def _by_a_kernel(y: Any, grid: Grid, activation: str) -> Value | None:
    if (source := grid_behind(y)) is not None:
        return y if source == grid else record(Kernel("QUANTIZE", [source], grid), [y])
    name = _activation(y) or _NAMES.get(y.op)
    if name is None or (name in _ONLY_NARROW and grid.dtype == torch.int16):
        return None
    x, *others = (arg for arg in y.args if isinstance(arg, Value))
    grids: list[Any] = [grid_behind(x), *map(grid_behind, others)]
    if name in _WITH_WEIGHTS and (grids[1] or symmetric_scale(others[0]) is not None):
        bias = Grid(torch.int64 if grid.dtype == torch.int16 else torch.int32, 0.0, 0)
        grids[1:] = [grids[1] or Grid(torch.int8, 0.0, 0), bias][: len(others)]
    same_dtype = grids[:1] if name in _WITH_WEIGHTS else grids
    if not all(grids) or any(other.dtype != grid.dtype for other in same_dtype):
        return None
    if OUTPUT_GRIDS.get(y.op, {grid.dtype: grid}).get(grid.dtype) != grid:
        return None

    def emit(x: Value, *operands: Value, name: str = name, sizes: Any = (), **options: Any) -> Value:
        all_operands = [x, *operands, *others[len(operands) :]]
        return record(Kernel(name, grids, grid, options, activation), all_operands, sizes)

    if name == "RESIZE_BILINEAR" and y.kwargs["mode"] not in ("linear", "bilinear"):
        return None
    if name in ("AVERAGE_POOL_2D", "RESIZE_BILINEAR") and grids[0] != grid:
        return rounded(rounded(y, grids[0]), grid) if activation == "NONE" else None
    match name, y.args[1:]:
        case "SOFTMAX" | "LOG_SOFTMAX", [axis]:
            options: Any = {"beta": 1.0} if name == "SOFTMAX" else {}
            return move_axis(emit(move_axis(x, axis, -1), **options), -1, axis)
        case "MEAN" | "SUM", [axes, keeps]:
            return emit(x, axes=sorted(axis % x.ndim for axis in axes), keep_dims=keeps)
        case "LEAKY_RELU", [alpha]:
            return emit(x, alpha=float(single(alpha)))
        case "GELU", _:
            return emit(x, approximate=y.kwargs.get("approximate") == "tanh")
        case "ADD" | "SUB", _:
            return emit(x, pot_scale_int16=False)
        case "RESIZE_BILINEAR", [size]:
            aligns: Any = {"align_corners" if y.kwargs["align_corners"] else "half_pixel_centers": True}
            image = emit(x if y.ndim == 4 else x[:, :, None], sizes=[1, *size][-2:], **aligns)
            return image if y.ndim == 4 else image[:, :, 0]
        case "CONV_2D" | "TRANSPOSE_CONV" | "AVERAGE_POOL_2D", _:
            return _over_windows(name, y, emit)
    return None if y.kwargs.get("rounding_mode") or (name == "ELU" and y.args[1] != 1) else emit(x)


def _over_windows(name: str, y: Value, emit: _Emit) -> Value | None:
    """A kernel has two spatial axes, and SAME or no padding."""

    def planar(x: Value) -> Value:
        return T.unsqueeze(x, 2) if y.ndim == 3 else x

    def pair(numbers: Sequence[Any]) -> list[Any]:
        return [1, *numbers][-2:]

    x, *rest = y.args
    options: dict[str, Any]
    if name == "AVERAGE_POOL_2D":
        window, strides, padding = rest
        dilations, operands, options = [1] * len(window), [], {"window": pair(window)}
    else:
        weight, _, strides, padding, *more = rest
        window, operands = weight.shape[2:], [_planar_weight(weight) if y.ndim == 3 else weight]
        dilations, groups = more if name == "CONV_2D" else more[:0:-1]
        options = {"dilations": pair(dilations)}
    pads: Any = [(amount, amount) for amount in padding]
    if name == "TRANSPOSE_CONV":
        if not windows.is_plain_transposed(padding, *more):
            return None
        sizes = [(n - 1) * step + k for n, step, k in zip(x.shape[2:], strides, window, strict=True)]
        options, mode, pads = {"sizes": pair(sizes)}, VALID, []
    else:
        if name == "CONV_2D" and groups > 1 and weight.shape[1] == 1:
            options["name"] = "DEPTHWISE_CONV_2D"
        if name == "CONV_2D" and x.op is functional.pad and x.args[2] == "constant" and not any(padding):
            x, pads = x.args[0], pad_pairs(x, x.args[1])
        same = [(0, 0), (0, 0), *windows.same_pads(x.shape[2:], window, strides, dilations)]
        skips_padding = y.kwargs.get("count_include_pad") is False
        is_same = [(0, 0), (0, 0), *pads][-x.ndim :] == same and (name == "CONV_2D" or skips_padding)
        if skips_padding and any(padding) and not is_same:
            return None
        mode, pads = (SAME, []) if is_same else (VALID, pads)
    result = emit(planar(windows.pad(x, pads)), *operands, strides=pair(strides), padding=mode, **options)
    result = result[:, :, 0] if y.ndim == 3 else result
    crops = zip(padding, more[0], strict=True) if name == "TRANSPOSE_CONV" else ()
    return windows.pad(result, [(-amount, extra - amount) for amount, extra in crops])


def _planar_weight(weight: Value) -> Value:
    """The rounding stays last, where `record` looks for the scales."""

    def planar(x: Any) -> Any:
        return T.unsqueeze(x, 2) if isinstance(x, Value) and x.ndim == 3 else x

    is_rounded = weight.op in vocabulary.QUANTIZATION
    return call(weight.op, *map(planar, weight.args), **weight.kwargs) if is_rounded else planar(weight)


def lstm(
    x: Value,
    name: str = "",
    *,
    h: Grid,
    cell: float,
    hidden: Grid | None = None,
    gate_scales: Sequence[float] = (),
    **arguments: Any,
) -> tuple[Value, ...]:
    """`recurrent.lstm` of one direction, as an integer op whose matrices have one scale for each gate.

    `cell` is the scale of c, `hidden` the grid before a projection, and `gate_scales` those before a norm.
    """
    source, h, gates = grid_behind(x), _stored(h), arguments.get("gates", "ifgo")
    if source is None or source.dtype != h.dtype or math.log2(cell) not in range(-15, -8):
        raise Unsupported(
            "an integer LSTM needs x and h on grids of one type, and c in steps of 2**-15 to -9"
        )
    hidden, c, options = _stored(hidden or h), Grid(torch.int16, cell, 0), dict[str, Any]()
    counts = {"w_ih": len(gates), "w_hh": len(gates), "w_proj": 1}
    for field, count in (counts | {"peephole": len(gates) - 1, "norm_gain": len(gates)}).items():
        if arguments.get(field):
            options[field] = _gate_scales(arguments[field][0], count)
    units = (options["norm_gain"], 2**-10) if "norm_gain" in options else (options["w_ih"], source.scale)
    options["bias"] = single([scale * units[1] for scale in units[0]]).tolist()
    if arguments.get("proj_bias"):
        options["proj_bias"] = single([options["w_proj"][0] * hidden.scale]).tolist()
    options |= {"clip": arguments.get("cell_clip", 0), "output_clip": arguments.get("proj_clip", 0)}
    inner = [_stored(Grid(torch.int16, scale, 0)) for scale in [*[2**-12] * 4, *gate_scales][-4:]]
    form, grids = "16x8" if h.dtype == torch.int16 else "8x8_16", [source, h, c, *inner, hidden]
    kernel = Kernel(form, grids, h, options | {"time_major": False})
    arguments["cell_clip"] = min(arguments.get("cell_clip") or math.inf, cell * (2**15 - 1))
    arguments["bias"] = arguments.get("bias") or [T.mul(known(arguments["w_hh"][0])[:, 0], 0.0)]
    results = recurrent.lstm(x, name, **arguments, integers=str(kernel))
    return tuple(grid.dequantize(grid.quantize(y)) for y, grid in zip(results, (h, h, c), strict=True))


def _gate_scales(weight: Value, count: int) -> list[float]:
    """A vector's are those of 16 bits, with room to grow to twice its size in training."""
    if weight.ndim == 1:
        peaks = known(weight).tensor.reshape(count, -1).abs().amax(1)
        return torch.where(peaks > 0, peaks / 2**14, 1.0).float().tolist()
    if (scale := symmetric_scale(weight)) is not None:
        by_gate = known(scale).tensor.float().expand(int(weight.shape[0]), 1).reshape(count, -1)
        if (by_gate == by_gate[:, :1]).all():
            return by_gate[:, 0].tolist()
    raise Unsupported("an integer LSTM's matrices must be int8, with one scale for each gate")
