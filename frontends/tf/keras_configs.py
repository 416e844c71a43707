"""Makes a Keras file's config safe to load: it may name Keras's own layers, and nothing else."""

import re
import sys
from pathlib import Path
from typing import Any

from bridge._errors import BridgeError
from bridge.frontends.tf import protos
from bridge.frontends.tf.keras_history import Writer, from_keras_1, updated
from bridge.frontends.tf.ops import op
from bridge.frontends.tf.tables import Assets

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
_POLICIES = (
    *("Policy", "DTypePolicy", "FloatDTypePolicy"),
    *("QuantizedDTypePolicy", "Int4DTypePolicy", "DTypePolicyMap"),
    *("Int8QuantizationConfig", "Int4QuantizationConfig", "AbsMaxQuantizer"),
)
# These hold code, or open files that the config names.
_UNSAFE_LAYERS = (
    *("Lambda", "TFSMLayer", "TorchModuleWrapper", "JaxLayer", "FlaxLayer", "Layer", "Wrapper"),
    "FeatureSpace",
)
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


class _NeedsCode(Exception):
    pass


def prepared(config: Any, keras: Any, writer: Writer, path: Path | None) -> Any:
    config = from_keras_1(config, writer) if writer.numbers < (2,) else config
    try:
        return _prepared(config, keras, writer, Assets(path and path.parent))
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


def _prepared(part: Any, keras: Any, writer: Writer, assets: Assets) -> Any:
    if isinstance(part, list):
        return [_prepared(item, keras, writer, assets) for item in part]
    if not isinstance(part, dict):
        return part
    if "class_name" in part:
        part = updated(part, writer)
        _check_builtin(part, keras)
    prepared: dict[str, Any] = {}
    for key, value in part.items():
        # What only training uses is dropped: it may be custom code, or a class that was since renamed.
        if key.endswith("_initializer") and _is_object(value):
            prepared[key] = "zeros"
        elif key == "compile_config" or (key.endswith(("_regularizer", "_constraint")) and _is_object(value)):
            prepared[key] = None
        elif key == "vocabulary" and isinstance(value, str):
            prepared[key] = str(assets.path(value))
        else:
            if key.endswith("activation") and isinstance(value, str):
                _check_activation(value, keras)
            prepared[key] = _prepared(value, keras, writer, assets)
    return prepared


def _is_object(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, dict) and value.get("class_name", "__")[:2] != "__")


def _check_activation(name: Any, keras: Any) -> None:
    # Keras 2 has these under names of tf.nn, or under no public name.
    renamed = ("softmax_v2", "silu", "leaky_relu", "relu6", "log_softmax_v2", "log_softmax")
    known = isinstance(name, str) and name not in ("get", "serialize", "deserialize") and name[:1] != "_"
    if not (known and (name in renamed or hasattr(keras.activations, name))):
        raise _NeedsCode(name)


def _check_builtin(entry: dict[str, Any], keras: Any) -> None:
    name, config, module = entry["class_name"], entry.get("config", {}), entry.get("module") or "keras"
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
        definition = protos.definition(kind := config["node_def"]["op"])
        if op.get(kind) is None or definition is None or definition.is_stateful:
            raise BridgeError(f"its op {kind!r} is not supported as a layer")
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
