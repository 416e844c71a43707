"""Turns blocks into ONNX graphs, by the rule for each call."""

import operator
from collections import ChainMap
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any

import onnx
import torch
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper
from torch import Tensor

from bridge._builder import Block, Constant, Dim, Node, Size
from bridge._builder.formats.onnx_types import FLOAT8_DTYPES, ONNX_DTYPES
from bridge._builder.graph import scope
from bridge._builder.graph.constants import literal
from bridge._builder.graph.nodes import Results
from bridge._builder.lowering import decomposed
from bridge._builder.programs.names import Namer
from bridge._builder.vocabulary.rules import registrar
from bridge._errors import BridgeError, Unsupported

# rule(writer, *args, **kwargs) returns the result's name, or a Value that spells it in other ops.
# None leaves the call to its decomposition. A Size is an int64 tensor of shape [1].
RULES: dict[Any, Callable[..., Any]] = {}
writes = registrar(RULES)


class UnknownCall(BridgeError):
    """The graph holds a torch call that has no rule here."""


class NeedsOpset(BridgeError):
    """The graph can be written, but only at `opset` or a newer one."""

    def __init__(self, message: str, opset: int = 0) -> None:
        super().__init__(message)
        self.opset = opset


class Writer:
    def __init__(self, opset: int, reserved: Iterable[str]) -> None:
        self.opset, self.namer = opset, Namer(reserved)
        self.names: ChainMap[Node, Any] = ChainMap()
        self.nodes: list[NodeProto] = []  # of the graph being written
        self.tensors: dict[str, Tensor] = {}  # the initializers, all of which go in the main graph
        self.kept: set[str] = set()  # results of assertions, which nothing reads
        self.tied: set[Node] = set()  # constants that more than one kind of op reads
        self.unfinished: list[Any] = [None]  # a rule's own calls come after the call that they spell

    @property
    def node(self) -> Any:
        """The one being written."""
        return self.unfinished[-1]

    def name(self, x: Any) -> Any:
        """The ONNX name of a node, which is written now if it has not been. Tuples give tuples."""
        if isinstance(x, tuple | list):
            return tuple(map(self.name, x))
        if not isinstance(x, Node):
            return x or ""
        if isinstance(x, Constant) and x not in self.names:
            self.names.maps[-1][x] = self.namer.unique(x.name or "constant")
            self.tensors[self.names[x]] = x.tensor
        if x not in self.names:
            self.names[x] = self._write(x)
        return self.names[x]

    def _write(self, node: Node) -> Any:
        if node.op is operator.getitem and isinstance(node.args[0], Results):
            return self.name(node.args[0])[node.args[1]]
        self.unfinished.append(node)
        try:
            with scope.labelled(node.label):
                result = RULES[node.op](self, *node.args, **node.kwargs) if node.op in RULES else None
                if result is None and (result := decomposed(node.op, *node.args, **node.kwargs)) is None:
                    raise UnknownCall(f"{node.op_name} at {node.label!r} has no ONNX form")
                return self.name(result)
        except Unsupported as error:
            raise BridgeError(f"cannot write {node.op_name} at {node.label!r} as ONNX: {error}") from error
        finally:
            self.unfinished.pop()

    def op(
        self, op_type: str, *inputs: Any, outputs: int | None = None, domain: str = "", **attributes: Any
    ) -> Any:
        """Adds a node, and returns its output's name, or that many `outputs`."""
        if not domain:
            first = inputs[0] if inputs and op_type != "Where" else None
            self.needs(*_oldest_opset(op_type, getattr(first, "dtype", None), self.opset))
        names = list(self.name(inputs))
        while names and not names[-1]:
            names.pop()
        name = self.namer.unique(f"{scope.label.get()}/{op_type}".lstrip("/"))
        results = [self.namer.unique(f"{name}:{i}") for i in range(1 if outputs is None else outputs)]
        self.nodes.append(helper.make_node(op_type, names, results, name, domain=domain, **attributes))
        return results[0] if outputs is None else tuple(results)

    def needs(self, opset: int, what: str) -> None:
        if self.opset < opset:
            where = f"{self.node.op_name} at {self.node.label!r}" if self.node is not None else "the model"
            cause = f"{what} is not in opset {self.opset}, and needs {opset}"
            raise NeedsOpset(f"cannot write {where} as ONNX: {cause}", opset)

    def ints(self, dims: Sequence[Dim]) -> Any:
        """An int64 vector."""
        if not any(isinstance(dim, Size) for dim in dims):
            return literal(list(dims), torch.int64)
        parts = [dim if isinstance(dim, Size) else literal([dim]) for dim in dims]
        return parts[0] if len(parts) == 1 else self.op("Concat", *parts, axis=0)

    def scalar(self, dim: Dim) -> Any:
        return self.op("Squeeze", dim, self.ints([0])) if isinstance(dim, Size) else literal(dim)

    def cast(self, x: Any, dtype: torch.dtype) -> str:
        return self.op("Cast", x, to=onnx_dtype(dtype))

    def block(self, block: Block, params: Sequence[str]) -> tuple[str, ...]:
        """Writes the block's nodes into the current graph, and returns its results' names."""
        self.names.update(zip(block.params, params, strict=True))
        if any(x.dtype in FLOAT8_DTYPES.values() for x in (*block.params, *block.results)):
            self.needs(21, "float8")
        with scope.reopened(block.scope):
            self.name(block.nodes)
            return self.name(block.results)


