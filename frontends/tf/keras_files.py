"""Loads a `.keras`, `.h5` or JSON file with the generation of Keras that wrote it."""

import io
import json
import random
import tempfile
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import h5py
import numpy as np

from bridge._builder.graph import limits
from bridge._errors import BridgeError, import_with_extras
from bridge._files import file_inside
from bridge._native_logs import without_native_logs
from bridge.frontends.formats import blamed, format_of, head
from bridge.frontends.tf import checkpoints, keras_configs, keras_models, keras_vocabularies, keras_weights
from bridge.frontends.tf.keras_history import Writer, restored, writer_of
from bridge.frontends.tf.tensorflow import tf

_METADATA, _CONFIG, _WEIGHTS = _PARTS = ("metadata.json", "config.json", "model.weights.h5")
_LARGEST_EXPANSION = 2000  # of a zip's size. Weights are stored as they are, or shrink a little.
_UNLOADABLE = "Keras cannot load it"


def is_one(source: Path | bytes) -> bool:
    if isinstance(source, Path) and source.is_dir():
        return (source / _CONFIG).is_file() and (source / _WEIGHTS).is_file()
    return head(source).startswith((b"PK\x03\x04", b"\x89HDF"))


def load(source: Path | bytes) -> Any:
    path, content = source if isinstance(source, Path) else None, _content(source)
    with _failing_as(_UNLOADABLE):
        return _from_h5(content, path) if isinstance(content, bytes) else _from_archive(content, path)


def from_json(document: Mapping[str, Any], path: Path | None, weights: Path | Mapping[str, Any]) -> Any:
    """The model that `to_json` or TensorFlow.js describes."""
    if isinstance(weights, Path):  # a checkpoint is several files
        held = sum(x.stat().st_size for x in (*weights.glob("*"), *weights.parent.glob("*")) if x.is_file())
    else:
        held = sum(x.size for x in weights.values())
    with _failing_as(_UNLOADABLE):
        keras = _keras(writer := writer_of(document))
        config = keras_configs.prepared(document.get("model_config", document), keras, writer, path)
        is_whole = writer.numbers < (3,) or "model_config" not in document
        build = keras.models.model_from_json if is_whole else _without_modules
        return fill(_loaded(partial(build, json.dumps(config)), keras, writer, held), weights)


def _without_modules(text: str) -> Any:
    """Of Keras 3, as TensorFlow.js has it from a `.keras` file or, in an older dialect, from an `.h5`."""
    import keras
    from keras.src.legacy.saving import json_utils, saving_options, saving_utils

    if "build_config" in json.loads(text):
        known = {"Sequential": keras.Sequential, "Functional": keras.src.models.Functional}
        known |= vars(keras.layers) | vars(keras.dtype_policies)
        return keras.models.model_from_json(text, known)
    with saving_options.keras_option_scope(use_legacy_config=True):
        return saving_utils.model_from_config(json_utils.decode(text))


def fill(model: Any, weights: Path | Mapping[str, Any]) -> Any:
    """The model, with the weights of any file that Keras writes, or with arrays by name."""
    if not isinstance(weights, Path):
        with _failing_as("its shards do not fit its layers"):
            keras_weights.from_arrays(model, weights)
        return model
    with (
        blamed(weights),
        _failing_as("the weights are damaged, or do not fit the model"),
        without_native_logs(),
    ):
        format_of(weights)  # for its words on a missing file, a web page and the like
        if is_one(weights):
            content = _content(weights)
            keras_weights.from_h5(model, content if isinstance(content, bytes) else content[_WEIGHTS])
        elif b'"weight_map"' in head(weights):
            keras_weights.from_h5(model, keras_weights.joined(_shards(weights)))
        elif prefix := checkpoints.prefix_of(weights):
            keras_weights.from_checkpoint(model, checkpoints.Checkpoint(prefix))
        else:
            raise BridgeError("it is not a file of Keras weights")
    return model


@contextmanager
def _failing_as(failure: str) -> Iterator[None]:
    try:
        yield
    except (BridgeError, FileNotFoundError):
        raise
    except Exception as error:  # Keras, h5py and zipfile raise all kinds for a damaged file
        raise BridgeError(f"{failure}: {type(error).__name__}: {str(error)[:600]}") from error


