"""Loads a `.keras` or `.h5` file with the generation of Keras that wrote it."""

import io
import json
import random
import tempfile
import zipfile
from collections import defaultdict
from contextlib import nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

import h5py

from bridge._errors import BridgeError, import_with_extras
from bridge._native_logs import without_native_logs
from bridge.frontends.tf import keras_configs, keras_models, keras_vocabularies
from bridge.frontends.tf.keras_history import Writer, restored

_METADATA, _CONFIG, _WEIGHTS = _PARTS = ("metadata.json", "config.json", "model.weights.h5")
_LARGEST_EXPANSION = 2000  # of a zip's size. Weights are stored as they are, or shrink a little.


def is_one(source: Path | bytes) -> bool:
    if isinstance(source, Path):
        if source.is_dir():
            return (source / _CONFIG).is_file() and (source / _WEIGHTS).is_file()
        with source.open("rb") as file:
            source = file.read(4)
    return source.startswith((b"PK\x03\x04", b"\x89HDF"))


def load(source: Path | bytes) -> Any:
    path = source if isinstance(source, Path) else None
    if path and path.is_dir():
        source = _zipped(
            {name: (path / name).read_bytes() for name in (*_PARTS, *keras_vocabularies.in_folder(path))}
        )
    data = source.read_bytes() if isinstance(source, Path) else source
    try:
        return _from_archive(_unzipped(data), path) if data.startswith(b"PK") else _from_h5(data, path)
    except BridgeError:
        raise
    except Exception as error:  # Keras, h5py and zipfile raise all kinds for a damaged file
        raise BridgeError(f"Keras cannot load it: {type(error).__name__}: {str(error)[:600]}") from error


def _loaded(file: Path, keras: Any, writer: Writer) -> Any:
    """Building layers draws seeds and counts names, and the caller's next layers must not notice."""
    seeds, names = random.getstate(), {}
    vocabularies = keras_vocabularies.read_as_written() if writer.numbers >= (3,) else nullcontext()
    if writer.numbers >= (3,):
        from keras.src.backend.common.global_state import get_global_attribute

        names = get_global_attribute("object_name_uids", defaultdict(int), set_to_default=True)
    try:
        with patch.dict(names), vocabularies, without_native_logs():
            return restored(keras.models.load_model(file, compile=False, safe_mode=True), keras, writer)
    finally:
        random.setstate(seeds)


def _unzipped(data: bytes) -> dict[str, bytes]:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        if missing := [name for name in _PARTS if name not in archive.namelist()]:
            raise BridgeError(f"it is a zip file, and not a Keras model: it lacks {missing}")
        names = [*_PARTS, *keras_vocabularies.among(archive.namelist())]
        if sum(archive.getinfo(name).file_size for name in names) > _LARGEST_EXPANSION * len(data):
            raise BridgeError("it unpacks to far more than a model could")
        return {name.replace("\\", "/"): archive.read(name) for name in names}


def _zipped(parts: dict[str, bytes]) -> bytes:
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, data in parts.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def _from_archive(parts: dict[str, bytes], path: Path | None) -> Any:
    writer = Writer(json.loads(parts[_METADATA])["keras_version"])
    keras = _keras(writer)
    config = keras_configs.prepared(json.loads(parts[_CONFIG]), keras, writer, path)
    with h5py.File(io.BytesIO(parts[_WEIGHTS])) as weights:
        _check_self_contained(weights)
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "model.keras")
        copy.write_bytes(_zipped({**parts, _CONFIG: json.dumps(config).encode()}))
        return _loaded(copy, keras, writer)


def _from_h5(data: bytes, path: Path | None) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "model.h5")
        copy.write_bytes(data)
        with h5py.File(copy, "r+") as file:
            _check_self_contained(file)
            if "model_config" not in file.attrs:
                raise BridgeError(
                    "it holds weights and no model; load them into the model in Keras, and pass that"
                )
            version, backend = (_text(file.attrs.get(key, "")) for key in ("keras_version", "backend"))
            writer = Writer(version, backend)
            keras = _keras(writer)
            config = keras_configs.prepared(
                json.loads(_text(file.attrs["model_config"])), keras, writer, path
            )
            file.attrs["model_config"] = json.dumps(config)
        return _loaded(copy, keras, writer)


def _text(attribute: Any) -> str:
    return attribute.decode() if isinstance(attribute, bytes) else str(attribute)


def _keras(writer: Writer) -> Any:
    if writer.numbers < (2,):
        raise BridgeError(
            f"it was written by Keras {writer.version or '1'}; files from Keras 2.0 on are supported"
        )
    if writer.numbers < (3,):
        return import_with_extras("tf_keras")
    import keras

    keras_models.check_backend()
    return keras


def _check_self_contained(file: Any) -> None:
    """HDF5 can point into other files, which would then be read as weights."""

    def check(name: str, link: Any) -> str | None:
        if isinstance(link, h5py.HardLink):
            entry = file[name]
            return name if isinstance(entry, h5py.Dataset) and (entry.external or entry.is_virtual) else None
        return name

    if (name := file.visititems_links(check)) is not None:
        raise BridgeError(f"its entry {name!r} is a link, or is stored in another file")
