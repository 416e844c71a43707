"""Arithmetic, comparison, logic and casts."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch

from bridge._builder import T, Value
from bridge._builder.formats import tf_semantics as tf
from bridge._builder.graph.constants import literal, number_in
from bridge._builder.operations.quantization import fake_quantize_nudged
from bridge._builder.operations.tensors import cast, reinterpreted
from bridge._errors import Unsupported
from bridge.frontends.registry import Floats
from bridge.frontends.tflite.ops.table import op
from bridge.frontends.tflite.storage import dtype_of

_SAME_NAME = "ABS CEIL COS EXP FLOOR IMAG LOG LOGICAL_NOT NEG REAL ROUND RSQRT SIGN SIN SQRT"
_UNARY = {name: getattr(T, name.lower()) for name in _SAME_NAME.split()}
_UNARY |= {"COMPLEX_ABS": T.abs, "SQUARE": lambda x: x * x}
# Every op's operands are dequantised and densified, and its results quantised, as the file declares them.
_UNARY |= {"QUANTIZE": lambda x: x, "DENSIFY": lambda x: x}
_SAME_NAME = "ATAN2 BITWISE_XOR LOGICAL_AND LOGICAL_OR MAXIMUM MINIMUM POW"
_BINARY = {name: getattr(T, name.lower()) for name in _SAME_NAME.split()}
_BINARY |= {"EQUAL": T.eq, "NOT_EQUAL": T.ne, "LESS": T.lt, "LESS_EQUAL": T.le}
_BINARY |= {"GREATER": T.gt, "GREATER_EQUAL": T.ge, "FLOOR_MOD": T.remainder}
_BINARY |= {"SQUARED_DIFFERENCE": lambda a, b: (a - b) * (a - b)}

op.add_all(_UNARY, lambda function: lambda x: function(x))
op.add_all(_BINARY, lambda function: lambda a, b: function(a, b))
op.add_all(
    {"ADD": T.add, "SUB": T.sub}, lambda function: lambda a, b, *, pot_scale_int16=True: function(a, b)
)
op.add("ADD_N", lambda x, *xs: reduce(T.add, xs, x))
op.add("SELECT", lambda condition, a, b: tf.select_rows(condition, a, b))
op.add("SELECT_V2", lambda condition, a, b: T.where(condition, a, b))


@op
def MUL(a: Value, b: Value) -> Value:
    # Outside training, Keras 2's recurrent dropout still multiplies by a mask of ones.
    is_idle = b.op is torch.broadcast_to and number_in(b.args[0]) == 1 and a.type == b.type
    return a if is_idle else T.mul(a, b)


@op
def DIV(a: Value, b: Value) -> Value:
    return T.div(a, b, rounding_mode=None if a.dtype.is_floating_point else "trunc")


@op
def FLOOR_DIV(a: Value, b: Value) -> Value:
    return T.floor(a / b) if a.dtype.is_floating_point else a // b


@op
def RIGHT_SHIFT(a: Value, b: Value) -> Value:
    return T.bitwise_right_shift(a, T.minimum(T.maximum(b, 0), 8 * a.dtype.itemsize - 1))


@op
def CAST(x: Value, *, in_data_type: int = 0, out_data_type: int = 0, _outputs: Sequence[Any]) -> Value:
    return cast(x, dtype_of(_outputs[0]))


@op
def BITCAST(x: Value, *, _outputs: Sequence[Any]) -> Value:
    """Between types of one width."""
    return reinterpreted(x, dtype_of(_outputs[0]))


@op
def DEQUANTIZE(x: Value) -> Value:
    if not x.dtype.is_floating_point:
        raise Unsupported("its input has no scale")
    return cast(x, torch.float32)


@op
def FAKE_QUANT(x: Value, *, min: float = 0, max: float = 0, num_bits: int = 0) -> Value:
    """Without `narrow_range`."""
    ends = literal(min, x.dtype), literal(max, x.dtype)
    return fake_quantize_nudged(x, *ends, np.clip(num_bits, 1, 16).item(), False, "shifted product")


@op
def BUCKETIZE(x: Value, *, boundaries: Floats = ()) -> Value:
    wide = torch.float32 if x.dtype == torch.float32 else torch.float64
    passed = cast(x, wide)[..., None] >= literal(list(boundaries), wide)
    return cast(T.sum(cast(passed, torch.int64), [-1]), torch.int32)
