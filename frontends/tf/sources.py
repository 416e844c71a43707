"""Tells the kinds of TensorFlow source apart, and reads each into a `Model`."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from google.protobuf.message import DecodeError

from bridge._errors import BridgeError
from bridge._native_logs import without_native_logs
from bridge.frontends.request import Request
from bridge.frontends.tf import keras_files, keras_models, keras_process, live, saved_models
from bridge.frontends.tf.model import Model
from bridge.frontends.tf.tables import Assets
from bridge.frontends.tf.tensorflow import quietly, tf

_SAVED_MODEL = rb"\x08\x01|(\xef\xbb\xbf)?\s*(#.*\n\s*)*(saved_model_schema_version|meta_graphs)\b"
_TEXT = rb"(\xef\xbb\xbf)?\s*(#|(node|library|versions|saved_model_schema_version|meta_graphs)\s*[:{<])"


def load(source: Any, request: Request) -> Model:
    with quietly():
        if isinstance(source, Path | bytes):
            if keras_files.is_one(source) and _sees_gpu():
                return keras_process.load(source, request)
            folder, source = source.parent if isinstance(source, Path) else None, open_file(source, request)
            if isinstance(source, tf.compat.v1.GraphDef):
                return replace(live.load(source, request), assets=Assets(folder))
        if isinstance(source, Model):
            return source
        if request.signature is not None or not keras_models.is_model(source):
            return live.load(source, request)
        return keras_models.trace(source, request)


def _sees_gpu() -> bool:
    with without_native_logs():
        return bool(tf.config.get_visible_devices("GPU"))


def open_file(source: Path | bytes, request: Request) -> Any:
    """A Keras model, a GraphDef, or the `Model` of a SavedModel."""
    if keras_files.is_one(source):
        return keras_files.load(source)
    if isinstance(source, Path) and source.is_dir():
        source = _saved_model_in(source)
    data = source.read_bytes() if isinstance(source, Path) else source
    path = source if isinstance(source, Path) else None
    if re.match(_SAVED_MODEL, data):
        from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

        return saved_models.load(_parse(data, SavedModel()), path and path.parent, request.signature)
    return _parse(data, tf.compat.v1.GraphDef())


def _saved_model_in(folder: Path) -> Path:
    for name in ("saved_model.pb", "saved_model.pbtxt"):
        if (folder / name).is_file():
            return folder / name
    if any(folder.glob("*.index")):
        raise BridgeError("it is a checkpoint, which holds weights and no model; export a SavedModel")
    raise BridgeError("the folder holds no saved_model.pb")


def _parse(data: bytes, message: Any) -> Any:
    kind = message.DESCRIPTOR.name
    try:
        if re.match(_TEXT, data):
            return text_format.Parse(data.decode("utf-8-sig"), message, allow_unknown_field=True)
        message.ParseFromString(data)
    except (DecodeError, text_format.ParseError, UnicodeDecodeError, RecursionError) as error:
        raise BridgeError(f"it is not a TensorFlow {kind}, or it is cut short") from error
    return message
