"""Keras 3's TimeDistributed, as it should be traced.

Its own trace copies the layer for each step of a static length. For a dynamic length it takes the batch
size for the number of steps, and so differs from the model that it came from.
"""

from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

from bridge.frontends.tf.tensorflow import tf


def traceable() -> AbstractContextManager[Any]:
    import keras

    return patch.object(keras.layers.TimeDistributed, "call", _call)


def _call(self: Any, inputs: Any, training: Any = None, mask: Any = None) -> Any:
    layer = self.layer
    options = {"training": training} if layer._call_has_training_arg else {}
    tensors = [inputs, mask] if mask is not None and layer._call_has_mask_arg else [inputs]

    def apply(step: list[Any]) -> Any:
        return layer.call(step[0], **options, **({"mask": step[1]} if step[1:] else {}))

    if all(map(_keeps_rows_apart, layer._flatten_layers())):
        outer = tf.unstack(tf.shape(inputs)[:2])
        y = apply([_reshaped(x, [outer[0] * outer[1]], 2) for x in tensors])
        y = _reshaped(y, outer, 1)
    else:
        y = _swapped(tf.map_fn(apply, list(map(_swapped, tensors)), fn_output_signature=layer.compute_dtype))
    return tf.ensure_shape(y, [*inputs.shape[:2], *y.shape[2:]])


def _keeps_rows_apart(layer: Any) -> bool:
    built_in = type(layer).__module__.startswith(("keras.src.layers.", "keras.src.models.sequential"))
    across_rows = getattr(layer, "stateful", False) or 0 in tf.nest.flatten(getattr(layer, "axis", None))
    return built_in and type(layer).__name__ != "Lambda" and not across_rows


def _reshaped(x: Any, front: list[Any], replaced: int) -> Any:
    rest = [tf.shape(x)[i] if size is None else size for i, size in enumerate(x.shape)][replaced:]
    return tf.reshape(x, [*front, *rest])


def _swapped(x: Any) -> Any:
    return tf.transpose(x, [1, 0, *range(2, len(x.shape))])
