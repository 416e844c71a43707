"""Quantised ops, ONNX's own and those that onnxruntime's quantiser writes. Integer sums are exact."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from onnx import TensorProto

from bridge._builder import Constant, F, Kind, T, Value, call
from bridge._builder.formats.onnx_types import FLOAT8_DTYPES, NARROW_TYPES
from bridge._builder.graph.constants import as_stored, as_weight, is_zero, literal
from bridge._builder.graph.sizes import axis_of
from bridge._builder.operations import windows
from bridge._builder.operations.indexing import gather
from bridge._builder.operations.quantization import dequantize, levels_of
from bridge._builder.operations.tensors import along, cast, move_axis
from bridge._errors import Invalid, Unsupported
from bridge._runtime import integer, quantization
from bridge.frontends.onnx import protos
from bridge.frontends.onnx.ops.casts import Cast, code_of
from bridge.frontends.onnx.ops.layers import AutoPad, delegated, geometry
from bridge.frontends.onnx.ops.table import op, op_in, widened
from bridge.frontends.onnx.values import Narrow, plain
from bridge.frontends.registry import Ints

microsoft = op_in("com.microsoft")


def _spread(parameter: Value | Narrow, x: Value, axis: int, block_size: int) -> Value:
    """A scale or a zero point, shaped to broadcast against `x`."""
    p = as_stored(plain(parameter))
    if p.static_numel == 1:
        return T.reshape(p, [])
    if not block_size:
        return along(p, axis, x.ndim)
    return gather(p, axis, T.arange(x.shape[axis_of(axis, x.ndim)]) // block_size)


def _matters(zero: Value | Narrow | None) -> bool:
    return zero is not None and not (isinstance(z := plain(zero), Constant) and not z.tensor.float().any())


@op
@microsoft
def DequantizeLinear(
    x: Value | Narrow,
    scale: Value | Narrow,
    zero: Value | Narrow | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    values = plain(x)
    factor = _spread(scale, values, axis, block_size)
    dtype = protos.dtype(output_dtype) if output_dtype else factor.dtype
    if factor.dtype != dtype or values.dtype.itemsize > 1:  # half precision holds 8-bit integers only
        factor = cast(factor, torch.float32)
    offset = _spread(zero, values, axis, block_size) if zero is not None and _matters(zero) else None
    return cast(dequantize(values, factor, offset), dtype)


@op
@microsoft
def QuantizeLinear(
    x: Value,
    scale: Value | Narrow,
    zero: Value | Narrow | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value | Narrow:
    code = output_dtype or (TensorProto.UINT8 if zero is None else code_of(zero))
    factor = _spread(scale, x, axis, block_size)
    dtype = protos.dtype(precision) if precision else factor.dtype
    x, factor, holder = cast(x, dtype), cast(factor, dtype), protos.holder(code)
    offset = _spread(zero, x, axis, block_size) if zero is not None and _matters(zero) else None
    if holder.is_floating_point and not (saturate and code in FLOAT8_DTYPES):
        y = widened(x / factor)
        return Cast(y if offset is None else y + cast(offset, y.dtype), to=code, saturate=saturate)
    levels = levels_of(holder) if holder.is_floating_point else TensorProto.DataType.Name(code).lower()
    y = call(quantization.quantize, x, factor, offset, levels)
    return Narrow(y, code) if code in NARROW_TYPES else y


@op
def DynamicQuantizeLinear(x: Value) -> tuple[Value, Value, Value]:
    return call(integer.dynamic_quantize, x)


def _zero_of(x: Value, zero: Value | None) -> Value:
    if zero is None or is_zero(zero):
        return literal(0, x.dtype)
    return T.reshape(as_stored(zero), []) if zero.static_numel == 1 else zero


def _per_row(parameter: Value) -> Value:
    return parameter[:, None] if parameter.ndim == 1 and parameter.static_numel != 1 else parameter


@op
def MatMulInteger(a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None) -> Value:
    return call(integer.integer_matmul, a, b, _per_row(_zero_of(a, a_zero)), _zero_of(b, b_zero))


@op
def ConvInteger(
    x: Value,
    w: Value,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    """For 1 to 3 spatial axes."""
    if w.ndim not in (3, 4, 5):
        raise Unsupported(f"torch has it for 1 to 3 spatial axes, not {w.ndim - 2}")
    strides, padding, dilations = geometry(x, w.shape[2:], strides, dilations, pads, auto_pad)
    zeros = T.reshape(_zero_of(x, x_zero), []), _zero_of(w, w_zero)
    if (even := windows.even_pads(padding)) is None:
        grid = literal(1.0), zeros[0]
        padded = windows.pad(call(quantization.dequantize, x, *grid), padding)
        x, even = call(quantization.quantize, padded, *grid, levels_of(x.dtype)), [0] * len(padding)
    return call(integer.integer_conv, x, w, *zeros, strides, even, dilations, group)


def _scale(scale: Value) -> Value:
    as_stored(scale)
    return widened(T.reshape(scale, []) if scale.static_numel == 1 else scale)


def _requantized(sums: Value, x_scale: Value, scale: Value, y_scale: Value, y_zero: Value) -> Value:
    """`scale` is that of the sums."""
    units = [
        x.tensor.item() if isinstance(x, Constant) and x.static_numel == 1 else 1.0
        for x in (x_scale, y_scale)
    ]
    zero = _zero_of(y_zero, y_zero) if _matters(y_zero) else None
    return call(
        quantization.requantize, sums, scale / _scale(y_scale), zero, levels_of(y_zero.dtype), units=units
    )


@op
def QLinearMatMul(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    y_scale: Value,
    y_zero: Value,
) -> Value:
    """For 8-bit integers, with one scale for the result."""
    if y_scale.static_numel != 1:
        raise Unsupported("its result must have one scale")
    scale = _per_row(_scale(a_scale)) * _scale(b_scale)
    return _requantized(MatMulInteger(a, b, a_zero, b_zero), a_scale, scale, y_scale, y_zero)


@op
def QLinearConv(
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    y_scale: Value,
    y_zero: Value,
    bias: Value | None = None,
    **window: Any,
) -> Value:
    """For 1 to 3 spatial axes."""
    sums = delegated("ConvInteger", [x, w, x_zero, w_zero], window)
    sums = sums if bias is None else sums + along(as_stored(bias), 1, x.ndim)
    return _requantized(sums, x_scale, along(_scale(x_scale) * _scale(w_scale), 1, x.ndim), y_scale, y_zero)


@microsoft
def QGemm(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    c: Value | None = None,
    y_scale: Value | None = None,
    y_zero: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    a, b = (T.permute(x, [1, 0]) if flipped else x for x, flipped in ((a, transA), (b, transB)))
    sums, scale = MatMulInteger(a, b, a_zero, b_zero), _scale(a_scale) * alpha * _scale(b_scale)
    sums = sums if c is None else sums + as_stored(c)
    if y_scale is None or y_zero is None:
        return cast(sums, torch.float32) * scale
    return _requantized(sums, a_scale, scale, y_scale, y_zero)


@microsoft
def MatMulIntegerToFloat(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    y = cast(MatMulInteger(a, b, a_zero, b_zero), torch.float32) * (
        widened(as_stored(a_scale)) * _scale(b_scale)
    )
    y = cast(y, b_scale.dtype)
    return y if bias is None else y + as_weight(bias)


@microsoft
def DynamicQuantizeMatMul(
    a: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value | None = None,
    bias: Value | None = None,
    *,
    _compute: str,
) -> Value:
    if _compute == "int8":
        rounded, a_scale, a_zero = DynamicQuantizeLinear(a)
        return MatMulIntegerToFloat(rounded, b, a_scale, b_scale, a_zero, b_zero, bias)
    y = a @ dequantize(b, _scale(b_scale), b_zero if _matters(b_zero) else None)
    return y if bias is None else y + as_weight(bias)


def _unpacked(packed: Value, rows: int, bits: int, offset: int) -> Constant:
    """Each row's codes, low bits first, less `offset`."""
    if not isinstance(packed, Constant):
        raise Unsupported("its packed weights must be constants")
    if packed.dtype != torch.uint8 or packed.tensor.numel() % rows:
        raise Invalid(f"{packed} is not {rows} rows of bytes")
    codes = packed.tensor.reshape(rows, -1, 1) >> torch.arange(0, 8, bits, dtype=torch.uint8)
    return Constant(
        codes.bitwise_and_(2**bits - 1).sub_(offset).view(torch.int8).flatten(1), packed.name, Kind.STORED
    )


