"""Tells a model's format from its content, never from its name, and hands it to that frontend."""

import os
import re
from collections import Counter
from pathlib import Path
from types import ModuleType
from typing import Any

from bridge._builder.program import Program
from bridge._errors import BridgeError, import_with_extras
from bridge.frontends.request import Request

# The package that defines a live model's class, or one of its bases.
_PACKAGES = {"onnx": "onnx", "onnx_ml_pb2": "onnx", "tensorflow": "tf", "keras": "tf", "tf_keras": "tf"}
_NOT_MODELS = {
    rb"\Z": "it is empty",
    rb"version https://git-lfs": "it is a Git LFS pointer, not the model; run `git lfs pull`",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml)": "it is a web page; download the raw file",
}
_FORMATS = {
    rb"....TFL3": "tflite",
    rb"\x08[\x02-\x7f]": "onnx",  # its IR version; a SavedModel starts with version 1
    rb"PK\x03\x04|\x89HDF|\x08\x01": "tf",
    rb"(\xef\xbb\xbf)?\s*(#|(node|library|versions|saved_model_schema_version|meta_graphs)\b)": "tf",
    rb"[\x0a\x12\x22]": "tf",  # a GraphDef's nodes, library or versions
}


def read(model: Any, request: Request) -> Program:
    """A frontend's `read` takes a `Path`, bytes or a live object."""
    model = _normalised(model)
    try:
        return _frontend(format_of(model)).read(model, request)
    except OSError as error:
        raise BridgeError(f"cannot read {str(error.filename or 'the model')!r}: {error.strerror}") from error
    except BridgeError as error:
        if isinstance(model, Path):
            error.args = (f"{str(model)!r}: {error}",)
        raise


def op_counts(model: Any) -> Counter[str]:
    """How often the source uses each of its format's ops."""
    model = _normalised(model)
    return _frontend(format_of(model)).op_counts(model)


def _normalised(model: Any) -> Any:
    if isinstance(model, str | os.PathLike):
        return Path(model)
    return bytes(model) if isinstance(model, bytearray | memoryview) else model


def format_of(model: Any) -> str:
    """The frontend for a `Path`, bytes or a live object: "onnx", "tf" or "tflite"."""
    if isinstance(model, Path):
        if model.is_dir():
            return "tf"
        with model.open("rb") as file:
            model = file.read(256)
    if isinstance(model, bytes):
        for pattern, cause in _NOT_MODELS.items():
            if re.match(pattern, model):
                raise BridgeError(cause)
        for pattern, name in _FORMATS.items():
            if re.match(pattern, model, re.DOTALL):
                return name
        raise BridgeError("it is not an ONNX, TensorFlow, Keras or TFLite model")
    for kind in type(model).__mro__:
        if (package := kind.__module__.partition(".")[0]) in _PACKAGES:
            return _PACKAGES[package]
    raise BridgeError(f"a model must be a path, bytes or a model object, not a {type(model).__name__}")


def _frontend(name: str) -> ModuleType:
    return import_with_extras(f"bridge.frontends.{name}")
