"""Reads TensorFlow.js: the weights in a model's shards, and the graph of a graph model."""

import math
from collections.abc import Iterator, Mapping
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import json_format

from bridge._errors import BridgeError
from bridge._files import file_inside
from bridge.frontends.tf import protos
from bridge.frontends.tf.graph import Ref
from bridge.frontends.tf.model import Model
from bridge.frontends.tf.tensorflow import tf

Arrays = Mapping[str, np.ndarray]

_STORED = {"float32": "<f4", "int32": "<i4", "bool": "?", "complex64": "<c8"}
_STORED |= {"uint8": "u1", "uint16": "<u2", "float16": "<f2"}
# The converter joins a product with the ops after it. Each of those has this many operands of its own.
_PRODUCTS = {"_FusedMatMul": "MatMul", "_FusedConv2D": "Conv2D"}
_PRODUCTS |= dict.fromkeys(
    ("FusedDepthwiseConv2dNative", "_FusedDepthwiseConv2dNative"), "DepthwiseConv2dNative"
)
_JOINED = {"BiasAdd": 1, "Prelu": 1} | dict.fromkeys(
    ("Relu", "Relu6", "Elu", "LeakyRelu", "Sigmoid", "Tanh"), 0
)


def weights(document: Mapping[str, Any], folder: Path | None) -> Arrays:
    """Quantised ones become floats, as they do when TensorFlow.js loads them."""
    if folder is None:
        raise BridgeError("its weights are in other files; pass the path of its model.json")
    arrays: dict[str, np.ndarray] = {}
    groups = document["weightsManifest"]
    shards = [[file_inside(folder, name, "shard") for name in group["paths"]] for group in groups]
    if len(set().union(*shards)) < sum(map(len, shards)):
        raise BridgeError("it lists one shard twice")
    for group, paths in zip(groups, shards, strict=True):
        data = BytesIO(b"".join(path.read_bytes() for path in paths))
        try:
            arrays |= {entry["name"]: _array(entry, data) for entry in group["weights"]}
        except EOFError as error:
            raise BridgeError(
                f"its shard {_shortened(paths)!r} is cut short, before the end of {error}"
            ) from None
        if rest := len(data.read()):
            names = [path.name for path in paths]
            raise BridgeError(f"its shards {names} do not fit it: they hold {rest} bytes more than it lists")
    return arrays


def _shortened(paths: list[Path]) -> str:
    """All shards but the last have one size."""
    sizes = [path.stat().st_size for path in paths]
    return next((p.name for p, size in zip(paths, sizes, strict=True) if size < max(sizes)), paths[-1].name)


def _array(entry: Mapping[str, Any], data: BytesIO) -> np.ndarray:
    name, shape, grid = entry["name"], entry["shape"], entry.get("quantization") or {}
    kind = grid.get("dtype", entry["dtype"])
    if kind not in (*_STORED, "string") or not all(type(size) is int and size >= 0 for size in shape):
        raise BridgeError(f"its weight {name!r} has the type {kind!r} and the shape {shape}")

    def read(count: int) -> bytes:
        if count > data.getbuffer().nbytes - data.tell():
            raise EOFError(repr(name))
        return data.read(count)

    if kind == "string":
        texts = [read(int.from_bytes(read(4), "little")) for _ in range(math.prod(shape))]
        return np.array(texts, object).reshape(shape)
    array = np.frombuffer(read(math.prod(shape) * np.dtype(_STORED[kind]).itemsize), _STORED[kind])
    if grid and kind != "float16":
        array = array * float(grid["scale"]) + float(grid["min"])
        array = np.floor(array + 0.5) if entry["dtype"] == "int32" else array
    return array.astype(_STORED[entry["dtype"]]).reshape(shape)


