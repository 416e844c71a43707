"""Has today's Keras read a file as the release that wrote it did."""

import json
import re
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from bridge._errors import BridgeError
from bridge.frontends.tf.tensorflow import tf

_CUDNN = {"CuDNNLSTM": ("LSTM", {}), "CuDNNGRU": ("GRU", {"reset_after": True})}
_RNN_OPTIONS = {"name", "trainable", "dtype", "batch_input_shape", "cell"}
_RNN_OPTIONS |= {"return_sequences", "return_state", "go_backwards", "stateful"}
# The layers that mean in Keras 2 what they meant in Keras 1, and what became of their options.
_KERAS_1_LAYERS = (
    *(
        "Sequential",
        "Model",
        "InputLayer",
        "Embedding",
        "Masking",
        "Dense",
        "Activation",
        "Dropout",
        "Flatten",
    ),
    *("LSTM", "GRU", "SimpleRNN", "Bidirectional", "TimeDistributed", "RepeatVector", "Reshape", "Permute"),
)
_KERAS_1_NAMES = {"output_dim": "units", "inner_activation": "recurrent_activation", "bias": "use_bias"}
_KERAS_1_NAMES |= {"dropout_W": "dropout", "dropout_U": "recurrent_dropout", "p": "rate"}
_KERAS_1_IDLE = re.compile(r"\w*init|\w+_(regularizer|constraint)|dropout|consume_less|input_dtype")


class Writer(NamedTuple):
    version: str
    backend: str = "tensorflow"

    @property
    def numbers(self) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"\d+", self.version)[:2]))

    @property
    def is_standalone(self) -> bool:
        """Whether it is the Keras 2 that ran on several backends, and not the one inside TensorFlow."""
        return self.numbers < (2, 4) and not self.version.endswith("-tf")

    @property
    def is_tfjs(self) -> bool:
        return self.backend == "tfjs"


def writer_of(document: Mapping[str, Any]) -> Writer:
    """Of a model's JSON. From Keras 3 on it has no version, and its keys must tell."""
    version, text = str(document.get("keras_version", "")), json.dumps(document)
    if version.startswith("tfjs"):
        return Writer("2.2", "tfjs")  # which it was ported from
    if version:
        return Writer(version, str(document.get("backend")))
    if '"batch_shape"' not in text:
        return Writer("1.0" if '"init"' in text else "2.15")
    return Writer("3.15" if '"build_input_shape"' in text else "3.16")


def from_keras_1(part: Any, writer: Writer) -> Any:
    """A config as Keras 2.0 would have written it. Keras rearranges the weights as it loads them."""
    if isinstance(part, list):
        return [from_keras_1(item, writer) for item in part]
    if not isinstance(part, dict):
        return part
    if (kind := part.get("class_name")) is not None and kind not in _KERAS_1_LAYERS:
        raise BridgeError(f"it was written by Keras {writer.version or '1'}, whose {kind!r} is not supported")
    if kind is not None and isinstance(old := part["config"], dict):
        config = {key: value for key, value in old.items() if not _KERAS_1_IDLE.fullmatch(key)}
        config["dtype"] = old.get("input_dtype", "float32")
        if kind != "Embedding":
            config = {_KERAS_1_NAMES.get(key, key): value for key, value in config.items()}
            config = {key: value for key, value in config.items() if key not in ("input_dim", "input_length")}
        if kind in ("LSTM", "GRU"):
            config["implementation"] = 2 if old.get("consume_less") == "gpu" else 1
        part = {**part, "config": config}
    return {key: from_keras_1(value, writer) for key, value in part.items()}


def updated(entry: dict[str, Any], writer: Writer) -> dict[str, Any]:
    """One object's entry in the config."""
    name, config = entry["class_name"], entry.get("config", {})
    if writer.backend == "theano" and "Conv" in name:
        raise BridgeError("it was written with Theano, whose convolutions flip their kernels")
    if writer.is_tfjs and isinstance(
        config, dict
    ):  # it writes null for a default, and a cell's options twice
        config = {k: v for k, v in config.items() if v is not None or k == "merge_mode"}
        config = {k: v for k, v in config.items() if name != "RNN" or k in _RNN_OPTIONS}
        entry = {**entry, "config": config}
    if name in _CUDNN:  # Keras rearranges the weights as it loads them
        name, options = _CUDNN[name]
        return {**entry, "class_name": name, "config": config | options | {"recurrent_activation": "sigmoid"}}
    if name in ("GRU", "GRUCell"):  # the default changed after the option was added
        return {**entry, "config": {"reset_after": False} | config}
    if name == "Embedding" and "int" in str(config.get("dtype")) and writer.is_standalone:
        return {
            **entry,
            "config": config | {"dtype": "float32"},
        }  # it was the input's, and is now the weights'
    if name == "Sequential":
        return _updated_sequential(entry, writer)
    return entry


