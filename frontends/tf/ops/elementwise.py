"""Arithmetic, comparison, logic, activations and casts."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any, Literal

import numpy as np
import torch

from bridge._builder import Constant, F, Kind, T, Value, call
from bridge._builder.formats import tf_semantics
from bridge._builder.graph.constants import literal, number_in
from bridge._builder.graph.sizes import product
from bridge._builder.operations.gradients import may_have_gradient, stop_gradient, with_slopes
from bridge._builder.operations.indexing import require_all
from bridge._builder.operations.tensors import as_value, cast, from_sizes, full
from bridge._builder.recorder.record import rerouted
from bridge._builder.recorder.shape_values import items_of
from bridge._errors import Invalid
from bridge._runtime import gradients
from bridge.frontends.registry import Floats
from bridge.frontends.tf import protos
from bridge.frontends.tf.graph import Node
from bridge.frontends.tf.ops.signals import not_complex
from bridge.frontends.tf.ops.table import op

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805

_SAME_NAME = "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Erfc Expm1 Floor Log Log1p Neg"
_SAME_NAME += " Exp Relu Sigmoid Sin Sinh Tan Tanh IsNan IsInf"
_UNARY = {name: getattr(T, name.lower()) for name in _SAME_NAME.split()}
_UNARY |= {"LogicalNot": T.logical_not, "Invert": T.bitwise_not, "Rint": T.round}
_UNARY |= {"Round": lambda x: T.round(x) if x.dtype.is_floating_point else x}
_UNARY |= {"Softplus": F.softplus, "Softsign": F.softsign, "Square": lambda x: x * x}
_UNARY |= {"Relu6": lambda x: F.relu6(x) if x.dtype.is_floating_point else T.clamp(x, 0, 6)}
_UNARY |= {
    "Elu": lambda x: F.elu(x, 1.0),
    "Selu": lambda x: call(gradients.elu, x, _SELU_ALPHA) * _SELU_SCALE,
}
_UNARY |= {"IsFinite": lambda x: ~(T.isnan(x) | T.isinf(x))}
_UNARY |= {"ZerosLike": lambda x: full(x.shape, 0, x.dtype), "OnesLike": lambda x: full(x.shape, 1, x.dtype)}
_UNARY |= dict.fromkeys(("Snapshot", "DeepCopy", "GuaranteeConst"), lambda x: x)
_UNARY |= {"StopGradient": stop_gradient}

_BINARY = {"Add": T.add, "AddV2": T.add, "Sub": T.sub, "Atan2": T.atan2}
_BINARY |= {"FloorDiv": lambda a, b: T.floor(a / b) if a.dtype.is_floating_point else a // b}
_BINARY |= {"FloorMod": T.remainder, "Mod": T.fmod, "TruncateMod": T.fmod}
_BINARY |= {"TruncateDiv": lambda a, b: T.div(a, b, rounding_mode="trunc")}
_BINARY |= {"Less": T.lt, "LessEqual": T.le, "Greater": T.gt, "GreaterEqual": T.ge}
_BINARY |= {"LogicalAnd": T.logical_and, "LogicalOr": T.logical_or}
_BINARY |= {"BitwiseAnd": T.bitwise_and, "BitwiseOr": T.bitwise_or, "BitwiseXor": T.bitwise_xor}
_BINARY |= {"DivNoNan": lambda a, b: T.where(T.eq(b, 0), 0, a / T.where(T.eq(b, 0), 1, b))}

op.add_all(_UNARY, lambda function: lambda x: function(x))
op.add_all(_BINARY, lambda function: lambda a, b: function(a, b))
op.add_all(
    {"LeftShift": T.bitwise_left_shift, "RightShift": T.bitwise_right_shift},
    lambda function: lambda a, b: function(a, T.minimum(T.maximum(b, 0), 8 * b.dtype.itemsize - 1)),
)


@op.also("NotEqual")
def Equal(a: Value, b: Value, *, _node: Node) -> Value:
    """Dynamic sizes that do not broadcast stop the call, whatever `incompatible_shape_error` says."""
    try:
        return T.eq(a, b) if _node.op == "Equal" else T.ne(a, b)
    except Invalid:
        if _node.attr("incompatible_shape_error") or a.dtype != b.dtype:
            raise
        return literal(_node.op != "Equal")


@op
def Sign(x: Value) -> Value:
    y = T.sign(not_complex(x))
    return T.where(T.isnan(x), stop_gradient(x), y) if x.dtype.is_floating_point else y


@op
def PreventGradient(x: Value, *, _node: Node) -> Value:
    message = f"no gradient can pass {_node.name!r}: the source prevents it, saying {_node.attr('message')!r}"
    return rerouted(gradients.refuse, x, [x], message) if may_have_gradient(x) else x


def _steep_at_zero(functions: tuple[Any, Any]) -> Callable[[Value], Value]:
    plain, guarded = functions

    def run(x: Value) -> Value:
        shifts = x.args if x.op in (torch.add, torch.clamp_min) else ()
        may_be_zero = _is_trained_float(x) and not any((number_in(y) or 0) > 0 for y in shifts)
        return call(guarded if may_be_zero else plain, x)

    return run


_STEEP = {"Sqrt": (torch.sqrt, gradients.sqrt), "Rsqrt": (torch.rsqrt, gradients.rsqrt)}
_STEEP |= dict.fromkeys(("Reciprocal", "Inv"), (torch.reciprocal, gradients.reciprocal))
op.add_all(_STEEP, _steep_at_zero)


def _is_trained_float(x: Value) -> bool:
    return x.dtype.is_floating_point and may_have_gradient(x)


@op
def Maximum(a: Value, b: Value) -> Value:
    return T.clamp_min(a, b) if _is_trained_float(a) or _is_trained_float(b) else T.maximum(a, b)


@op
def Minimum(a: Value, b: Value) -> Value:
    return T.clamp_max(a, b) if _is_trained_float(a) or _is_trained_float(b) else T.minimum(a, b)


def _sloped(y: Value, *slopes: tuple[Value, Value]) -> Value:
    return with_slopes(y, *slopes) if y.dtype.is_floating_point else y


@op
def MulNoNan(a: Value, b: Value) -> Value:
    return _sloped(T.where(T.eq(b, 0), 0, a * b), (a, b), (b, a))


@op
def Xdivy(a: Value, b: Value) -> Value:
    return T.where(T.eq(a, 0), 0, a / T.where(T.eq(a, 0), 1, b))


@op
def Xlogy(a: Value, b: Value) -> Value:
    return _sloped(T.where(T.eq(a, 0), 0, a * T.log(b)), (a, T.log(b)), (b, Xdivy(a, b)))


@op
def Xlog1py(a: Value, b: Value) -> Value:
    return _sloped(T.where(T.eq(a, 0), 0, a * T.log1p(b)), (a, T.log1p(b)), (b, Xdivy(a, b + 1.0)))


def _gelu_input(half: Value, tail: Value) -> Value | None:
    """x, if these are x / 2 and erfc(-x / sqrt(2)), as `tf.nn.gelu` has them. No format has an erfc."""
    if half.op is not torch.mul or tail.op is not torch.erfc or number_in(half.args[1]) != 0.5:
        return None
    x = half.args[0]
    # The source rounds the factor to float32 first, whatever the type.
    factors = (
        as_value(torch.tensor(math.sqrt(0.5), dtype=dtype), x.dtype) for dtype in (torch.float32, x.dtype)
    )
    return x if any(tail.args[0] == -x * factor for factor in factors) else None


@op
def Mul(a: Value, b: Value) -> Value:
    if (x := _gelu_input(a, b)) is not None:
        return F.gelu(x)
    # Outside training, Keras 2's recurrent dropout still multiplies by a mask of ones.
    ones = b.args[0] if b.op is torch.broadcast_to else b
    idle = isinstance(ones, Constant) and ones.kind == Kind.LITERAL and bool((ones.tensor == 1).all())
    return a if idle and a.dims is not None and a.type == b.type else a * b


@op.also("AccumulateNV2")
def AddN(x: Value, *xs: Value, _node: Node) -> Value:
    return reduce(T.add, xs, x)


@op
def EnsureShape(x: Value, *, shape: tuple[int | None, ...] | None = None) -> Value:
    x = x if shape is None else tf_semantics.ranked(x, len(shape))
    for axis, size in enumerate(shape or ()):
        if size is not None:
            require_all(
                T.eq(as_value(x.shape[axis], torch.int64), size), f"axis {axis} must have size {size}"
            )
    return x


@op.also("RealDiv")
def Div(a: Value, b: Value) -> Value:
    return T.div(a, b, rounding_mode=None if a.dtype.is_floating_point or a.dtype.is_complex else "trunc")


@op
def SquaredDifference(a: Value, b: Value) -> Value:
    return (not_complex(a) - b) * (a - b)


@op
def Pow(x: Value, y: Value) -> Value:
    powers = items_of(y)
    if x.items is not None and powers is not None and all(p in range(5) for p in powers.flat):
        pairs = np.broadcast(x.items, powers)  # products keep what is known of a shape
        return T.reshape(from_sizes([product([size] * p) for size, p in pairs], x.dtype), pairs.shape)
    if not (y.dtype.is_floating_point or y.dtype.is_complex):
        require_all(y >= 0, "an integer cannot have a negative power")
    elif _is_trained_float(y):  # or its gradient would be NaN for a negative base
        y = T.where(x > 0, y, stop_gradient(y))
    return x**y


@op
def ApproximateEqual(a: Value, b: Value, *, tolerance: float) -> Value:
    return T.abs(a - b) < tolerance


@op
def LeakyRelu(x: Value, *, alpha: float) -> Value:
    return F.leaky_relu(x, alpha)


@op
def ClipByValue(x: Value, low: Value, high: Value) -> Value:
    return Maximum(Minimum(not_complex(x), high), low)


@op
def Cast(x: Value, *, DstT: int, Truncate: Literal[False] = False) -> Value:
    return cast(x, protos.dtype(DstT))


@op
def ToBool(x: Value) -> Value:
    return T.ne(as_value(product(x.shape), torch.int64), 0) if x.ndim else cast(x, torch.bool)


op.add("Select", tf_semantics.select_rows)
op.add("SelectV2", lambda condition, a, b: T.where(condition, a, b))


@op
def Bucketize(x: Value, *, boundaries: Floats) -> Value:
    wide = torch.float64 if x.dtype != torch.float32 else x.dtype
    return T.sum(cast(~(cast(x, wide)[..., None] < literal(boundaries, wide)), torch.int32), [-1])
