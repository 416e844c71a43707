"""Reads ONNX's protobuf messages: types, tensors, attributes, and the order of a graph's nodes."""

import graphlib
import math
import sys
import warnings
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx import AttributeProto, GraphProto, NodeProto, SparseTensorProto, TensorProto, numpy_helper
from torch import Tensor

from bridge._builder.formats.onnx_types import NARROW_TYPES, TORCH_DTYPES
from bridge._builder.graph import limits
from bridge._builder.graph.constants import from_numpy
from bridge._errors import BridgeError, Unsupported
from bridge._files import file_inside
from bridge._runtime.signature import Port

_MOST_COPIED = 2**20  # elements


def domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def dtype(code: int) -> torch.dtype:
    if code not in TORCH_DTYPES:
        name = TensorProto.DataType.Name(code).lower() if code in TensorProto.DataType.values() else code
        raise Unsupported(f"tensors of type {name} are not supported")
    return TORCH_DTYPES[code]


def holder(code: int) -> torch.dtype:
    """As `dtype`, but also for the narrow types, which few ops take."""
    return NARROW_TYPES[code].holder if code in NARROW_TYPES else dtype(code)


def element_code(info: onnx.ValueInfoProto | TensorProto) -> int:
    return info.data_type if isinstance(info, TensorProto) else _present(info.type).tensor_type.elem_type


def _present(kind: onnx.TypeProto) -> onnx.TypeProto:
    return kind.optional_type.elem_type if kind.HasField("optional_type") else kind


def port(name: str, info: onnx.ValueInfoProto | TensorProto | None) -> Port:
    if isinstance(info, TensorProto):
        return Port(name, holder(info.data_type), tuple(info.dims))
    if info is None or (kind := _present(info.type).WhichOneof("value")) is None:
        raise Unsupported("the file does not say what type it has")
    if kind != "tensor_type":
        raise Unsupported(f"inputs of {kind.removesuffix('_type')} type are not supported")
    tensor = _present(info.type).tensor_type
    # Some exporters write a dynamic size as -1.
    dims = [
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or None
        for d in tensor.shape.dim
    ]
    return Port(name, holder(tensor.elem_type), tuple(dims) if tensor.HasField("shape") else None)


def initializers(graph: GraphProto) -> dict[str, Any]:
    return {t.name: t for t in graph.initializer} | {t.values.name: t for t in graph.sparse_initializer}


def tensor(proto: TensorProto | SparseTensorProto, folder: Path | None) -> Tensor:
    try:
        if isinstance(proto, SparseTensorProto):
            values, indices = tensor(proto.values, folder), tensor(proto.indices, folder)
            limits.check_size(proto.dims, allocated=True)
            dense = values.new_zeros(tuple(proto.dims))
            (dense.view(-1) if indices.ndim == 1 else dense)[tuple(indices.reshape(len(values), -1).T)] = (
                values
            )
            return dense
        holder(proto.data_type)
        large = proto.data_type in TORCH_DTYPES and math.prod(proto.dims) > _MOST_COPIED
        if large and folder is not None and proto.HasField("raw_data") and sys.byteorder == "little":
            # The message came from a file, so nothing else sees these bytes. A copy would be the third.
            with warnings.catch_warnings(action="ignore"):
                return torch.frombuffer(proto.raw_data, dtype=dtype(proto.data_type)).reshape(
                    tuple(proto.dims)
                )
        external = proto.data_location == TensorProto.EXTERNAL
        return from_array(_external(proto, folder) if external else numpy_helper.to_array(proto))
    except (ValueError, IndexError, RuntimeError) as error:
        raise Unsupported(f"its data does not fit its shape: {error}") from error


def from_array(array: np.ndarray) -> Tensor:
    if (narrow := NARROW_TYPES.get(onnx.helper.np_dtype_to_tensor_dtype(array.dtype))) is None:
        return from_numpy(array)
    # NumPy gives each element a byte, whatever its type.
    every_value = np.arange(256, dtype=np.uint8).view(array.dtype).astype(np.float32)
    table = torch.from_numpy(every_value).to(narrow.holder)
    held = table.view(torch.uint8).numpy().reshape(256, -1)[array.view(np.uint8)]
    return torch.from_numpy(held).view(narrow.holder).reshape(array.shape)