def _content(source: Path | bytes) -> Any:
    """An HDF5 file, or else the parts of a `.keras` file or folder by name. Each is checked."""
    if isinstance(source, Path) and source.is_dir():
        names = (*_PARTS, *keras_vocabularies.in_folder(source))
        return {name: _checked(name, (source / name).read_bytes()) for name in names}
    data = source.read_bytes() if isinstance(source, Path) else source
    with _failing_as("it is damaged or cut short"):
        return _unzipped(data) if data.startswith(b"PK") else keras_weights.checked(data)


def _checked(name: str, data: bytes) -> bytes:
    with _failing_as(f"its {name!r} is damaged or cut short"):
        if name.endswith(".json"):
            json.loads(data)
        return keras_weights.checked(data) if name.endswith(".h5") else data


def _shards(index: Path) -> Iterator[bytes]:
    """The files that a `.weights.json` lists. A layer's weights may be in several."""
    for name in sorted(set(tf.nest.flatten(json.loads(index.read_bytes())["weight_map"]))):
        with _failing_as(f"its shard {name!r} is damaged or cut short"):
            yield keras_weights.checked(file_inside(index.parent, name, "shard").read_bytes())


def _loaded(build: Callable[[], Any], keras: Any, writer: Writer, held: int) -> Any:
    """Building layers draws seeds and counts names, and the caller's next layers must not notice."""
    seeds, names = random.getstate(), {}
    vocabularies = keras_vocabularies.read_as_written() if writer.numbers >= (3,) else nullcontext()
    if writer.numbers >= (3,):
        from keras.src.backend.common.global_state import get_global_attribute

        names = get_global_attribute("object_name_uids", defaultdict(int), set_to_default=True)
    try:
        with patch.dict(names), vocabularies, _within_limits(keras, held), without_native_logs():
            return restored(build(), keras, writer)
    finally:
        random.setstate(seeds)


def _within_limits(keras: Any, held: int) -> Any:
    """Keras allocates the weights that a config asks for before it sees that the files lack them."""
    add_weight, sizes = keras.layers.Layer.add_weight, []

    def checked(layer: Any, *args: Any, **options: Any) -> Any:
        shape = options.get("shape")
        sizes.append(1 if shape is None else int(np.prod(shape, dtype=float)))
        limits.check_size([max(sum(sizes) - held, 0)], allocated=True)
        return add_weight(layer, *args, **options)

    return patch.object(keras.layers.Layer, "add_weight", checked)


def _from_copy(file: Path, keras: Any, writer: Writer) -> Any:
    load = partial(keras.models.load_model, file, compile=False, safe_mode=True)
    return _loaded(load, keras, writer, file.stat().st_size)


def _unzipped(data: bytes) -> dict[str, bytes]:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        if missing := [name for name in _PARTS if name not in archive.namelist()]:
            raise BridgeError(f"it is a zip file, and not a Keras model: it lacks {missing}")
        names = [*_PARTS, *keras_vocabularies.among(archive.namelist())]
        if sum(archive.getinfo(name).file_size for name in names) > _LARGEST_EXPANSION * len(data):
            raise BridgeError("it unpacks to far more than a model could")
        return {name.replace("\\", "/"): _checked(name, archive.read(name)) for name in names}


def _from_archive(parts: dict[str, bytes], path: Path | None) -> Any:
    writer = Writer(json.loads(parts[_METADATA])["keras_version"])
    keras = _keras(writer)
    config = keras_configs.prepared(json.loads(parts[_CONFIG]), keras, writer, path)
    with tempfile.TemporaryDirectory() as folder:
        with zipfile.ZipFile(copy := Path(folder, "model.keras"), "w") as archive:
            for name, data in (parts | {_CONFIG: json.dumps(config).encode()}).items():
                archive.writestr(name, data)
        return _from_copy(copy, keras, writer)


def _from_h5(data: bytes, path: Path | None) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        (copy := Path(folder, "model.h5")).write_bytes(data)
        with h5py.File(copy, "r+") as file:
            if "model_config" not in file.attrs:
                raise BridgeError(
                    "it holds weights and no model; name the model's JSON file, and this one as weights="
                )
            writer = Writer(*(_text(file.attrs.get(key, "")) for key in ("keras_version", "backend")))
            keras, document = _keras(writer), json.loads(file.attrs["model_config"])
            file.attrs["model_config"] = json.dumps(keras_configs.prepared(document, keras, writer, path))
        return _from_copy(copy, keras, writer)


def _text(attribute: Any) -> str:
    return attribute.decode() if isinstance(attribute, bytes) else str(attribute)


def _keras(writer: Writer) -> Any:
    if writer.numbers < (3,):
        return import_with_extras("tf_keras")
    import keras

    keras_models.check_backend()
    return keras
