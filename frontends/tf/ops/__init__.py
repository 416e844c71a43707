"""TensorFlow's ops. Each is named as TensorFlow names it."""

from bridge.frontends.tf.ops import (  # noqa: F401
    control,
    elementwise,
    images,
    layers,
    lists,
    lookups,
    movement,
    quantized,
    recurrent,
    reductions,
    signals,
    strings,
    variables,
)
from bridge.frontends.tf.ops.table import op

__all__ = ["op"]