def graph_model(document: Mapping[str, Any], arrays: Arrays) -> Model:
    """As a frozen graph that TensorFlow could run."""
    try:
        graph = json_format.ParseDict(document["modelTopology"], tf.compat.v1.GraphDef(), True)
    except json_format.ParseError as error:
        raise BridgeError(f"its graph is damaged: {str(error)[:300]}") from error
    _complete(graph.node, arrays, in_function=False)
    for function in graph.library.function:
        for name in _complete(function.node_def, arrays, in_function=True):
            for node in function.node_def:
                node.input[:] = [_as_copy(text, name) for text in node.input]
            function.ret.update({key: _as_copy(text, name) for key, text in function.ret.items()})
    signature = (
        document.get("signature") or (document.get("userDefinedMetadata") or {}).get("signature") or {}
    )
    names = {node.name for node in graph.node}

    def tensors(side: str) -> dict[str, Ref] | None:
        infos = sorted(signature.get(side, {}).items())
        refs = {key.removesuffix(":0"): Ref.parse(info.get("name", key)) for key, info in infos}
        return {key: ref for key, ref in refs.items() if side == "outputs" or ref.node in names} or None

    return Model(graph, tensors("inputs"), tensors("outputs"))


def _as_copy(text: str, name: str) -> str:
    return f"{name}:output:0" if text.startswith(f"{name}:") else text


def _complete(nodes: Any, arrays: Arrays, in_function: bool) -> list[str]:
    """Fills the constants, and spells the converter's own ops out. Returns the nodes that became copies."""
    copies = []
    for node in list(nodes):
        if node.op == "Const":
            _fill(node, arrays)
        elif (steps := _steps(node)) is not None:
            last = _Chain(node, nodes, in_function).through(steps)
            node.op, node.input[:] = "Identity", [last, *(x for x in node.input if x.startswith("^"))]
            node.ClearField("attr")
            node.attr["T"].type = tf.float32.as_datatype_enum
            copies.append(node.name)
    return copies


def _fill(node: Any, arrays: Arrays) -> None:
    if (array := arrays.get(node.name)) is None:
        raise BridgeError(f"its shards do not fit its graph: they lack {node.name!r}")
    tensor = node.attr["value"].tensor
    if tensor.tensor_shape.dim and array.shape != protos.dims(tensor.tensor_shape):
        raise BridgeError(f"its shards do not fit its graph: they hold {node.name!r} as {list(array.shape)}")
    dtype = tf.as_dtype(node.attr["dtype"].type)  # 64-bit numbers are stored in 32
    tensor.CopyFrom(tf.make_tensor_proto(array.astype(dtype.as_numpy_dtype), dtype))


def _steps(node: Any) -> list[str] | None:
    if node.op not in _PRODUCTS:
        return ["Prelu"] if node.op == "Prelu" else None
    joined = [name for name in protos.get(node.op, node.attr, "fused_ops") or () if name != "NoOp"]
    return [_PRODUCTS[node.op], *joined] if set(joined) <= set(_JOINED) else None


class _Chain:
    """Adds the nodes that `fused` stands for."""

    def __init__(self, fused: Any, nodes: Any, in_function: bool) -> None:
        self._fused, self._nodes, self._in_function = fused, nodes, in_function

    def through(self, steps: list[str]) -> str:
        operands: Iterator[str] = iter(self._fused.input)
        x = next(operands)
        for step in steps:
            others = [next(operands) for _ in range(_JOINED.get(step, 1))]
            if step == "Prelu":
                below = self._add("Mul", self._add("Relu", self._add("Neg", x)), *others)
                x = self._add("Sub", self._add("Relu", x), below)
            else:
                x = self._add(step, x, *others)
        return x

    def _add(self, op: str, *inputs: str) -> str:
        attrs, definition = self._fused.attr, protos.definition(op)
        node = self._nodes.add(name=f"{self._fused.name}/{op}_{len(self._nodes)}", op=op, input=inputs)
        for name in (attr.name for attr in definition.attr):
            if (source := "leakyrelu_alpha" if name == "alpha" else name) in attrs:
                node.attr[name].CopyFrom(attrs[source])
        node.attr["T"].type = tf.float32.as_datatype_enum
        return f"{node.name}:{definition.output_arg[0].name}:0" if self._in_function else node.name
