"""TFLite's builtin ops, named as its schema names them.

An op sees real numbers where the file has quantised ones. Its options are the schema's in snake case, and
arrive only if they differ from the schema's defaults. A fused activation is applied for it.
"""

from bridge.frontends.tflite.ops import (  # noqa: F401
    activations,
    control,
    elementwise,
    layers,
    lstm,
    movement,
    reductions,
    rnn,
    selection,
)
from bridge.frontends.tflite.ops.table import op

__all__ = ["op"]
