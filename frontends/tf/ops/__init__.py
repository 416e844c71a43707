"""TensorFlow's ops. Each is named as TensorFlow names it."""

from bridge.frontends.tf.ops import (  # noqa: F401
    boxes,
    colours,
    control,
    ctc,
    cudnn,
    elementwise,
    images,
    layers,
    lists,
    lookups,
    matrices,
    movement,
    quantized,
    ragged,
    random_values,
    recurrent,
    reductions,
    segments,
    signals,
    sparse,
    strings,
    variables,
    variants,
)
from bridge.frontends.tf.ops.table import op

__all__ = ["op"]
