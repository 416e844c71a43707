"""Finds a checkpoint's files, and gives a graph's variables their values from it."""

import re
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
from google.protobuf import text_format
from torch import Tensor

from bridge._builder.graph.constants import from_numpy
from bridge._errors import BridgeError
from bridge.frontends.formats import checkpoint_prefix, head
from bridge.frontends.tf import protos
from bridge.frontends.tf.graph import Node, Nodes, Ref, origin
from bridge.frontends.tf.model import Model
from bridge.frontends.tf.tensorflow import tf
from bridge.frontends.tf.variables import Variable, is_statistic, kind_of

VARIABLES = ("VarHandleOp", "Variable", "VariableV2")
_RESTORES = ("RestoreV2", "RestoreSlice")
_RECORD = b"model_checkpoint_path:"  # starts the file in which a saver lists what it has written
_READER_ERRORS = (tf.errors.OpError, ValueError, IndexError, RuntimeError)


def prefix_of(path: Path) -> Path | None:
    """Of the checkpoint that `path` names: by its prefix, by any of its files, or by its folder."""
    if path.is_dir():
        return _latest(path)
    return checkpoint_prefix(path) or (_latest(path.parent, path) if head(path).startswith(_RECORD) else None)


def _latest(folder: Path, record: Path | None = None) -> Path | None:
    """The record often has paths of another machine, so only their last part counts."""
    from tensorflow.python.training.checkpoint_state_pb2 import CheckpointState

    if head(record := record or folder / "checkpoint").startswith(_RECORD):
        try:
            latest = text_format.Parse(record.read_bytes().splitlines()[0], CheckpointState())
        except text_format.ParseError as error:
            raise BridgeError(f"{str(record)!r}: it is damaged or cut short") from error
        name = PureWindowsPath(latest.model_checkpoint_path).name
        if name.strip(".") and checkpoint_prefix(folder / name):
            return folder / name
    found = sorted({path.stem for path in folder.glob("*.index")} or {p.stem for p in folder.glob("*.meta")})
    if len(found) > 1:
        raise BridgeError(f"the folder holds several checkpoints; name one of {found}")
    return folder / found[0] if found else None


def graph_file(prefix: Path) -> Path:
    """A saver may write the graph only once, and an Estimator writes it as text too."""
    if (own := Path(f"{prefix}.meta")).is_file():
        return own
    others = list(prefix.parent.glob("*.meta")) or list(prefix.parent.glob("graph.pbtxt"))
    if len(others) != 1:
        raise BridgeError(
            f"it is a checkpoint, which holds weights and no model, and {own.name!r} is missing; "
            "name a graph or a Keras JSON file as the model, and this as weights="
        )
    return others[0]


