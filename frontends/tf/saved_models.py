"""Reads a SavedModel from its messages and checkpoint. None of its graphs is run."""

import re
import tempfile
import weakref
from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from bridge._builder.graph.constants import from_numpy
from bridge._errors import BridgeError
from bridge.frontends.request import check_names
from bridge.frontends.tf import gradient_functions, saved_training
from bridge.frontends.tf.graph import Nodes, Ref, origin
from bridge.frontends.tf.model import Model
from bridge.frontends.tf.tables import Assets
from bridge.frontends.tf.tensorflow import tf
from bridge.frontends.tf.variables import Variable, kind_of

DEFAULT_SIGNATURE = "serving_default"
_READER_ERRORS = (tf.errors.OpError, ValueError, IndexError, RuntimeError)
_VARIABLES = ("VarHandleOp", "Variable", "VariableV2")


def choose_signature(available: Any, wanted: str | None) -> str | None:
    names = sorted(name for name in available if not name.startswith("__saved_model"))
    if wanted is not None:
        check_names([wanted], names, "signature")
        return wanted
    if len(names) > 1 and DEFAULT_SIGNATURE not in names:
        raise BridgeError(f"choose one of its signatures with signature=: {names}")
    return DEFAULT_SIGNATURE if DEFAULT_SIGNATURE in names else next(iter(names), None)


def load(saved: Any, folder: Path | None, signature: str | None) -> Model:
    if not saved.meta_graphs:
        raise BridgeError("the SavedModel holds no graph")
    meta = max(
        saved.meta_graphs,
        key=lambda meta: (
            signature in meta.signature_def if signature else 0,
            meta.meta_info_def.tags == ["serve"],
        ),
    )
    model = Model(meta.graph_def, saver=meta.saver_def, find_gradient=partial(gradient_functions.saved, meta))
    if (name := choose_signature(meta.signature_def, signature)) is not None:
        definition, model.signature = meta.signature_def[name], name
        model.inputs, model.outputs = _tensors(definition.inputs), _tensors(definition.outputs)
        model.declared = {ref: definition.inputs[key].tensor_shape for key, ref in model.inputs.items()}
    elif meta.HasField("object_graph_def"):
        raise BridgeError("it was saved without signatures; load it, and pass one of its functions instead")
    checkpoint = _Checkpoint(folder, meta)
    model.assets = Assets(folder, _asset_files(meta), checkpoint.array)
    restored = list(_restored(model.nodes))
    if meta.HasField("object_graph_def"):
        restored += _originals(model.nodes, restored)
    for node, key, part in restored:
        name = node.attr("shared_name") or node.name
        kind = kind_of(name, trains=not checkpoint.trainable.isdisjoint((key, node.name)))
        read = partial(checkpoint.read, key, part)
        model.variables[node.name] = Variable(name, read, kind, is_tensor=node.op != "VarHandleOp")
    saved_training.mark(model, meta, folder)
    return model


def _asset_files(meta: Any) -> dict[str, str]:
    from tensorflow.core.protobuf.meta_graph_pb2 import AssetFileDef

    listed = meta.collection_def.get("saved_model_assets")  # TF1's place for them
    older = [AssetFileDef.FromString(entry.value) for entry in listed.any_list.value] if listed else []
    return {Ref.parse(x.tensor_info.name).node: x.filename for x in (*older, *meta.asset_file_def)}


def _tensors(infos: Any) -> dict[str, Ref]:
    for key in infos:
        if not infos[key].name:
            raise BridgeError(f"{key!r} is a sparse or ragged tensor, which is not supported")
    return {key: Ref.parse(infos[key].name) for key in sorted(infos)}


def _restored(nodes: Nodes) -> Iterator[tuple[Any, str, str]]:
    """Each variable's node, key and slice, from the part of the graph that would restore it."""
    for node in nodes.values():
        if node.op in ("Assign", "AssignVariableOp") and len(node.inputs) == 2:
            target, value = (origin(nodes, ref) for ref in node.inputs)
            variable, restore = nodes.get(target.node), nodes.get(value.node)
            if variable and restore and variable.op in _VARIABLES and restore.op == "RestoreV2":
                texts = [_text(nodes, ref, value.port) for ref in restore.inputs[1:]]
                if len(texts) == 2:
                    yield variable, *texts  # type: ignore[misc]


