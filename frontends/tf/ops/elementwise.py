"""Arithmetic, comparison, logic, activations and casts."""

from functools import reduce
from typing import Literal

import numpy as np
import torch

from bridge._builder import Constant, F, Kind, T, Value
from bridge._builder.formats import tf_semantics
from bridge._builder.graph.constants import as_stored, literal
from bridge._builder.graph.sizes import product
from bridge._builder.operations.tensors import cast, from_sizes, full
from bridge._builder.recorder.shape_values import items_of
from bridge._errors import Unsupported
from bridge.frontends.registry import Floats, Sizes
from bridge.frontends.tf import protos
from bridge.frontends.tf.graph import Node
from bridge.frontends.tf.ops.table import op

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805

_SAME_NAME = "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Expm1 Floor Log Log1p Neg Reciprocal"
_SAME_NAME += " Relu Rsqrt Sigmoid Sin Sinh Sqrt Tan Tanh IsNan IsInf"
_UNARY = {name: getattr(T, name.lower()) for name in _SAME_NAME.split()}
_UNARY |= {"LogicalNot": T.logical_not, "Invert": T.bitwise_not, "Inv": T.reciprocal, "Rint": T.round}
_UNARY |= {"Round": lambda x: T.round(x) if x.dtype.is_floating_point else x}
_UNARY |= {"Sign": lambda x: T.where(T.isnan(x), x, T.sign(x)) if x.dtype.is_floating_point else T.sign(x)}
_UNARY |= {"Softplus": F.softplus, "Softsign": F.softsign, "Square": lambda x: x * x}
_UNARY |= {"Relu6": lambda x: T.clamp(x, 0, 6), "Elu": lambda x: F.elu(x, 1.0)}
_UNARY |= {"Selu": lambda x: F.elu(x, _SELU_ALPHA) * _SELU_SCALE, "Erfc": lambda x: 1.0 - T.erf(x)}
_UNARY |= {"IsFinite": lambda x: ~(T.isnan(x) | T.isinf(x))}
_UNARY |= {"ZerosLike": lambda x: full(x.shape, 0, x.dtype), "OnesLike": lambda x: full(x.shape, 1, x.dtype)}
_COPIES = "StopGradient PreventGradient Snapshot DeepCopy CheckNumerics CheckNumericsV2 GuaranteeConst"
_UNARY |= dict.fromkeys(_COPIES.split(), lambda x: x)