class Checkpoint:
    def __init__(self, prefix: Path | None) -> None:
        self._prefix = prefix

    @property
    def prefix(self) -> Path:
        if self._prefix is None:
            raise BridgeError("its variables are missing; pass the SavedModel's whole folder")
        return self._prefix

    @cached_property
    def path(self) -> str:
        """TensorFlow takes a path for a pattern too. If it is one, links stand in while this object lives."""
        prefix = self.prefix.absolute()
        if not re.search(r"[*?[\\]", prefix.as_posix()):
            return str(prefix)
        self._links = tempfile.TemporaryDirectory()
        for file in prefix.parent.iterdir():
            if f"{file.name}.".startswith(f"{prefix.name}."):
                Path(self._links.name, "variables" + file.name.removeprefix(prefix.name)).symlink_to(file)
        return str(Path(self._links.name, "variables"))

    @cached_property
    def reader(self) -> Any:
        # Before TensorFlow 0.12, a checkpoint was one file without an ending.
        index = self.prefix if self.prefix.is_file() else Path(f"{self.prefix}.index")
        if not index.is_file():
            raise BridgeError(f"its variables are missing, because {str(index)!r} is missing")
        try:
            return tf.compat.v1.train.NewCheckpointReader(self.path)
        except _READER_ERRORS as error:
            raise BridgeError(
                f"its variables cannot be read: {str(index)!r} is damaged or cut short"
            ) from error

    def array(self, key: str) -> Any:
        if not self.reader.has_tensor(key):
            raise BridgeError(f"the checkpoint {str(self.prefix)!r} does not fit the graph: it lacks {key!r}")
        try:
            return self.reader.get_tensor(key)
        except _READER_ERRORS as error:
            raise BridgeError(f"its variable {key!r} cannot be read: {self._fault(str(error))}") from error

    def _fault(self, message: str) -> str:
        """TensorFlow names a shard only if it cannot open it."""
        named = re.search(r"\.data-\d+-of-\d+", message)
        shard = Path(f"{self.prefix}{named[0] if named else '.data-00000-of-00001'}")
        if named and not shard.exists():
            return f"{str(shard)!r} is missing"
        return f"{str(shard if shard.exists() else self.prefix)!r} is damaged or cut short"

    def read(self, node: Node, key: str, part: str) -> Tensor:
        """A partitioned variable's `part` is its whole shape and then its slices: "10 4 0,5:-"."""
        tensor = from_numpy(np.asarray(self.array(key)))
        for axis, extent in enumerate(part.rpartition(" ")[2].split(":") if part else ()):
            if extent != "-":
                tensor = tensor.narrow(axis, *map(int, extent.split(","))).clone()
        dtype, dims = protos.dtype(node.attr("dtype") or 0), node.attr("shape") or tensor.shape
        fits = len(dims) == tensor.ndim and all(
            a in (b, None) for a, b in zip(dims, tensor.shape, strict=True)
        )
        if not fits or dtype != tensor.dtype:
            raise BridgeError(
                f"the checkpoint {str(self.prefix)!r} does not fit the graph: it holds {key!r} as "
                f"{tensor.dtype}{list(tensor.shape)}, and the graph needs {dtype}{list(dims)}"
            )
        return tensor


def restore(model: Model, checkpoint: Checkpoint, meta: Any) -> None:
    """Without a saver, a variable is stored under its name. Only a `meta` graph tells which ones train."""
    entries = {name: (node, name, "") for name, node in model.nodes.items() if node.op in VARIABLES}
    entries |= {node.name: (node, key, part) for node, key, part in restored(model.nodes)}
    trainable = trainable_nodes(meta) if meta else {name for name in entries if not is_statistic(name)}
    for name, (node, key, part) in entries.items():
        read, kind = partial(checkpoint.read, node, key, part), kind_of(name, name in trainable)
        model.variables[name] = Variable(name, read, kind, is_tensor=node.op != "VarHandleOp")
    model.assets = replace(model.assets, checkpoint=checkpoint.array)


def trainable_nodes(meta: Any) -> set[str]:
    """Of a TF1 graph."""
    from tensorflow.core.framework.variable_pb2 import VariableDef

    listed = meta.collection_def["trainable_variables"].bytes_list.value
    return {Ref.parse(VariableDef.FromString(entry).variable_name).node for entry in listed}


def restored(nodes: Nodes) -> Iterator[tuple[Node, str, str]]:
    """Each variable's node, key and slice, from the part of the graph that would restore it."""
    for node in nodes.values():
        if node.op in ("Assign", "AssignVariableOp") and len(node.inputs) == 2:
            target, value = (origin(nodes, ref) for ref in node.inputs)
            variable, source = nodes.get(target.node), nodes.get(value.node)
            if variable and source and variable.op in VARIABLES and source.op in _RESTORES:
                texts = [_text(nodes, ref, value.port) for ref in source.inputs[1:]]
                if len(texts) == 2:
                    yield variable, texts[0], texts[1]


def _text(nodes: Nodes, ref: Ref, index: int) -> str:
    node = nodes.get(origin(nodes, ref).node)
    texts = getattr(node and node.attr("value"), "string_val", None) or [b""]
    return texts[min(index, len(texts) - 1)].decode(errors="replace")