def _external(proto: TensorProto, folder: Path | None) -> np.ndarray:
    entries = {entry.key: entry.value for entry in proto.external_data}
    location = entries.get("location", "")
    if folder is None:
        raise BridgeError(f"its weights are in another file, {location!r}; pass the model's path instead")
    path = file_inside(folder, location, "external data file")
    kind, offset = onnx.helper.tensor_dtype_to_np_dtype(proto.data_type), int(entries.get("offset", 0))
    count, narrow = math.prod(proto.dims), NARROW_TYPES.get(proto.data_type)
    size = (count * narrow.bits + 7) // 8 if narrow else count * kind.itemsize
    if offset + size > path.stat().st_size:
        raise BridgeError(f"its external data file {location!r} is cut short")
    data = np.fromfile(path, np.uint8, size, offset=offset)
    if narrow:
        return numpy_helper.to_array(
            TensorProto(data_type=proto.data_type, dims=proto.dims, raw_data=data.tobytes())
        )
    return data.view(kind).reshape(tuple(proto.dims))


def opsets(owner: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {domain(entry.domain): entry.version for entry in owner.opset_import}


def attribute(proto: AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(proto)
    if proto.type == AttributeProto.STRINGS:
        return [text.decode(errors="replace") for text in value]
    return value.decode(errors="replace") if proto.type == AttributeProto.STRING else value


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    return (entry.g for entry in node.attribute if entry.HasField("g"))


def walk(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from walk(graph.node)


def names_read(node: NodeProto) -> list[str]:
    """The node's inputs, and the outer values that its subgraphs capture."""
    names = [name for name in node.input if name]
    for graph in subgraphs(node):
        local = {
            *(i.name for i in graph.input),
            *initializers(graph),
            *(o for n in graph.node for o in n.output),
        }
        used = [
            *(name for inner in graph.node for name in names_read(inner)),
            *(o.name for o in graph.output),
        ]
        names += [name for name in used if name not in local]
    return names


def needed(
    graph: GraphProto, outputs: Iterable[str], given: Container[str]
) -> tuple[list[NodeProto], set[str]]:
    """The nodes between `given` and `outputs`, in an order that runs, and every name that they read."""
    nodes = list(graph.node)
    maker = {name: i for i, node in enumerate(nodes) for name in node.output if name and name not in given}
    before: dict[int, set[int]] = {}
    read, pending = set(outputs), [maker[name] for name in outputs if name in maker]
    while pending:
        if (i := pending.pop()) not in before:
            read.update(names := names_read(nodes[i]))
            before[i] = {maker[name] for name in names if name in maker}
            pending += before[i]
    if all(earlier < i for i, makers in before.items() for earlier in makers):
        return [nodes[i] for i in sorted(before)], read
    try:
        return [nodes[i] for i in graphlib.TopologicalSorter(before).static_order()], read
    except graphlib.CycleError as error:
        raise BridgeError(f"its graph has a cycle through {node_name(nodes[error.args[1][0]])!r}") from error


def joined_axes(nodes: Sequence[NodeProto], outputs: Iterable[str]) -> dict[str, int]:
    """The sequences whose only use is to be concatenated, each with the axis."""
    if all(node.op_type != "ConcatFromSequence" for node in nodes):
        return {}
    uses: defaultdict[str, set[int | None]] = defaultdict(set, {name: {None} for name in outputs})
    for node in nodes:
        options = {entry.name: entry.i for entry in node.attribute}
        joins = full_name(node) == "ConcatFromSequence" and not options.get("new_axis")
        for name in names_read(node):
            uses[name].add(options.get("axis") if joins else None)
    return {name: axis for name, (axis, *others) in uses.items() if axis is not None and not others}


def node_name(node: NodeProto) -> str:
    return node.name or next(filter(None, node.output), node.op_type)


def full_name(node: NodeProto) -> str:
    return f"{node.domain}.{node.op_type}" if domain(node.domain) else node.op_type