@cache
def _oldest_opset(op_type: str, dtype: torch.dtype | None, least: int) -> tuple[int, str]:
    """The first opset from `least` whose op takes that first input, and what the older ones lack."""
    name = TensorProto.DataType.Name(ONNX_DTYPES[dtype]).lower() if dtype in ONNX_DTYPES else ""
    what = f"{op_type} of {name}" if name and onnx.defs.has(op_type, least) else op_type
    for opset in range(least, onnx.defs.onnx_opset_version() + 1):
        if onnx.defs.has(op_type, opset) and (
            not name or f"tensor({name})" in onnx.defs.get_schema(op_type, opset).inputs[0].types
        ):
            return opset, what
    raise Unsupported(f"no opset has {what}")


def onnx_dtype(dtype: torch.dtype) -> int:
    if dtype not in ONNX_DTYPES:
        raise Unsupported(f"ONNX's ops do not take {dtype}")
    return ONNX_DTYPES[dtype]


def value_info(name: str, dtype: torch.dtype, dims: Sequence[Any] | None) -> ValueInfoProto:
    shape = None if dims is None else [None if isinstance(dim, Size) else dim for dim in dims]
    return helper.make_tensor_value_info(name, onnx_dtype(dtype), shape)


def live_nodes(nodes: Sequence[NodeProto], wanted: set[str]) -> tuple[list[NodeProto], set[str]]:
    """The nodes that `wanted` depends on, and every name that they read."""
    live, wanted = [], set(wanted)
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.output):
            live.append(node)
            wanted.update(_names_read(node))
            wanted.discard("")
    return live[::-1], wanted


def _names_read(node: NodeProto) -> Iterable[str]:
    yield from node.input
    for attribute in node.attribute:
        yield from (output.name for output in attribute.g.output)
        for inner in attribute.g.node:
            yield from _names_read(inner)


def add_initializers(graph: GraphProto, tensors: dict[str, Tensor], read: set[str]) -> None:
    for name, tensor in tensors.items():
        if name in read:
            proto = graph.initializer.add(name=name, data_type=onnx_dtype(tensor.dtype), dims=tensor.shape)
            flat = tensor.new_empty(tensor.numel()).copy_(tensor.flatten())
            proto.raw_data = flat.view(torch.uint8).numpy().tobytes()