def _updated_sequential(entry: dict[str, Any], writer: Writer) -> dict[str, Any]:
    config = entry["config"] if isinstance(entry["config"], dict) else {"layers": entry["config"]}
    kind, first = config["layers"][0]["class_name"], config["layers"][0]["config"]
    if writer.numbers >= (3,) and "batch_shape" in first:  # it used to build itself from its input layer
        return {**entry, "build_config": {"input_shape": first["batch_shape"]}}
    if writer.is_standalone and kind == "Embedding":
        declared = {key: first[key] for key in ("batch_input_shape", "dtype") if key in first}
        source = {"class_name": "InputLayer", "config": {"name": f"{first['name']}_input", **declared}}
        return {**entry, "config": {"name": "sequential", **config, "layers": [source, *config["layers"]]}}
    return entry


def restored(model: Any, keras: Any, writer: Writer) -> Any:
    """Undoes, in a model that we loaded, the changes of behaviour that no config records."""
    layers = keras.layers
    if writer.is_tfjs:
        _check_masks(model, layers)
    for layer in model._flatten_layers():
        if writer.numbers < (3, 16) and isinstance(
            layer, layers.RNN | layers.Bidirectional | layers.TimeDistributed
        ):
            layer.supports_masking = True  # from 3.16 on they do not pass their mask to the next layer
        if writer.numbers < (2, 12) and isinstance(layer, layers.BatchNormalization):
            layer._call_spec.expects_mask_arg = False  # its statistics counted masked steps too
        if writer.is_tfjs and isinstance(layer, layers.GlobalAveragePooling1D):
            layer._call_spec.expects_mask_arg = False
        if writer.is_standalone and isinstance(layer, layers.RNN):
            layer.zero_output_for_mask = False  # which Bidirectional now turns on
            if writer.numbers < (2, 3) and not layer.unroll:
                layer.call = partial(_with_state_for_masked_steps, layer, layer.call)
        if (
            writer.is_standalone
            and isinstance(layer, layers.UpSampling2D)
            and layer.interpolation == "bilinear"
        ):
            layer.call = partial(_upsampled_from_corners, layer)
    return model


def _check_masks(model: Any, layers: Any) -> None:
    """TensorFlow.js gives a recurrent layer the last mask that it saw, even past a layer that ends it."""
    is_masked = False
    for layer in model.layers:
        is_recurrent = isinstance(layer, layers.RNN | layers.Bidirectional)
        if is_masked and is_recurrent and tf.nest.flatten(layer.get_input_mask_at(-1))[0] is None:
            raise BridgeError(f"TensorFlow.js would give {layer.name!r} a mask that is not its input's")
        is_masked |= any(mask is not None for mask in tf.nest.flatten(layer.get_output_mask_at(-1)))


def _with_state_for_masked_steps(layer: Any, call: Any, inputs: Any, mask: Any = None, **options: Any) -> Any:
    """A masked step gave the state. So those before the first real step gave the initial one, not zeros."""
    given = layer.stateful or options.get("initial_state") is not None or tf.nest.is_nested(inputs)
    if not given or (runs := tf.nest.flatten(mask)[0]) is None:
        return call(inputs, mask=mask, **options)
    initial = tf.identity(
        tf.nest.flatten(layer._process_inputs(inputs, options.get("initial_state"), None)[1])[0]
    )
    y, *states = tf.nest.flatten(call(inputs, mask=mask, **options))
    started = tf.cumsum(tf.cast(runs[:, ::-1] if layer.go_backwards else runs, tf.int32), 1)[..., None] > 0
    y = (
        tf.where(started, y, initial[:, None])
        if layer.return_sequences
        else tf.where(started[:, -1], y, initial)
    )
    return [y, *states] if states else y


def _upsampled_from_corners(layer: Any, inputs: Any) -> Any:
    is_first = layer.data_format == "channels_first"
    x = tf.transpose(inputs, [0, 2, 3, 1]) if is_first else inputs
    y = tf.compat.v1.image.resize_bilinear(x, tf.shape(x)[1:3] * layer.size)
    y = tf.transpose(y, [0, 3, 1, 2]) if is_first else y
    return tf.ensure_shape(y, layer.compute_output_shape(inputs.shape))
