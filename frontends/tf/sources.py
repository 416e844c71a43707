"""Tells the kinds of TensorFlow source apart, and reads each into a `Model`."""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from google.protobuf.message import DecodeError

from bridge._errors import BridgeError
from bridge._native_logs import without_native_logs
from bridge.frontends.formats import JSON, MISPLACED_WEIGHTS, blamed, format_of, head
from bridge.frontends.request import Request
from bridge.frontends.tf import (
    checkpoints,
    keras_files,
    keras_models,
    keras_process,
    live,
    saved_models,
    tfjs,
)
from bridge.frontends.tf.model import Model
from bridge.frontends.tf.tables import Assets
from bridge.frontends.tf.tensorflow import quietly, tf

_SAVED_MODEL = rb"\x08\x01|(\xef\xbb\xbf)?\s*(#.*\n\s*)*(saved_model_schema_version|meta_graphs)\b"
_META_GRAPH = rb"\n[\x80-\xff]*[\x00-\x7f]\x12|\s*meta_info_def\b"  # a node would start with its name
_TEXT = rb"(\xef\xbb\xbf)?\s*(#|(node|library|versions|saved_model_schema_version|meta_\w+)\s*[:{<])"
_IN_FOLDERS = ("saved_model.pb", "saved_model.pbtxt", "model.json")


def load(source: Any, request: Request) -> Model:
    with quietly():
        if isinstance(source, Path | bytes):
            if (keras_files.is_one(source) or _is_json(_named(source))) and _sees_gpu():
                return keras_process.load(source, request)
            source = open_file(source, request)
        if isinstance(source, Model):
            return source
        if request.signature is not None or not keras_models.is_model(source):
            return live.load(source, request)
        return keras_models.trace(source, request)


def _sees_gpu() -> bool:
    with without_native_logs():
        return bool(tf.config.get_visible_devices("GPU"))


def open_file(source: Path | bytes, request: Request) -> Any:
    """A Keras model or a `Model`."""
    if keras_files.is_one(source):
        model = keras_files.load(source)
        return keras_files.fill(model, request.weights) if request.weights else model
    source = _named(source)
    path = source if isinstance(source, Path) else None
    if path and (prefix := checkpoints.prefix_of(path)):
        return _from_checkpoint(prefix, request)
    if path and path.is_dir():
        raise BridgeError("the folder holds no saved_model.pb, model.json, checkpoint or whole Keras model")
    data = source.read_bytes() if isinstance(source, Path) else source
    if _is_json(data):
        return _from_json(_document(data), path, request)
    if re.match(_SAVED_MODEL, data):
        from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

        _refuse_weights(request)
        return saved_models.load(_parse(data, SavedModel()), path and path.parent, request.signature)
    return _from_graph(data, path, request)


def is_tfjs(source: Path | bytes) -> bool:
    path = _named(source)
    return isinstance(path, Path) and _is_json(path) and "modelTopology" in _document(path.read_bytes())


def _named(source: Path | bytes) -> Path | bytes:
    """The file that a folder stands for."""
    if not isinstance(source, Path):
        return source
    files = (source / name for name in _IN_FOLDERS[: 2 if any(source.glob("*.meta")) else 3])
    return next(filter(Path.is_file, files), source)


def _refuse_weights(request: Request) -> None:
    if request.weights:
        raise BridgeError(MISPLACED_WEIGHTS)


def _from_checkpoint(prefix: Path, request: Request) -> Model:
    with blamed(graph := checkpoints.graph_file(prefix)):
        format_of(data := graph.read_bytes())  # for its words on an empty file, a Git LFS pointer and so on
        return _from_graph(data, graph, replace(request, weights=request.weights or prefix))


def _from_graph(data: bytes, path: Path | None, request: Request) -> Model:
    meta = _parse(data, tf.compat.v1.MetaGraphDef()) if re.match(_META_GRAPH, data) else None
    graph_def = meta.graph_def if meta else _parse(data, tf.compat.v1.GraphDef())
    model = replace(live.load(graph_def, request), assets=Assets(path and path.parent))
    if not meta and not any(node.op in checkpoints.VARIABLES for node in graph_def.node):
        _refuse_weights(request)
    elif request.weights:
        if (prefix := checkpoints.prefix_of(request.weights)) is None:
            raise BridgeError(f"there is no checkpoint at {str(request.weights)!r}")
        checkpoints.restore(model, checkpoints.Checkpoint(prefix), meta)
    elif meta:
        index = repr(f"{path.stem}.index") if path else "its index"
        raise BridgeError(f"it is a checkpoint's graph, and {index} is missing; name the rest with weights=")
    return model


def _is_json(source: Path | bytes) -> bool:
    return bool(re.match(JSON, head(source)))


def _document(data: bytes) -> dict[str, Any]:
    try:
        document = json.loads(data)
        return json.loads(document) if isinstance(document, str) else document  # json.dump(model.to_json())
    except (ValueError, RecursionError) as error:
        raise BridgeError(f"its JSON is damaged or cut short: {error}") from error


def _from_json(document: dict[str, Any], path: Path | None, request: Request) -> Any:
    if request.signature is not None:
        raise BridgeError("only a SavedModel has signatures; choose tensors with inputs= and outputs=")
    topology, weights = document.get("modelTopology", document), request.weights
    if not (isinstance(topology, dict) and topology.keys() & {"node", "class_name", "model_config"}):
        raise BridgeError("it is JSON, and not a Keras or TensorFlow.js model")
    if document.get("weightsManifest") is not None:
        _refuse_weights(request)
        arrays = tfjs.weights(document, path and path.parent)
        if "node" not in topology:
            return keras_files.from_json(topology, path, arrays)
        return tfjs.graph_model(document, arrays)
    if weights is None:
        beside = sorted(x.name for x in path.parent.glob("*") if x.suffix in (".h5", ".hdf5")) if path else []
        hint = f", such as {beside[0]!r}" if beside else ""
        raise BridgeError(f"it describes a model and holds no weights; name their file with weights={hint}")
    return keras_files.from_json(topology, path, weights)


def _parse(data: bytes, message: Any) -> Any:
    kind = message.DESCRIPTOR.name
    try:
        if re.match(_TEXT, data):
            return text_format.Parse(data.decode("utf-8-sig"), message, allow_unknown_field=True)
        message.ParseFromString(data)
    except (DecodeError, text_format.ParseError, UnicodeDecodeError, RecursionError) as error:
        raise BridgeError(f"it is not a TensorFlow {kind}, or it is cut short") from error
    return message