_BINARY = {"Add": T.add, "AddV2": T.add, "Sub": T.sub, "Atan2": T.atan2}
_BINARY |= {"FloorDiv": lambda a, b: T.floor(a / b) if a.dtype.is_floating_point else a // b}
_BINARY |= {"FloorMod": T.remainder, "Mod": T.fmod, "TruncateMod": T.fmod}
_BINARY |= {"TruncateDiv": lambda a, b: T.div(a, b, rounding_mode="trunc")}
_BINARY |= {"Less": T.lt, "LessEqual": T.le, "Greater": T.gt, "GreaterEqual": T.ge}
_BINARY |= {
    "LogicalAnd": T.logical_and,
    "LogicalOr": T.logical_or,
    "Maximum": T.maximum,
    "Minimum": T.minimum,
}
_BINARY |= {"BitwiseAnd": T.bitwise_and, "BitwiseOr": T.bitwise_or, "BitwiseXor": T.bitwise_xor}
_BINARY |= {"DivNoNan": lambda a, b: T.where(T.eq(b, 0), 0, a / T.where(T.eq(b, 0), 1, b))}
_BINARY |= {"MulNoNan": lambda a, b: T.where(T.eq(b, 0), 0, a * b)}
_BINARY |= {"Xdivy": lambda a, b: T.where(T.eq(a, 0), 0, a / b)}
_BINARY |= {"Xlogy": lambda a, b: T.where(T.eq(a, 0), 0, a * T.log(b))}
_BINARY |= {"Xlog1py": lambda a, b: T.where(T.eq(a, 0), 0, a * T.log1p(b))}

op.add_all(_UNARY, lambda function: lambda x: function(x))
op.add_all(_BINARY, lambda function: lambda a, b: function(a, b))
op.add_all(
    {"Equal": T.eq, "NotEqual": T.ne},
    lambda function: lambda a, b, *, incompatible_shape_error: function(a, b),
)
op.add_all(
    {"LeftShift": T.bitwise_left_shift, "RightShift": T.bitwise_right_shift},
    lambda function: lambda a, b: function(a, T.clamp(b, 0, 8 * b.dtype.itemsize - 1)),
)


@op
def Mul(a: Value, b: Value) -> Value:
    # Outside training, Keras 2's recurrent dropout still multiplies by a mask of ones.
    ones = b.args[0] if b.op is torch.broadcast_to else b
    idle = isinstance(ones, Constant) and ones.kind == Kind.LITERAL and bool((ones.tensor == 1).all())
    return a if idle and a.dims is not None and a.type == b.type else a * b


@op
def AddN(x: Value, *xs: Value) -> Value:
    return reduce(T.add, xs, x)


@op
def AccumulateNV2(x: Value, *xs: Value, _node: Node) -> Value:
    return AddN(x, *xs)


@op
def EnsureShape(x: Value, *, shape: tuple[int | None, ...] | None = None) -> Value:
    return x if shape is None else tf_semantics.ranked(x, len(shape))


@op
def Div(a: Value, b: Value) -> Value:
    return T.div(a, b, rounding_mode=None if a.dtype.is_floating_point or a.dtype.is_complex else "trunc")


op.add("RealDiv", Div)


@op
def SquaredDifference(a: Value, b: Value) -> Value:
    if a.dtype.is_complex:
        raise Unsupported("it is not supported on complex numbers")
    return (a - b) * (a - b)


@op
def Pow(x: Value, y: Value) -> Value:
    powers = items_of(y)
    if x.items is not None and powers is not None and all(p in range(5) for p in powers.flat):
        pairs = np.broadcast(x.items, powers)  # products keep what is known of a shape
        return T.reshape(from_sizes([product([size] * p) for size, p in pairs], x.dtype), pairs.shape)
    return x**y


@op
def Exp(x: Value) -> Value:
    if x.dtype.is_complex:
        radius, angle = T.exp(T.real(x)), T.imag(x)
        return T.complex(radius * T.cos(angle), radius * T.sin(angle))
    return T.exp(x)


@op
def ApproximateEqual(a: Value, b: Value, *, tolerance: float) -> Value:
    return T.abs(a - b) < tolerance


@op
def LeakyRelu(x: Value, *, alpha: float) -> Value:
    return F.leaky_relu(x, alpha)


@op
def ClipByValue(x: Value, low: Value, high: Value) -> Value:
    return T.maximum(T.minimum(x, high), low)


@op
def Cast(x: Value, *, DstT: int, Truncate: Literal[False] = False) -> Value:
    return cast(x, protos.dtype(DstT))


op.add("Select", tf_semantics.select_rows)
op.add("SelectV2", lambda condition, a, b: T.where(condition, a, b))


@op
def Bucketize(x: Value, *, boundaries: Floats) -> Value:
    wide = torch.float64 if x.dtype != torch.float32 else x.dtype
    return T.sum(cast(~(cast(x, wide)[..., None] < literal(boundaries, wide)), torch.int32), [-1])


def _fake_quantized(x: Value, low: Value, high: Value, bits: int, narrow: bool) -> Value:
    """The range is nudged so that zero is one of the levels."""
    first, last = float(narrow), 2.0**bits - 1
    step, per_unit = (high - low) / (last - first), (last - first) / (high - low)
    zero = T.floor(T.clamp(first - low / step, first, last) + 0.5)
    low, high = (first - zero) * step, (last - zero) * step
    return T.floor((ClipByValue(x, low, high) - low) * per_unit + 0.5) * step + low


@op
def FakeQuantWithMinMaxVars(x: Value, low: Value, high: Value, *, num_bits: int, narrow_range: bool) -> Value:
    y = _fake_quantized(x, as_stored(low), as_stored(high), num_bits, narrow_range)
    return T.where(T.eq(low, 0.0) & T.eq(high, 0.0), 0.0, y)


op.add("FakeQuantWithMinMaxVarsPerChannel", FakeQuantWithMinMaxVars)


@op
def FakeQuantWithMinMaxArgs(x: Value, *, min: float, max: float, num_bits: int, narrow_range: bool) -> Value:
    return _fake_quantized(x, literal(min, x.dtype), literal(max, x.dtype), num_bits, narrow_range)


@op
def RandomUniform(shape: Sizes, *, dtype: int) -> Value:
    # With TensorFlow's coarser grid, the floor(1 + u) of a dropout that keeps everything is never 2.
    grid = 1 / torch.finfo(protos.dtype(dtype)).eps
    return T.floor(T.rand_like(full(shape, 0, protos.dtype(dtype))) * grid) / grid


@op
def RandomStandardNormal(shape: Sizes, *, dtype: int) -> Value:
    return T.randn_like(full(shape, 0, protos.dtype(dtype)))
