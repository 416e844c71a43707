"""Traces a live Keras model, of Keras 2 or 3."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from bridge._errors import BridgeError
from bridge._runtime.signature import Port
from bridge.frontends.request import Request
from bridge.frontends.tf import keras_layers, keras_training, live, time_distributed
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
    is_keras_3 = _is_keras_3(model)
    if is_keras_3:
        check_backend()
    structure, specs = _inputs(model, request)
    layers = {layer.name: layer for layer in model.layers} if _declared_inputs(model) else {}
    cuts = [name for name in (*(request.inputs or ()), *(request.outputs or ())) if name in layers]
    cuts = [name for name in dict.fromkeys(cuts) if name not in specs]
    try:
        called = _with_outputs(model, structure, [layers[name] for name in cuts]) if cuts else model
        with time_distributed.traceable() if is_keras_3 else nullcontext():
            functions = partial(_function, called, structure, specs)
            return keras_training.traced(
                model, lambda training: _read(functions(training), model, specs, cuts), request, is_keras_3
            )
    except (ValueError, TypeError, AttributeError, NotImplementedError) as error:
        raise BridgeError(f"Keras cannot trace the model: {error}") from error


def _read(function: Any, model: Any, specs: dict[str, Any], cuts: list[str]) -> Model:
    def inner(variable: Any) -> Any:
        return variable.value if _is_keras_3(model) else variable

    names = keras_layers.weight_names(model)
    by_handle = {id(inner(x).handle): names[id(x)] for x in keras_layers.variables_of(model)}
    traced = live.from_function(function, list(map(inner, model.trainable_weights)), by_handle)
    traced.inputs = dict(zip(specs, (traced.inputs or {}).values(), strict=True))
    # Each output of a function is a copy, and a cut must be at the tensor that other layers read.
    tensors = [copy.op.inputs[0] if copy.op.type == "Identity" else copy for copy in function.outputs]
    traced.aliases, outputs = live.named(cuts, tensors[: len(cuts)]), function.outputs[len(cuts) :]
    if cuts or not isinstance(function.structured_outputs, Mapping):
        traced.outputs = live.named(_output_names(model, len(outputs)), outputs)
    return traced


def _function(model: Any, structure: Any, specs: dict[str, Any], training: bool) -> Any:
    def run(*inputs: Any) -> Any:
        return model(tf.nest.pack_sequence_as(structure, inputs), training=training)

    return tf.function(run).get_concrete_function(*specs.values())


def _with_outputs(model: Any, structure: Any, layers: list[Any]) -> Any:
    """The model, returning these layers' outputs before its own."""
    functional = next(kind for kind in type(model).__mro__ if kind.__name__ == "Model")
    return functional(structure, [*(tf.nest.flatten(layer.output)[0] for layer in layers), *model.outputs])


def _output_names(model: Any, count: int) -> list[str]:
    if _declared_inputs(model) and len(model.outputs) == count:
        return [x._keras_history[0].name for x in model.outputs]
    return [f"output_{i}" for i in range(count)]


def _declared_inputs(model: Any) -> list[Any]:
    return getattr(model, "inputs", None) or []


def _reads_text(layer: Any) -> bool:
    return type(layer).__name__ in ("TextVectorization", "StringLookup") and not getattr(
        layer, "invert", False
    )


def _inputs(model: Any, request: Request) -> tuple[Any, dict[str, Any]]:
    """The structure in which the model takes its inputs, and a TensorSpec for each by name."""
    if not (declared := _declared_inputs(model)):
        if not request.shapes or not model.built:
            raise BridgeError("the model does not declare its inputs; build it, and give each with shapes=")
        dtype = (
            tf.string
            if len(request.shapes) == 1 and any(map(_reads_text, model._flatten_layers()))
            else tf.float32
        )
        specs = {name: tf.TensorSpec(shape, dtype) for name, shape in request.shapes.items()}
        return ([0] * len(specs) if len(specs) > 1 else 0), specs
    nested: Any = getattr(model, "_inputs_struct", getattr(model, "_nested_inputs", None))
    by_key = isinstance(nested, Mapping) and len(nested) == len(declared)
    names = sorted(nested) if by_key else [x._keras_history[0].name for x in declared]
    # The trace bakes in static sizes, so it must see those that the caller asks for.
    own = replace(request, shapes={name: shape for name, shape in request.shapes.items() if name in names})
    ports = own.ports(
        [Port(name, torch.float32, tuple(x.shape)) for name, x in zip(names, declared, strict=True)]
    )
    shapes = {port.name: port.dims for port in ports}
    if any(x.dtype == tf.string for x in declared):  # no later pass frees a tokenizer's batch
        # A Sequential takes its shape from its first call, batch and all, and runs on any other.
        if type(model).__name__ == "Sequential" and not any(
            getattr(x, "stateful", False) for x in model._flatten_layers()
        ):
            shapes = {name: dims and (None, *dims[1:]) for name, dims in shapes.items()}
        shapes |= {name: tuple(dims) for name, dims in own.shapes.items()}
    specs = {name: tf.TensorSpec(shapes[name], x.dtype) for name, x in zip(names, declared, strict=True)}
    return (declared[0] if len(declared) == 1 else declared) if nested is None else nested, specs