@microsoft
def MatMulNBits(
    a: Value,
    b: Value,
    scales: Value,
    zeros: Value | None = None,
    g_idx: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: Literal[2, 4, 8] = 4,
    accuracy_level: int = 0,
    weight_prepacked: Literal[0] = 0,
) -> Value:
    """Constant weights, and no `g_idx`. Activations stay floats at every `accuracy_level`."""
    if g_idx is not None:
        raise Unsupported("g_idx is not supported")
    if min(K, N, block_size) < 1:
        raise Invalid("K, N and block_size must be positive")
    blocks, middle = -(-K // block_size), 2 ** (bits - 1)
    if zeros is not None and zeros.dtype == torch.uint8:
        zeros = _unpacked(zeros, N, bits, middle)[:, :blocks]
    elif zeros is not None:
        zeros = as_stored(zeros) - middle
    weight = dequantize(
        T.reshape(_unpacked(b, N, bits, middle), [N, blocks, block_size]),
        T.reshape(as_stored(scales), [N, blocks, 1]),
        None if zeros is None else T.reshape(zeros, [N, blocks, 1]),
    )
    return F.linear(a, T.reshape(weight, [N, blocks * block_size])[:, :K], as_weight(bias))


# onnxruntime's QLinear ops dequantise, apply the float op, and quantise again.


def _quantized(y: Value, scale: Value, zero: Value | None, like: Value) -> Value:
    return plain(QuantizeLinear(y, scale, zero, output_dtype=code_of(like)))


def _unary(name: str) -> Callable[..., Value]:
    def run(
        x: Value,
        x_scale: Value,
        x_zero: Value | None = None,
        y_scale: Any = None,
        y_zero: Value | None = None,
        *,
        channels_last: int = 0,
        opset: int = 13,
        **attributes: Any,
    ) -> Value:
        if y_scale is None:
            raise Invalid("its input 'y_scale' is missing")
        floats = DequantizeLinear(x, x_scale, x_zero)
        attributes = {"axis": -1} | attributes if name == "Softmax" else attributes
        y = delegated(name, [move_axis(floats, -1, 1) if channels_last else floats], attributes, opset)
        return _quantized(move_axis(y, 1, -1) if channels_last else y, y_scale, y_zero, x)

    return run


def _binary(function: Callable[[Value, Value], Value]) -> Callable[..., Value]:
    def run(
        a: Value,
        a_scale: Value,
        a_zero: Value,
        b: Value,
        b_scale: Value,
        b_zero: Value,
        y_scale: Value,
        y_zero: Value | None = None,
    ) -> Value:
        y = function(DequantizeLinear(a, a_scale, a_zero), DequantizeLinear(b, b_scale, b_zero))
        return _quantized(y, y_scale, y_zero, a)

    return run


for _name in ("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid", "Softmax"):
    op.add(f"QLinear{_name}", _unary(_name), "com.microsoft")
op.add("QLinearAdd", _binary(T.add), "com.microsoft")
op.add("QLinearMul", _binary(T.mul), "com.microsoft")


@microsoft
def QLinearWhere(condition: Value, *operands: Value) -> Value:
    if len(operands) != 8:
        raise Invalid(f"it needs 9 inputs, and has {len(operands) + 1}")
    return _binary(lambda a, b: T.where(condition, a, b))(*operands)


@microsoft
def QLinearConcat(y_scale: Value, y_zero: Value, *triples: Value, axis: int) -> Value:
    if not triples or len(triples) % 3:
        raise Invalid("it needs a tensor, a scale and a zero point for each part")
    parts = list(map(DequantizeLinear, triples[::3], triples[1::3], triples[2::3]))
    return _quantized(T.cat(parts, axis), y_scale, y_zero, y_zero)
