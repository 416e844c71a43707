"""Reads a SavedModel from its messages and checkpoint. None of its graphs is run."""

from functools import partial
from pathlib import Path
from typing import Any

from bridge._errors import BridgeError
from bridge.frontends.request import check_names
from bridge.frontends.tf import checkpoints, gradient_functions, saved_training
from bridge.frontends.tf.checkpoints import Checkpoint
from bridge.frontends.tf.graph import Nodes, Ref
from bridge.frontends.tf.model import Model
from bridge.frontends.tf.tables import Assets
from bridge.frontends.tf.variables import Variable, kind_of

DEFAULT_SIGNATURE = "serving_default"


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
    checkpoint = Checkpoint(folder and folder / "variables" / "variables")
    model.assets = Assets(folder, _asset_files(meta), checkpoint.array)
    restored = list(checkpoints.restored(model.nodes))
    if meta.HasField("object_graph_def"):
        restored += _originals(model.nodes, restored)
    trainable = _trainable(meta, checkpoint) if restored else set()
    for node, key, part in restored:
        name = node.attr("shared_name") or node.name
        kind = kind_of(name, trains=not trainable.isdisjoint((key, node.name)))
        read = partial(checkpoint.read, node, key, part)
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


def _trainable(meta: Any, checkpoint: Checkpoint) -> set[str]:
    """Checkpoint keys for TF2, and node names for TF1."""
    from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph

    if not (objects := meta.object_graph_def.nodes):
        return checkpoints.trainable_nodes(meta)
    # A frozen Keras 2 layer's variables still call themselves trainable. The model's own list is right.
    lists = [child.node_id for child in objects[0].children if child.local_name == "trainable_variables"]
    ids = {child.node_id for i in lists if i < len(objects) for child in objects[i].children}
    ids = ids if lists else {i for i, entry in enumerate(objects) if entry.variable.trainable}
    tracked = TrackableObjectGraph.FromString(checkpoint.array("_CHECKPOINTABLE_OBJECT_GRAPH")).nodes
    return {value.checkpoint_key for i in ids if i < len(tracked) for value in tracked[i].attributes}
