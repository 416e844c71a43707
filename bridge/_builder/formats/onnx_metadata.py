"""Metadata as an ONNX model holds it."""

import base64
from contextlib import suppress

from onnx import ModelProto, helper

from bridge._runtime.metadata import TFLITE_METADATA, Metadata

_BINARY = "bridge-base64:"  # a property holds only text
_STALE = ("onnx.infer", "onnx.quant.pre_process")  # onnxruntime's tools skip the steps that these record


def read(model: ModelProto, cut: bool) -> Metadata:
    stale = (*_STALE, TFLITE_METADATA) if cut else _STALE
    return Metadata(
        {_text(entry.key): _bytes(entry.value) for entry in model.metadata_props if entry.key not in stale},
        _text(model.doc_string),
        model.model_version,
        _text(model.domain),
        _text(model.graph.name),
        _text(model.graph.doc_string),
    )


def write(model: ModelProto, metadata: Metadata) -> None:
    helper.set_model_props(model, {key: _property(data) for key, data in metadata.entries.items()})
    for message, field, value in (
        (model, "doc_string", metadata.description),
        (model, "model_version", metadata.model_version),
        (model, "domain", metadata.domain),
        (model.graph, "name", metadata.graph_name),
        (model.graph, "doc_string", metadata.graph_description),
    ):
        if value:
            setattr(message, field, value)


def _text(value: str | bytes) -> str:
    """Protobuf gives bytes for a string that is not UTF-8."""
    return value if isinstance(value, str) else value.decode(errors="replace")


def _bytes(value: str | bytes) -> bytes:
    if isinstance(value, bytes):
        return value
    if value.startswith(_BINARY):
        with suppress(ValueError):
            return base64.b64decode(value.removeprefix(_BINARY), validate=True)
    return value.encode()


def _property(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return _BINARY + base64.b64encode(data).decode()
