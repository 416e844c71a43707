"""Finds what each lookup table holds, by reading the part of the graph that would fill it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from bridge._errors import BridgeError, Unsupported
from bridge._files import file_inside
from bridge.frontends.tf import protos
from bridge.frontends.tf.graph import BRANCHES, Node, Nodes, Ref, origin
from bridge.frontends.tf.tensorflow import tf

_KINDS = ("HashTable", "MutableHashTable", "MutableHashTableOfTensors")
TABLES = {name for kind in _KINDS for name in (kind, f"{kind}V2", f"Anonymous{kind}")}
KEYS, VALUES, FAULT = "_bridge_keys", "_bridge_values", "_bridge_fault"  # our own attributes of a table

_IMPORTS = ("InitializeTable", "InitializeTableV2", "LookupTableImport", "LookupTableImportV2")
_FROM_FILE = ("InitializeTableFromTextFile", "InitializeTableFromTextFileV2")
_FILE_OPTIONS = ("key_index", "value_index", "vocab_size", "delimiter", "offset")
_CHANGES = ("LookupTableInsert", "LookupTableInsertV2", "LookupTableRemoveV2")
_LINE_NUMBER, _WHOLE_LINE = -1, -2
_MOST_UNSTORED = 1 << 24  # elements
_DEEPEST = 16

Contents = tuple[np.ndarray, np.ndarray]  # the keys and the values
Numbering = Callable[[np.ndarray], np.ndarray]  # makes handles of strings


@dataclass(frozen=True)
class Assets:
    """Where a model keeps the contents of tables that are not in its graph."""

    folder: Path | None = None
    files: Mapping[str, str] = field(default_factory=dict)  # by the node that is fed each one's path
    checkpoint: Callable[[str], Any] | None = None

    def path(self, name: str) -> Path:
        """A graph holds the path that a file had where it was made, so the bare name is tried too."""
        if self.folder is None:
            raise Unsupported(
                f"it reads the file {name!r}; pass the model by its path, with the file beside it"
            )
        bare = PureWindowsPath(name).name
        for tried in (name, bare, f"assets/{bare}"):
            with suppress(BridgeError):
                return file_inside(self.folder, tried, "file")
        raise Unsupported(f"its file {name!r} is not inside the model's folder")


def array(proto: Any) -> np.ndarray:
    """Strings come as bytes."""
    if not hasattr(proto, "tensor_shape"):
        raise Unsupported("it has no value")
    if proto.dtype != tf.string.as_datatype_enum:
        return protos.tensor(proto).numpy()
    sizes = [dim.size for dim in proto.tensor_shape.dim]
    if min(sizes, default=0) < 0 or np.prod(sizes, dtype=float) > max(len(proto.string_val), _MOST_UNSTORED):
        raise Unsupported(f"it declares strings of shape {sizes} and does not hold them")
    return tf.make_ndarray(proto)


def uses(nodes: Nodes, table: Ref) -> Iterator[Node]:
    """The nodes that work on a table, in loops and branches too."""
    for node in nodes.values():
        if node.bodies:
            passed = node.inputs[node.op in BRANCHES :]
            for i in (i for i, ref in enumerate(passed) if origin(nodes, ref) == table):
                yield from (inner for body in node.bodies for inner in uses(body.nodes, body.params[i]))
        elif "Table" in node.op and node.inputs and origin(nodes, node.inputs[0]) == table:
            yield node


def filled(table: Node, nodes: Nodes, assets: Assets, numbered: Numbering | None) -> Node:
    """The node with its contents, or with why they are not known."""
    try:
        if numbered is None and tf.string in (table.attr("key_dtype"), table.attr("value_dtype")):
            raise Unsupported(
                "it holds strings and no text input reaches it; end the model before it with outputs="
            )
        parts = map(numbered or np.asarray, _Filling(nodes, assets).contents(table))
        found = zip((KEYS, VALUES), map(tf.make_tensor_proto, parts), strict=True)
        own = {name: tf.compat.v1.AttrValue(tensor=proto) for name, proto in found}
    except Unsupported as error:
        own = {FAULT: tf.compat.v1.AttrValue(s=str(error).encode(errors="replace"))}
    return replace(table, attrs=own)


def initialisers(graph: Any, nodes: Nodes, assets: Assets) -> Iterator[Any]:
    """Ops that fill the tables of a `tf.Graph`. The model's own could open any file."""
    filling = _Filling(nodes, assets)
    for table in (x for x in graph.get_operations() if x.type in TABLES):
        handle, node = table.outputs[0], nodes[table.name]
        version = "V2" if handle.dtype == tf.resource else ""
        with suppress(Unsupported):  # the conversion has refused any such table that it needs
            keys, values = filling.contents(node)
            if reader := next((x for x in filling.users(node) if x.op in _FROM_FILE), None):
                options = {name: reader.attr(name) for name in _FILE_OPTIONS}
                fill = getattr(tf.raw_ops, f"InitializeTableFromTextFile{version}")
                yield fill(table_handle=handle, filename=str(filling.path(reader)), **options)
            else:
                keys, values = (
                    tf.constant(keys, node.attr("key_dtype")),
                    tf.constant(values, node.attr("value_dtype")),
                )
                yield getattr(tf.raw_ops, f"LookupTableImport{version}")(
                    table_handle=handle, keys=keys, values=values
                )


