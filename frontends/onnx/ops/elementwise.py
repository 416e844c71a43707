"""Arithmetic, comparison, logic, and activations."""

from functools import reduce
from typing import Any, Literal

import torch
from torch import Tensor

from bridge._builder import F, T, Value, call, vocabulary
from bridge._builder.graph.constants import as_weight, number_in
from bridge._builder.graph.nodes import Results
from bridge._builder.operations.tensors import cast, full
from bridge._errors import Unsupported
from bridge._runtime import precision, training
from bridge.frontends.onnx.ops.table import in_float32, op

_SAME_NAME = "Abs Acos Acosh Asin Asinh Atanh Ceil Cos Cosh Erf Exp Expm1 Floor Log Log1p Neg Reciprocal"
_SAME_NAME += " Relu Round Sigmoid Sin Sinh Sqrt Tan Tanh IsNaN"
_UNARY = {name: getattr(T, name.lower()) for name in _SAME_NAME.split()}
_UNARY |= {"Not": T.logical_not, "BitwiseNot": T.bitwise_not}
_UNARY |= {"Softplus": F.softplus, "Softsign": F.softsign, "Mish": F.mish, "HardSwish": F.hardswish}
_BINARY = {"Add": T.add, "Mul": T.mul}
_BINARY |= {"Equal": T.eq, "Less": T.lt, "LessOrEqual": T.le, "Greater": T.gt, "GreaterOrEqual": T.ge}
_BINARY |= {"And": T.logical_and, "Or": T.logical_or, "Xor": T.logical_xor}
_BINARY |= {"BitwiseAnd": T.bitwise_and, "BitwiseOr": T.bitwise_or, "BitwiseXor": T.bitwise_xor}

op.add_all(_UNARY, lambda function: lambda x: function(x))
op.add_all(_BINARY, lambda function: lambda a, b: function(a, b))
op.add_all(
    {"Sum": T.add, "Max": T.maximum, "Min": T.minimum}, lambda pair: lambda x, *xs: reduce(pair, xs, x)
)


@op
def Identity(x: Any) -> Any:
    return x


@op
@in_float32
def Mean(x: Value, *xs: Value) -> Value:
    return reduce(T.add, xs, x) / (1 + len(xs))


@op
def Sub(a: Value, b: Value) -> Value:
    # LogSoftmax's definition, a - log(sum(exp(a))), gets that op's accuracy too.
    if b.op is torch.log and (total := b.args[0]).op is torch.sum:
        terms, axes, keepdim = total.args
        if terms.op is torch.exp and terms.args[0] is a and keepdim and len(axes) == 1:
            return call(precision.log_softmax, a, axes[0])
    return a - b


@op
def Sign(x: Value) -> Value:
    return T.where(T.isnan(x), x, T.sign(x)) if x.dtype.is_floating_point else T.sign(x)  # torch's drops NaN


@op
def Atan(x: Value) -> Value:
    """The phase of an empty bin of a DFT is zero."""
    # Exporters spell a phase atan(imag / real). Where an FFT cancels exactly, another leaves rounding noise,
    # so whether that is NaN depends on the runtime, and published vocoders count on the noise.
    if x.op is torch.div and all(map(_is_spectrum, x.args)):
        imag, real = x.args
        return T.atan(imag / T.where(T.eq(imag, 0.0) & T.eq(real, 0.0), 1.0, real))
    return T.atan(x)


def _is_spectrum(x: Value) -> bool:
    while x.op in (*vocabulary.VIEWS, *vocabulary.CASTS, torch.stack) and not isinstance(x.args[0], Results):
        x = x.args[0][0] if x.op is torch.stack else x.args[0]
    return x.op in (torch.real, torch.imag)


@op
def Div(a: Value, b: Value) -> Value:
    return T.div(a, b, rounding_mode=None if a.dtype.is_floating_point else "trunc")


@op
def Mod(a: Value, b: Value, *, fmod: Literal[0, 1] = 0) -> Value:
    return T.fmod(a, b) if fmod else T.remainder(a, b)


