"""Tells a model's format from its content, never from its name, and hands it to that frontend."""

import os
import re
import stat
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from bridge._builder.programs.program import Program
from bridge._errors import BridgeError, import_with_extras
from bridge.frontends.request import Request

# The package that defines a live model's class, or one of its bases.
_PACKAGES = {"onnx": "onnx", "onnx_ml_pb2": "onnx", "tensorflow": "tf", "keras": "tf", "tf_keras": "tf"}
JSON = rb'(\xef\xbb\xbf)?\s*"?\{(\s|\\n)*\\?"\w+\\?"\s*:'  # an object, perhaps inside a string
MISPLACED_WEIGHTS = "weights= is for a Keras file, or a TensorFlow graph that has variables"
_TABLE_END = bytes.fromhex("57fb808b247547db")
_NOT_MODELS = {
    rb"\Z": "it is empty",
    rb"version https://git-lfs": "it is a Git LFS pointer, not the model; run `git lfs pull`",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml)": "it is a web page; download the raw file",
    rb"\x1f\x8b|(?s:.{257})ustar": "it is an archive; unpack it first",
    rb"PK\x03\x04(?s:.{26})[^/]*/(data\.pkl|data/|archive_format)": "it is a PyTorch file already",
}
_FORMATS = {
    rb"....TFL3": "tflite",
    rb"\x08[\x02-\x7f]": "onnx",  # its IR version; a SavedModel starts with version 1
    rb"PK\x03\x04|\x89HDF|\x08\x01|model_checkpoint_path:": "tf",
    JSON: "tf",
    rb"(\xef\xbb\xbf)?\s*(#|(node|library|versions|saved_model_schema_version|meta_\w+)\b)": "tf",
    rb"[\x0a\x12\x22]": "tf",  # a GraphDef's nodes, library or versions
}


def read(model: Any, request: Request) -> Program:
    """A frontend's `read` takes a `Path`, bytes or a live object."""
    with blamed(model := normalised(model)):
        name = format_of(model)
        if request.weights and (name != "tf" or not isinstance(model, Path | bytes)):
            raise BridgeError(MISPLACED_WEIGHTS)
        return _frontend(name).read(model, request)


def op_counts(model: Any, weights: Path | None = None) -> Counter[str]:
    """How often the source uses each of its format's ops."""
    with blamed(model := normalised(model)):
        return _frontend(format_of(model)).op_counts(model, *filter(None, [weights]))


def tensorflow_node(node_def: bytes, name: str, inputs: Sequence[Any], ports: Collection[int]) -> Any:
    """Records a `NodeDef` that a file of another format holds, and gives its results by port."""
    return _frontend("tf.single_ops").converted(node_def, name, inputs, ports)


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
        if model.is_dir() or checkpoint_prefix(model):
            return "tf"
        if not stat.S_ISREG(model.stat().st_mode):  # a pipe would block, and a device never ends
            raise BridgeError("it is not a regular file")
        model = head(model)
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


def head(source: Path | bytes) -> bytes:
    """Enough of a file to tell what it is. A folder has none."""
    if isinstance(source, bytes) or not source.is_file():
        return source if isinstance(source, bytes) else b""
    with source.open("rb") as file:
        return file.read(512)


def checkpoint_prefix(path: Path) -> Path | None:
    """A checkpoint's files have no header, and the name that people know it by is only their prefix."""
    is_part = re.fullmatch(r"\.(index|meta|data-\d+-of-\d+)", path.suffix)
    prefix = path.with_suffix("") if is_part else path
    others = (Path(f"{prefix}.{ending}") for ending in ("index", "meta", "data-00000-of-00001"))
    if (is_part or not path.exists()) and any(file != path and file.is_file() for file in others):
        return prefix
    return prefix if _is_table(path) or _is_table(prefix) else None


def _is_table(path: Path) -> bool:
    """A checkpoint's index is one. Before TensorFlow 0.12, so was a whole checkpoint."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - len(_TABLE_END), 0))
        return file.read() == _TABLE_END


def _frontend(name: str) -> ModuleType:
    return import_with_extras(f"bridge.frontends.{name}")
