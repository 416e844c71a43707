"""Makes a Keras file's config safe to load, and has today's Keras read it as its writer meant it."""

import re
import sys
from pathlib import Path
from typing import Any, NamedTuple

from bridge._errors import BridgeError
from bridge.frontends.tf.ops import op

_MODELS = ("Sequential", "Functional", "Model")
_DATA = (
    "__tuple__",
    "__keras_tensor__",
    "__tensor__",
    "__numpy__",
    "__slice__",
    "__ellipsis__",
    "TensorShape",
)
_POLICIES = ("Policy", "DTypePolicy", "FloatDTypePolicy")
# These hold code, or open files that the config names.
_UNSAFE_LAYERS = ("Lambda", "TFSMLayer", "TorchModuleWrapper", "JaxLayer", "FlaxLayer", "Layer", "Wrapper")
_UNSAFE_LAYERS += ("StringLookup", "IntegerLookup", "TextVectorization", "FeatureSpace")
_OPERATIONS = ("numpy", "nn", "math", "linalg", "image", "core")  # modules of keras.ops
_CALLBACK_OPERATIONS = (
    "Map",
    "Scan",
    "AssociativeScan",
    "Switch",
    "WhileLoop",
    "ForiLoop",
    "Cond",
    "VectorizedMap",
)
# Where a function of TensorFlow that a Keras 2 model calls as a layer must be defined.
_PURE_MODULES = re.compile(
    r"tensorflow\.python\.ops\.(signal\.\w+|(gen_)?(math|array|nn|linalg|clip|bitwise|manip|spectral|sort)_ops"
    r"|array_ops_stack|nn_impl|special_math_ops|tensor_getitem_override|tensor_math_operator_overrides)"
)
_PURE_FUNCTIONS = ("convert_to_tensor", "image.resize", "compat.v1.image.resize")
_CUDNN = {"CuDNNLSTM": ("LSTM", {}), "CuDNNGRU": ("GRU", {"reset_after": True})}


class Writer(NamedTuple):
    version: str
    backend: str = "tensorflow"

    @property
    def numbers(self) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"\d+", self.version)[:2]))

    @property
    def predates_tf_keras(self) -> bool:
        return self.numbers < (2, 4) and not self.version.endswith("-tf")


class _NeedsCode(Exception):
    pass


def prepared(config: Any, keras: Any, writer: Writer, path: Path | None) -> Any:
    try:
        return _prepared(config, keras, writer)
    except _NeedsCode as error:
        package, where = (
            "keras" if writer.numbers >= (3,) else "tf_keras",
            repr(str(path)) if path else "path",
        )
        raise BridgeError(
            f"it needs Python code for {error.args[0]!r}, and bridge runs no code from a file. "
            "If you trust the file, load it yourself:\n"
            f"  model = {package}.models.load_model({where}, custom_objects={{...}}, safe_mode=False)\n"
            "  module = bridge.to_torch(model)"
        ) from None


def _prepared(part: Any, keras: Any, writer: Writer) -> Any:
    if isinstance(part, list):
        return [_prepared(item, keras, writer) for item in part]
    if not isinstance(part, dict):
        return part
    if "class_name" in part:
        part = _updated(part, writer)
        _check_builtin(part, keras)
    prepared = {}
    for key, value in part.items():
        # What only training uses is dropped: it may be custom code, or a class that was since renamed.
        if key.endswith("_initializer") and _is_object(value):
            prepared[key] = "zeros"
        elif key == "compile_config" or (key.endswith(("_regularizer", "_constraint")) and _is_object(value)):
            prepared[key] = None
        else:
            if key.endswith("activation") and isinstance(value, str):
                _check_activation(value, keras)
            prepared[key] = _prepared(value, keras, writer)
    return prepared


def _is_object(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, dict) and value.get("class_name", "__")[:2] != "__")


def _updated(entry: dict[str, Any], writer: Writer) -> dict[str, Any]:
    name, config = entry["class_name"], entry.get("config")
    if writer.backend == "theano" and "Conv" in name:
        raise BridgeError("it was written with Theano, whose convolutions flip their kernels")
    if name in _CUDNN:  # Keras rearranges the weights as it loads them
        name, options = _CUDNN[name]
        return {
            **entry,
            "class_name": name,
            "config": {**config, **options, "recurrent_activation": "sigmoid"},
        }
    if name in ("GRU", "GRUCell"):  # the default changed after the option was added
        return {**entry, "config": {"reset_after": False, **config}}
    first = config["layers"][0]["config"] if name == "Sequential" and writer.numbers >= (3,) else {}
    if "batch_shape" in first:  # it used to build itself from its input layer
        return {**entry, "build_config": {"input_shape": first["batch_shape"]}}
    return entry


def _check_activation(name: Any, keras: Any) -> None:
    # Keras 2 has these under names of tf.nn, or under no public name.
    renamed = ("softmax_v2", "silu", "leaky_relu", "relu6", "log_softmax_v2", "log_softmax")
    known = isinstance(name, str) and name not in ("get", "serialize", "deserialize") and name[:1] != "_"
    if not (known and (name in renamed or hasattr(keras.activations, name))):
        raise _NeedsCode(name)


def _check_builtin(entry: dict[str, Any], keras: Any) -> None:
    name, config, module = entry["class_name"], entry.get("config"), entry.get("module") or "keras"
    if name == "function":
        if module not in ("keras", "builtins") and not module.endswith(".activations"):
            raise _NeedsCode(f"{module}.{config}")
        _check_activation(config, keras)
        entry.update(module="builtins", registered_name="function")
    elif module.partition(".")[0] not in ("keras", "tf_keras") or entry.get("registered_name") not in (
        None,
        name,
    ):
        raise _NeedsCode(entry.get("registered_name") or name)
    elif name in ("TFOpLambda", "SlicingOpLambda"):
        _check_function(config["function"])
    elif name == "TensorFlowOpLayer":
        if op.get(config["node_def"]["op"]) is None:
            raise BridgeError(f"its op {config['node_def']['op']!r} is not supported")
    elif name not in (*_MODELS, *_DATA, *_POLICIES) and not _is_builtin_class(name, module, keras):
        raise _NeedsCode(name)


def _is_builtin_class(name: str, module: str, keras: Any) -> bool:
    if module.removeprefix("keras.src.ops.") in _OPERATIONS and name not in _CALLBACK_OPERATIONS:
        found = getattr(sys.modules.get(module), name, None)
        return isinstance(found, type) and issubclass(found, keras.Operation)
    return name not in _UNSAFE_LAYERS and isinstance(getattr(keras.layers, name, None), type)


def _check_function(name: str) -> None:
    from tensorflow.python.util.tf_export import get_symbol_from_name

    module = getattr(get_symbol_from_name(name), "__module__", "")
    if name not in _PURE_FUNCTIONS and (not _PURE_MODULES.fullmatch(module) or "Immutable" in name):
        raise _NeedsCode(f"tf.{name}")


def restored(model: Any, keras: Any, writer: Writer) -> Any:
    """Undoes the changes of behaviour that no config records."""
    over_time = keras.layers.RNN, keras.layers.Bidirectional, keras.layers.TimeDistributed
    for layer in model._flatten_layers():
        if isinstance(layer, over_time) and writer.numbers < (3, 16):
            layer.supports_masking = True  # from 3.16 on they do not pass their mask to the next layer
        if isinstance(layer, keras.layers.Bidirectional) and writer.predates_tf_keras:
            # Masked steps repeated the last output, as they still do in one direction.
            layer.forward_layer.zero_output_for_mask = layer.backward_layer.zero_output_for_mask = False
    return model