@op
def Pow(x: Value, y: Value) -> Value:
    if x.dtype.is_floating_point or not y.dtype.is_floating_point:
        return x ** cast(y, x.dtype)
    return cast(call(Tensor.to, x, torch.float64) ** call(Tensor.to, y, torch.float64), x.dtype)


@op
def BitShift(a: Value, b: Value, *, direction: Literal["LEFT", "RIGHT"]) -> Value:
    return T.bitwise_left_shift(a, b) if direction == "LEFT" else T.bitwise_right_shift(a, b)


@op
def IsInf(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    if detect_negative and detect_positive:
        return T.isinf(x)
    return T.isinf(x) & (x < 0 if detect_negative else x > (0 if detect_positive else torch.inf))


@op
def Where(condition: Value, a: Value, b: Value) -> Value:
    return T.where(condition, a, b)


@op
def Clip(x: Value, min: Value | float | None = None, max: Value | float | None = None) -> Value:
    low, high = (number_in(bound) if isinstance(bound, Value) else bound for bound in (min, max))
    if x.dtype == torch.float32 and (low is None, high is None) == (min is None, max is None):
        return x if min is None and max is None else T.clamp(x, low, high)
    x = x if min is None else T.maximum(x, min)
    return x if max is None else T.minimum(x, max)


@op
def Dropout(
    x: Value, ratio: Value | float = 0.5, training_mode: bool = False, *, seed: int = 0
) -> tuple[Value, ...]:
    """Not with `training_mode` set, unless the ratio is zero. `module.train()` turns it on."""
    rate = number_in(ratio) if isinstance(ratio, Value) else ratio
    if training_mode and rate != 0:
        raise Unsupported("in training mode its result is random")
    y = call(training.dropout, x, rate) if rate and 0 < rate < 1 and x.dtype.is_floating_point else x
    return (y,) if x.dims is None else (y, full(x.shape, True, torch.bool))


@op
def LeakyRelu(x: Value, *, alpha: float = 0.01) -> Value:
    return F.leaky_relu(x, alpha)


@op
def PRelu(x: Value, slope: Value) -> Value:
    return T.where(x < 0, x * as_weight(slope), x)


@op
def ThresholdedRelu(x: Value, *, alpha: float = 1.0) -> Value:
    return T.where(x > alpha, x, 0.0)


@op
def Elu(x: Value, *, alpha: float = 1.0) -> Value:
    return F.elu(x, alpha)


@op
@in_float32
def Selu(
    x: Value, *, alpha: float = 1.67326319217681884765625, gamma: float = 1.05070102214813232421875
) -> Value:
    return F.elu(x, alpha) * gamma


@op
@in_float32
def Celu(x: Value, *, alpha: float = 1.0) -> Value:
    return T.where(x > 0, x, T.expm1(T.clamp(x, None, 0.0) / alpha) * alpha)


@op
def Gelu(x: Value, *, approximate: Literal["none", "tanh"] = "none") -> Value:
    return call(precision.gelu, x) if approximate == "none" else F.gelu(x, approximate=approximate)


@op
@in_float32
def GeGLU(a: Value, b: Value, *, approximate: Literal["none", "tanh"] = "none") -> Value:
    return Gelu(a, approximate=approximate) * b


@op
@in_float32
def Swish(x: Value, *, alpha: float = 1.0) -> Value:
    return F.silu(x) if alpha == 1 else x * T.sigmoid(x * alpha)


@op
@in_float32
def SwiGLU(a: Value, b: Value, *, alpha: float = 1.0) -> Value:
    return Swish(a, alpha=alpha) * b


@op
@in_float32
def HardSigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return T.clamp(x * alpha + beta, 0.0, 1.0)


@op
@in_float32
def Shrink(x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    y = x if x.dtype.is_floating_point else call(Tensor.to, x, torch.float64)
    return cast(T.where(y < -lambd, y + bias, T.where(y > lambd, y - bias, 0.0)), x.dtype)
