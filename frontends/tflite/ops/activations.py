"""Activations, on their own and fused into another op."""

from collections.abc import Callable
from typing import Any

from bridge._builder import F, T, Value
from bridge._builder.graph.constants import as_weight
from bridge.frontends.tflite.ops.table import op


def _between(low: int, high: int) -> Callable[[Value], Value]:
    return lambda x: T.clamp(x, *(map(float, (low, high)) if x.dtype.is_floating_point else (low, high)))


_CLAMPS = {"RELU": T.relu, "RELU6": _between(0, 6), "RELU_N1_TO_1": _between(-1, 1)}
# The schema also has TANH, which most kernels silently skip.
FUSED_ACTIVATIONS: dict[str, Callable[[Any], Any]] = {"NONE": lambda x: x, **_CLAMPS}

_PLAIN = {"RELU_0_TO_1": _between(0, 1), "LOGISTIC": T.sigmoid, "TANH": T.tanh, "HARD_SWISH": F.hardswish}
op.add_all(_CLAMPS | _PLAIN, lambda function: lambda x: function(x))
op.add("ELU", lambda x: F.elu(x, 1.0))
op.add("LEAKY_RELU", lambda x, *, alpha=0.0: F.leaky_relu(x, alpha))
op.add("GELU", lambda x, *, approximate=False: F.gelu(x, approximate="tanh" if approximate else "none"))
op.add("SOFTMAX", lambda x, *, beta=0.0: T.softmax(x * beta, -1))
op.add("LOG_SOFTMAX", lambda x: T.log_softmax(x, -1))


@op
def PRELU(x: Value, slope: Value) -> Value:
    return T.where(x < 0, x * as_weight(slope), x)
