"""Turns a block into a graph of builtin ops, by the rule for each call."""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from bridge._builder import Block, Constant, Dim, Node, Size, Value, vocabulary
from bridge._builder.graph import scope
from bridge._builder.graph.constants import literal
from bridge._builder.graph.nodes import Results, Type
from bridge._builder.lowering import decomposed
from bridge._builder.vocabulary.formulas import estimate
from bridge._builder.vocabulary.rules import registrar
from bridge._errors import BridgeError, Unsupported
from bridge._exporters.tflite import weights
from bridge._exporters.tflite.graph import Graph, Operator, Tensor

# rule(writer, *args, **kwargs) returns a Value: one that `Writer.op` made, or one spelled in other calls.
# None leaves the call to its decomposition.
# A Size is an int32 scalar, and a complex value is a pair of real ones.
RULES: dict[Any, Callable[..., Any]] = {}
writes = registrar(RULES)
SIZE = Type(torch.int32, ())
_DTYPES = (torch.float32, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)


@dataclass
class Model:
    """What the writers of all subgraphs share."""

    fuses_lstm: bool
    is_micro: bool
    rules: dict[Any, Callable[..., Any]]
    sizes: dict[Size, int] = field(default_factory=dict)  # for the example, since a tensor must declare one
    # Each LSTM's (node, direction, 0 for h or 1 for c) whose variable tensor is itself the kept state.
    own_state: dict[tuple[Node, int, int], str] = field(default_factory=dict)

    def assume(self, x: Value, shape: Sequence[int]) -> None:
        for dim, size in zip(x.dims or (), shape, strict=False):
            if isinstance(dim, Size):
                self.sizes.setdefault(dim, size)

    def shape(self, dims: Sequence[Dim | None]) -> tuple[int, ...]:
        """A size that depends on data counts as 1."""
        return tuple(1 if dim is None else max(estimate(dim, self.sizes, of_data=1), 0) for dim in dims)


class Writer:
    """Writes one subgraph. What it reads from outside is collected in `captures`."""

    def __init__(self, model: Model, where: scope.Scope, parent: "Writer | None" = None) -> None:
        self.model, self.scope, self.parent = model, where, parent
        self.graph = Graph()
        self.written: dict[Any, Any] = {}
        self.captures: dict[Tensor, Tensor] = {}  # from the parent's to this graph's
        self._unfinished: list[Node] = []

    @property
    def node(self) -> Any:
        """The one being written."""
        return self._unfinished[-1]

    def tensor(self, x: Any) -> Any:
        """The tensor for a node, which is written now if it has not been. Sequences give tuples."""
        if isinstance(x, tuple | list):
            return tuple(map(self.tensor, x))
        if isinstance(x, Node) and x not in self.written:
            with self._blaming(x):
                self.written[x] = self.tensor(self._write(x))
        return self.written[x] if isinstance(x, Node) else x

    @contextmanager
    def _blaming(self, node: Node) -> Iterator[None]:
        self._unfinished.append(node)
        try:
            with scope.labelled(node.label), scope.reopened(self.scope):
                yield
        except Unsupported as error:
            name = getattr(node.op, "__name__", None) or repr(getattr(node, "name", "a tensor"))
            name = "a cast" if node.op in vocabulary.CASTS else name
            raise BridgeError(f"cannot write {name} at {node.label!r} as TFLite: {error}") from error
        finally:
            self._unfinished.pop()

    def _write(self, node: Any) -> Any:
        if isinstance(node, Constant):
            return Tensor.holding(node.tensor.to(checked(node.dtype)), node.name)
        # Each subgraph dequantises for itself, so that the runtime sees a constant and does it once.
        if isinstance(node, Value) and (integers := weights.stored(node)) is not None:
            return self.op("DEQUANTIZE", integers)
        if self.parent and node.scope is not self.scope:
            return self._captured(self.parent.tensor(node))
        if node.op is operator.getitem and isinstance(node.args[0], Results):
            return self.tensor(node.args[0])[node.args[1]]
        rule = self.model.rules.get(node.op)
        result = rule and rule(self, *node.args, **node.kwargs)
        if result is None and (result := decomposed(node.op, *node.args, **node.kwargs)) is None:
            raise Unsupported("it has no TFLite form")
        return result

    def _captured(self, outer: Any) -> Any:
        if isinstance(outer, tuple):
            return tuple(map(self._captured, outer))
        return outer if outer.data is not None else self.captures.setdefault(outer, outer.like())

    def declare(self, type: Type, name: str = "") -> Tensor:
        if type.dims is None:
            raise Unsupported("its rank is unknown")
        signature = tuple(dim if isinstance(dim, int) else -1 for dim in type.dims)
        dtype = type.dtype if type.dtype == torch.complex64 else checked(type.dtype)
        return Tensor(dtype, self.model.shape(type.dims), signature, name or scope.label.get())

    def value(self, tensor: Tensor, dims: Sequence[Dim | None] | None = None) -> Value:
        """A stand-in for `tensor`, on which further calls can be recorded."""
        dims = [None if size < 0 else size for size in tensor.signature] if dims is None else dims
        # The size of a node that is being written can only be read from what is made for it.
        dims = [None if isinstance(dim, Size) and dim.args[0] in self._unfinished else dim for dim in dims]
        with scope.reopened(self.scope):
            x = Value(Type(tensor.dtype or torch.bool, dims))
        self.written[x] = tensor
        self.model.assume(x, tensor.shape)
        return x

    def op(self, type: str, *inputs: Any, like: Value | Type | Tensor | None = None, **options: Any) -> Value:
        """Adds an op. Its one result has the type of `like`, or else of the node being written."""
        like = self.node if like is None else like
        if isinstance(like, Tensor):
            return self.value(self.ops(type, inputs, [like], **options)[0])
        result = like.type if isinstance(like, Value) else like
        return self.value(self.ops(type, inputs, [self.declare(result)], **options)[0], result.dims)

    def ops(
        self, type: str, inputs: Sequence[Any], outputs: Sequence[Tensor], **options: Any
    ) -> list[Tensor]:
        return self.graph.add(Operator(type, list(self.tensor(inputs)), list(outputs), options)).outputs

    def scalar(self, dim: Dim) -> Value:
        return self.value(self.tensor(dim)) if isinstance(dim, Size) else literal(dim, torch.int32)

    def ints(self, dims: Sequence[Dim]) -> Value:
        """An int32 vector."""
        if not any(isinstance(dim, Size) for dim in dims):
            return literal(list(dims), torch.int32)
        if (key := tuple(dims)) not in self.written:
            parts, like = map(self.scalar, dims), Type(torch.int32, [len(dims)])
            self.written[key] = self.op("PACK", *parts, like=like, valuesCount=len(dims))
        return self.written[key]

    def block(self, block: Block, results: Sequence[Value]) -> list[Tensor]:
        """Writes every node, in order, which keeps the recursion shallow. Unread ops are removed later."""
        self.tensor(block.nodes)
        tensors = list(self.tensor(results))
        self.tensor(self.scope.effects)  # rules may have added assertions
        return tensors


def checked(dtype: torch.dtype) -> torch.dtype:
    if dtype not in _DTYPES:
        advice = (
            "; call .float() on the module, or cut this off with inputs=" if dtype.is_floating_point else ""
        )
        raise Unsupported(f"TFLite's ops do not compute in {dtype}{advice}")
    return dtype