def _originals(nodes: Nodes, restored: list[tuple[Any, str, str]]) -> list[tuple[Any, str, str]]:
    """`tf.saved_model.save` stores copies of Keras 3's variables, and its signatures read the originals."""
    entries, found = {node.name: entry for node, *entry in restored}, []
    for node in nodes.values():
        if node.op == "AssignVariableOp" and len(node.inputs) == 2 and node.inputs[0].node in entries:
            read = nodes.get(node.inputs[1].node)
            if read and read.op == "ReadVariableOp" and len(read.inputs) == 1:
                source = nodes.get(read.inputs[0].node)
                if source and source.op == "VarHandleOp" and source.name not in entries:
                    key, part = entries[node.inputs[0].node]
                    found.append((source, key, part))
    return found


def _text(nodes: Nodes, ref: Ref, index: int) -> str:
    node = nodes.get(origin(nodes, ref).node)
    texts = getattr(node and node.attr("value"), "string_val", None) or [b""]
    return texts[min(index, len(texts) - 1)].decode(errors="replace")


def variables_prefix(folder: Path, reader: object) -> str:
    """TensorFlow takes the path for a pattern too. If it is one, a link stands in while `reader` lives."""
    variables = folder.resolve() / "variables"
    if not re.search(r"[*?[\\]", variables.as_posix()):
        return str(variables / "variables")
    links = tempfile.TemporaryDirectory()
    weakref.finalize(reader, links.cleanup)
    (link := Path(links.name, "variables")).symlink_to(variables, target_is_directory=True)
    return str(link / "variables")


class _Checkpoint:
    def __init__(self, folder: Path | None, meta: Any) -> None:
        self._folder, self._meta = folder, meta

    @cached_property
    def _reader(self) -> Any:
        if self._folder is None or not (self._folder / "variables" / "variables.index").is_file():
            raise BridgeError("its variables are missing; pass the SavedModel's whole folder")
        try:
            return tf.compat.v1.train.NewCheckpointReader(variables_prefix(self._folder, self))
        except _READER_ERRORS as error:
            raise BridgeError(f"its variables cannot be read: {error}") from error

    def array(self, key: str) -> Any:
        try:
            return self._reader.get_tensor(key)
        except _READER_ERRORS as error:
            raise BridgeError(f"its variable {key!r} cannot be read: {error}") from error

    def read(self, key: str, part: str) -> Tensor:
        """A partitioned variable's `part` is its whole shape and then its slices: "10 4 0,5:-"."""
        tensor = from_numpy(np.asarray(self.array(key)))
        for axis, extent in enumerate(part.rpartition(" ")[2].split(":") if part else ()):
            if extent != "-":
                tensor = tensor.narrow(axis, *map(int, extent.split(","))).clone()
        return tensor

    @cached_property
    def trainable(self) -> set[str]:
        """Checkpoint keys for TF2, and node names for TF1."""
        from tensorflow.core.framework.variable_pb2 import VariableDef
        from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph

        if not (objects := self._meta.object_graph_def.nodes):
            listed = self._meta.collection_def["trainable_variables"].bytes_list.value
            return {Ref.parse(VariableDef.FromString(entry).variable_name).node for entry in listed}
        # A frozen Keras 2 layer's variables still call themselves trainable. The model's own list is right.
        lists = [child.node_id for child in objects[0].children if child.local_name == "trainable_variables"]
        ids = {child.node_id for i in lists if i < len(objects) for child in objects[i].children}
        ids = ids if lists else {i for i, entry in enumerate(objects) if entry.variable.trainable}
        tracked = TrackableObjectGraph.FromString(self.array("_CHECKPOINTABLE_OBJECT_GRAPH")).nodes
        return {value.checkpoint_key for i in ids if i < len(tracked) for value in tracked[i].attributes}
