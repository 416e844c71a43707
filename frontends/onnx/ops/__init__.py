"""ONNX's ops. Each is named as ONNX names it, and covers every version from opset 7.

An op's docstring states its limits, and goes into the support table. An op that is not here is expanded
from the function body in its schema, if it has one.
"""

from bridge.frontends.onnx.ops import (  # noqa: F401
    attention,
    casts,
    control,
    elementwise,
    features,
    fused,
    layers,
    movement,
    packed,
    placeholders,
    quantized,
    random_values,
    recurrent,
    reductions,
    sequences,
    signal,
    vision,
)
from bridge.frontends.onnx.ops.table import op

__all__ = ["op"]
