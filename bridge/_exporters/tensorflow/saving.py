"""Writes a SavedModel whose signatures have the source's keys and names."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from bridge._errors import BridgeError
from bridge._exporters.tensorflow.module import Model
from bridge._exporters.tensorflow.tensors import tf
from bridge._folders import staged_folder

_GRAPHS = ("saved_model.pb", "saved_model.pbtxt")
_PARTS = (*_GRAPHS, "variables", "assets", "debug", "fingerprint.pb", "keras_metadata.pb")


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Where to write a SavedModel that then replaces the one at `path`, if there is one."""
    is_free = not path.exists() or (path.is_dir() and not any(path.iterdir()))
    if not is_free and not any((path / name).is_file() for name in _GRAPHS):
        raise BridgeError(f"{str(path)!r} is not a SavedModel, and would be replaced; name a new folder")
    with staged_folder(path, _PARTS) as draft:
        yield draft


def save(model: Model, path: Path) -> None:
    graph = model._graph
    aliases = graph.program.metadata.signatures or {"serving_default": ({}, {})}

    def signature(outputs: Mapping[str, str]) -> Any:
        names = [_alias(name, outputs) for name in graph.outputs]
        return graph.function(lambda *x: dict(zip(names, tf.nest.flatten(graph.call(*x)), strict=True)))

    with staged(path) as draft:
        try:
            tf.saved_model.save(model, str(draft), {key: signature(y) for key, (_, y) in aliases.items()})
        except tf.errors.OpError as error:
            raise BridgeError(f"cannot write {str(path)!r}: {error.message}") from error
        renames = {
            key: {argument: _alias(name, inputs) for name, argument in graph.arguments.items()}
            for key, (inputs, _) in aliases.items()
        }
        if any(old != new for names in renames.values() for old, new in names.items()):
            _rename_inputs(draft, renames)


def _alias(name: str, aliases: Mapping[str, str]) -> str:
    return next((alias for alias, own in aliases.items() if own == name), name)


def _rename_inputs(folder: Path, renames: Mapping[str, Mapping[str, str]]) -> None:
    """TensorFlow writes only Python identifiers, and a server takes any name."""
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    saved = SavedModel.FromString((file := folder / _GRAPHS[0]).read_bytes())
    for key, names in renames.items():
        inputs = saved.meta_graphs[0].signature_def[key].inputs
        infos = {names[old]: info.SerializeToString() for old, info in inputs.items()}
        inputs.clear()
        for name, info in infos.items():
            inputs[name].ParseFromString(info)
    file.write_bytes(saved.SerializeToString())
    (folder / "fingerprint.pb").unlink(missing_ok=True)  # it describes the old bytes
