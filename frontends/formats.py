"""Tells a model's format from its content, never from its name, and hands it to that frontend."""

import os
import re
import stat
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from bridge._builder.programs.program import Program
from bridge._errors import BridgeError, import_with_extras
from bridge.frontends.request import Request

# The package that defines a live model's class, or one of its bases.
_PACKAGES = {"onnx": "onnx", "onnx_ml_pb2": "onnx", "tensorflow": "tf", "keras": "tf", "tf_keras": "tf"}
_CHECKPOINT = "it is a checkpoint, which holds weights and no model; export a SavedModel"
_NOT_MODELS = {
    rb"\Z": "it is empty",
    rb"version https://git-lfs": "it is a Git LFS pointer, not the model; run `git lfs pull`",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml)": "it is a web page; download the raw file",
    rb"model_checkpoint_path:": _CHECKPOINT,
    rb"\x1f\x8b|(?s:.{257})ustar": "it is an archive; unpack it first",
    rb"PK\x03\x04(?s:.{26})[^/]*/(data\.pkl|data/|archive_format)": "it is a PyTorch file already",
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
    with blamed(model := normalised(model)):
        return _frontend(format_of(model)).read(model, request)


def op_counts(model: Any) -> Counter[str]:
    """How often the source uses each of its format's ops."""
    with blamed(model := normalised(model)):
        return _frontend(format_of(model)).op_counts(model)


def normalised(model: Any) -> Any:
    if isinstance(model, str | os.PathLike):
        return Path(os.fsdecode(model))
    return bytes(model) if isinstance(model, bytearray | memoryview) else model


@contextmanager
def blamed(model: Any) -> Iterator[None]:
    """Whatever goes wrong in the block becomes a `BridgeError` that names the model's file."""
    prefix = f"{str(model)!r}: " if isinstance(model, str | os.PathLike) else ""
    try:
        yield
    except BridgeError as error:
        if not str(error).startswith(prefix):
            error.args = (f"{prefix}{error}",)
        raise
    except OSError as error:
        name = str(error.filename or (model if prefix else "the model"))
        raise BridgeError(f"cannot read {name!r}: {error.strerror or error}") from error
    except Exception as error:  # no frontend can foresee every way in which a file is damaged
        raise BridgeError(f"{prefix}it is damaged, or bridge has a bug: {repr(error)[:300]}") from error


def format_of(model: Any) -> str:
    """The frontend for a `Path`, bytes or a live object: "onnx", "tf" or "tflite"."""
    if isinstance(model, Path):
        if model.is_dir():
            return "tf"
        if _is_checkpoint(model):
            raise BridgeError(_CHECKPOINT)
        if not stat.S_ISREG(model.stat().st_mode):  # a pipe would block, and a device never ends
            raise BridgeError("it is not a regular file")
        with model.open("rb") as file:
            model = file.read(512)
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


def _is_checkpoint(path: Path) -> bool:
    """Its data files have no header, and the name that people know it by is only their prefix."""
    prefix = re.sub(r"\.(index|meta|data-\d+-of-\d+)$", "", str(path))
    return (prefix != str(path) or not path.exists()) and Path(f"{prefix}.index").is_file()


def _frontend(name: str) -> ModuleType:
    return import_with_extras(f"bridge.frontends.{name}")