class _Filling:
    def __init__(self, nodes: Nodes, assets: Assets) -> None:
        self._nodes, self._assets = nodes, assets

    def path(self, reader: Node) -> Path:
        return self._assets.path(self._operand(reader, 1).item().decode(errors="surrogateescape"))

    def users(self, table: Node) -> list[Node]:
        shared = table.attr("shared_name")
        same = [
            x for x in self._nodes.values() if shared and x.op == table.op and x.attr("shared_name") == shared
        ]
        return [node for x in same or [table] for node in uses(self._nodes, Ref(x.name))]

    def contents(self, table: Node) -> Contents:
        users = self.users(table)
        if changes := [node.name for node in users if node.op in _CHANGES]:
            raise Unsupported(f"node {changes[0]!r} changes it as the model runs")
        found = [self._from_file(node, table) for node in users if node.op in _FROM_FILE]
        found += [(self._operand(node, 1), self._operand(node, 2)) for node in users if node.op in _IMPORTS]
        if not found:
            raise Unsupported(
                "nothing in the model fills it; keep its initialiser when you save or freeze it"
            )
        keys, values = found[0]
        if keys.ndim != 1 or keys.dtype.kind not in "iO" or values.shape[:1] != keys.shape or values.ndim > 2:
            raise Unsupported("it does not hold one value or vector for each integer or string")
        if len(set(keys.tolist())) < len(keys):
            pairs = dict(zip(keys.tolist(), range(len(keys)), strict=True))
            if not np.array_equal(values[[pairs[key] for key in keys.tolist()]], values):
                raise Unsupported("it has two values for one key")
            keys, values = (x[list(pairs.values())] for x in (keys, values))
        if not all(np.array_equal(a, b) for other in found[1:] for a, b in zip(other, found[0], strict=True)):
            raise Unsupported("the model fills it in several ways")
        return keys, values

    def _operand(self, user: Node, position: int, depth: int = 0) -> np.ndarray:
        ref = origin(self._nodes, user.inputs[position]) if position < len(user.inputs) else Ref("")
        if (node := self._nodes.get(ref.node)) is None or depth > _DEEPEST:
            raise Unsupported(f"an input of node {user.name!r}, which fills it, is missing")

        def operand(i: int, of: Node = node) -> Any:
            return self._operand(of, i, depth + 1)

        if node.name in self._assets.files:
            return np.array(f"assets/{self._assets.files[node.name]}".encode(), dtype=object)
        if node.op == "Const":
            return array(node.attr("value"))
        if node.op == "RestoreV2" and self._assets.checkpoint:
            return np.asarray(self._assets.checkpoint(operand(1)[ref.port].decode()))
        if node.op == "ReadVariableOp" and node.inputs:  # TF2 keeps an asset's path in a variable
            handle = origin(self._nodes, node.inputs[0])
            writers = [x for x in self._nodes.values() if x.writes and x.inputs]
            writers = [x for x in writers if origin(self._nodes, x.inputs[0]) == handle]
            if [x.op for x in writers] == ["AssignVariableOp"]:
                return operand(1, writers[0])
        # TF1 numbers the keys in the graph.
        if node.op == "Size":
            return np.array(operand(0).size)
        if node.op == "Cast" and (x := operand(0)).dtype.kind == "i" and node.attr("DstT") == tf.int64:
            return x.astype(np.int64)
        if node.op == "Range" and all(operand(i).dtype.kind == "i" for i in range(3)):
            numbers = range(*(operand(i).item() for i in range(3)))
            return np.array(numbers[:_MOST_UNSTORED], operand(0).dtype)
        raise Unsupported(f"its contents are computed, by the {node.op} at {node.name!r}")

    def _from_file(self, node: Node, table: Node) -> Contents:
        path = self.path(node)
        lines = path.read_bytes().replace(b"\r", b"").split(b"\n")
        count = len(lines) - (not lines[-1]) if node.attr("vocab_size") == -1 else node.attr("vocab_size")
        if len(lines := lines[:count]) != count or not all(lines):
            raise Unsupported(f"its file {path.name!r} has an empty line, or fewer than {count} lines")

        def column(index: int, dtype: Any) -> np.ndarray:
            if index == _LINE_NUMBER:
                return np.arange(count) + node.attr("offset")
            delimiter = node.attr("delimiter").encode()
            fields = lines if index == _WHOLE_LINE else [line.split(delimiter)[index] for line in lines]
            if dtype == tf.string:
                return np.array(fields, dtype=object)
            numbers = np.array(list(map(int if dtype.is_integer else float, fields)), dtype.as_numpy_dtype)
            return numbers + node.attr("offset") if dtype == tf.int32 else numbers

        try:
            keys, values = (
                column(node.attr(f"{part}_index"), tf.as_dtype(table.attr(f"{part}_dtype")))
                for part in ("key", "value")
            )
        except (IndexError, ValueError, OverflowError) as error:
            raise Unsupported(f"its file {path.name!r} lacks a column or a number: {error}") from error
        return keys, values
