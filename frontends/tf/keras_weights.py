"""Fills a Keras model from weights that are stored apart from it."""

import io
import math
import re
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from bridge._errors import BridgeError
from bridge.frontends.tf.checkpoints import Checkpoint

_OF_A_LAYER = re.compile(r"layers/(?!.*(optimizer|metric))")  # a nested model may have been compiled
_OLD_LAYERS = "_layer_checkpoint_dependencies"


def checked(data: bytes) -> bytes:
    """An HDF5 file that points into no other, with its paths as Keras writes them today."""
    with h5py.File(buffer := io.BytesIO(data), "r+") as file:

        def outside(name: str, link: Any) -> str | None:
            if not isinstance(link, h5py.HardLink):
                return name
            entry = file[name]
            return name if isinstance(entry, h5py.Dataset) and (entry.external or entry.is_virtual) else None

        if (name := file.visititems_links(outside)) is not None:
            raise BridgeError(f"its entry {name!r} is a link, or is stored in another file")
        if "layer_names" not in file.attrs:  # that older layout has the user's names
            for name in sorted(name for name in file if "\\" in name):  # written on Windows
                file.move(name, name.replace("\\", "/"))
            for name in reversed(_names(file)):
                if name.rpartition("/")[2] == _OLD_LAYERS:
                    _renumber(file[name].parent)
    return buffer.getvalue()


def _names(file: Any) -> list[str]:
    names: list[str] = []
    file.visit(names.append)
    return names


def _renumber(model: Any) -> None:
    """Keras 2.13 had another name for a model's layers, and counted those with weights twice."""
    counts: Counter[str] = Counter()
    for name in sorted(model[_OLD_LAYERS], key=lambda name: (len(name), name)):
        kind = re.sub(r"_\d+$", "", name)
        model.move(f"{_OLD_LAYERS}/{name}", f"layers/{kind}_{counts[kind]}".removesuffix("_0"))
        counts[kind] += 1


def joined(shards: Iterable[bytes]) -> bytes:
    with h5py.File(buffer := io.BytesIO(), "w") as whole:
        for data in shards:
            with h5py.File(io.BytesIO(data)) as shard:
                for name in (name for name in _names(shard) if name not in whole):
                    shard.copy(name, whole, name)
    return buffer.getvalue()


def from_h5(model: Any, data: bytes) -> None:
    """`data` has been checked. Keras tells the two layouts apart by the file's name."""
    with tempfile.TemporaryDirectory() as folder, h5py.File(io.BytesIO(data)) as file:
        is_old = "layer_names" in file.attrs or "model_weights" in file
        (copy := Path(folder, "old.h5" if is_old else "new.weights.h5")).write_bytes(data)
        model.load_weights(str(copy))
        stored = [file[name] for name in _names(file) if _OF_A_LAYER.match(name) and not is_old]
        count = sum(x.size for x in stored if isinstance(x, h5py.Dataset) and x.dtype.kind == "f")
    if count > (own := sum(math.prod(x.shape) for x in model.variables)):  # Keras skips the rest in silence
        raise ValueError(f"they are {count} numbers, and the model has {own}")


def from_checkpoint(model: Any, checkpoint: Checkpoint) -> None:
    """What Keras 2's `save_weights` writes for a name without `.h5`."""
    keys = [key for key in checkpoint.reader.get_variable_to_shape_map() if "OPTIMIZER_SLOT" not in key]
    status = model.load_weights(checkpoint.path).expect_partial()
    status.assert_existing_objects_matched()
    stored = {key.partition("/")[0] for key in keys if key.startswith("layer_with_weights-")}
    if len(stored) > (own := sum(bool(layer.weights) for layer in model.layers)):
        raise ValueError(f"they are those of {len(stored)} layers, and the model has {own}")


def from_arrays(model: Any, arrays: Mapping[str, np.ndarray]) -> None:
    """A name is a path in the newer HDF5 layout, or else a layer's name, any scopes, and a weight's."""
    if any("/vars/" in name for name in arrays):
        with h5py.File(buffer := io.BytesIO(), "w") as file:
            file.update(arrays)
            file.require_group("vars")
        return from_h5(model, checked(buffer.getvalue()))
    layers, queues = {layer.name: layer for layer in _layers(model)}, defaultdict(list)
    for name in sorted(arrays, key=lambda name: "/backward_" in name):
        *scopes, last = name.split("/")
        queues[next((scope for scope in scopes if scope in layers), None), last].append(name)
    for layer in layers.values():
        for weight in layer.weights:
            last = weight.name.rpartition("/")[2].removesuffix(":0")
            if not (queue := queues[layer.name, last]):
                raise ValueError(f"they lack the {last!r} of {layer.name!r}")
            if (array := arrays[name := queue.pop(0)]).shape != tuple(weight.shape):
                raise ValueError(f"{name!r} has the shape {list(array.shape)}, not {list(weight.shape)}")
            weight.assign(array)
    if unused := [name for queue in queues.values() for name in queue]:
        raise ValueError(f"the model has no place for {unused[:8]}")


def _layers(model: Any) -> Iterator[Any]:
    for layer in model.layers:
        yield from _layers(layer) if hasattr(layer, "layers") else [layer]
