"""Traces a live Keras model, of Keras 2 or 3, for inference."""

from collections.abc import Mapping
from typing import Any

import torch

from bridge._errors import BridgeError
from bridge._runtime.signature import Port
from bridge.frontends.request import Request
from bridge.frontends.tf import live
from bridge.frontends.tf.model import Model
from bridge.frontends.tf.tensorflow import tf


def is_model(source: Any) -> bool:
    return any(
        kind.__name__ == "Layer" and kind.__module__.partition(".")[0] in ("keras", "tf_keras")
        for kind in type(source).__mro__
    )


def _is_keras_3(model: Any) -> bool:
    return any(kind.__name__ == "Operation" for kind in type(model).__mro__)


def check_backend() -> None:
    import keras

    if (backend := keras.backend.backend()) != "tensorflow":
        raise BridgeError(f"Keras is on its {backend} backend; set KERAS_BACKEND=tensorflow to convert")


def trace(model: Any, request: Request) -> Model:
    if _is_keras_3(model):
        check_backend()
    structure, specs = _inputs(model, request)

    def infer(*inputs: Any) -> Any:
        return model(tf.nest.pack_sequence_as(structure, inputs), training=False)

    try:
        function = tf.function(infer).get_concrete_function(*specs.values())
    except (ValueError, TypeError, NotImplementedError, tf.errors.OperatorNotAllowedInGraphError) as error:
        raise BridgeError(f"Keras cannot trace the model: {error}") from error
    paths = {id(_handle(v)): v.path for v in model.variables} if _is_keras_3(model) else None
    trainable = [v.value if paths is not None else v for v in model.trainable_weights]
    traced = live.from_function(function, trainable, paths)
    traced.inputs = dict(zip(specs, (traced.inputs or {}).values(), strict=True))
    names = getattr(model, "output_names", None) or [
        layer.name for layer in getattr(model, "layers", ())[-1:]
    ]
    if not isinstance(function.structured_outputs, Mapping) and len(names) == len(function.outputs):
        traced.outputs = live.named(names, function.outputs)
    return traced


def _handle(variable: Any) -> Any:
    return variable.value.handle


def _inputs(model: Any, request: Request) -> tuple[Any, dict[str, Any]]:
    """The structure in which the model takes its inputs, and a TensorSpec for each by name."""
    declared = getattr(model, "inputs", None)
    if not declared:
        if not request.shapes or not model.built:
            raise BridgeError("the model does not declare its inputs; build it, and give each with shapes=")
        specs = {name: tf.TensorSpec(shape, tf.float32) for name, shape in request.shapes.items()}
        return ([0] * len(specs) if len(specs) > 1 else 0), specs
    nested = getattr(model, "_inputs_struct", getattr(model, "_nested_inputs", None))
    names = [x._keras_history[0].name for x in declared]
    if isinstance(nested, Mapping) and len(nested) == len(declared):
        names = sorted(nested)
    shapes = (
        request.ports(
            [Port(name, torch.float32, tuple(x.shape)) for name, x in zip(names, declared, strict=True)]
        )
        if request.inputs is None
        else None
    )
    specs = {
        name: tf.TensorSpec(shapes[i].dims if shapes else x.shape, x.dtype)
        for i, (name, x) in enumerate(zip(names, declared, strict=True))
    }
    return (nested if nested is not None else declared[0] if len(declared) == 1 else declared), specs
