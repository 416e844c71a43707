"""Which calls have an integer form, and which layers the user keeps in float."""

import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bridge._builder import Constant, Node, Value, vocabulary
from bridge._builder.graph.nodes import Results, nodes_in
from bridge._builder.operations.quantization import levels_of
from bridge._builder.programs.program import Program
from bridge._errors import BridgeError
from bridge._runtime import quantization, recurrent_ops
from bridge._runtime.control_flow import If, Scan, While

CONTROL = (If, Scan, While)
LAYERS = (functional.linear, *vocabulary.CONVS[:2], *vocabulary.TRANSPOSED_CONVS[:2])
PRODUCTS = (*LAYERS, torch.matmul)
# Each element of the result is one of the operands', so these need no rounding of their own.
PICKING: tuple[Any, ...] = (*vocabulary.VIEWS, *vocabulary.MAX_POOLS, torch.relu, torch.clamp)
PICKING += (torch.cat, torch.stack, torch.flip, torch.tile, torch.gather, torch.index_put, torch.where)
PICKING += (torch.amax, torch.amin, torch.maximum, torch.minimum, functional.pad)
# Their kernels round to the operand's own grid.
AVERAGING = (*vocabulary.AVERAGE_POOLS[:2], functional.interpolate)
ORDERING = (torch.argmax, torch.argmin, *vocabulary.COMPARISONS)
_ANY_WIDTH: tuple[Any, ...] = (*PRODUCTS, torch.add, torch.sub, torch.mul, torch.mean, torch.sum)
_ANY_WIDTH += (torch.abs, torch.exp, torch.sqrt, torch.rsqrt)
_ANY_WIDTH += (torch.sigmoid, torch.tanh, torch.softmax, functional.leaky_relu)
_NARROW = (functional.hardswish, functional.gelu, functional.elu, torch.div, torch.log, torch.log_softmax)
COMPUTING = {torch.int8: (*_ANY_WIDTH, *_NARROW), torch.int16: _ANY_WIDTH}
_MOST_NAMED = 20


def is_float(x: object) -> bool:
    return isinstance(x, Value) and (x.dtype.is_floating_point or x.dtype.is_complex)


def float_operands(node: Node) -> list[Value]:
    """Not a layer's weights, nor what a body reads."""
    operands = node.args[:1] if node.op in LAYERS else node.args
    return [] if node.op in CONTROL else list(filter(is_float, nodes_in(operands)))  # type: ignore[arg-type]


def layer_name(node: Node) -> str:
    """A fused op of TFLite has the names of all its parts."""
    return max(_path(node).split(";"), key=lambda name: "/" in name)


def _path(node: Node) -> str:
    return re.sub(r"(Stateful)?PartitionedCall(_\d+)?/", "", node.label) or op_name(node)


def op_name(node: Node) -> str:
    source = node.args[0] if isinstance(node.args[0], Results) else node
    return source.op_name.removesuffix(".default").removeprefix("fft_")


class Kept:
    """`keep_float`. A name is a call's, such as "softmax", or any run of the parts of a layer's."""

    def __init__(self, names: Iterable[str], program: Program, takes_floats: bool) -> None:
        self._names, self._takes_floats = list(names), takes_floats
        casts = (x for x in program.body.walk() if x.op in vocabulary.CASTS and _is_index(x))
        # Keras takes them as floats, which must stay whole.
        self.ids = {_input_behind(x) for x in casts} - {None}
        for name in self._names:
            if not any(self._matches(name, node) for node in program.body.walk()):
                layers = dict.fromkeys(map(layer_name, filter(computes, program.body.walk())))
                raise BridgeError(
                    f"keep_float names {name!r}, and the layers are {_listed(map(repr, layers))}"
                )

    def __contains__(self, node: Node) -> bool:
        source = _input_behind(node) if node.op in (*vocabulary.CASTS, *vocabulary.COMPARISONS) else None
        # Rounding would make other values equal the one that marks padding.
        finds_padding = source and node.op in (torch.eq, torch.ne) and isinstance(node.args[1], Constant)
        if source in self.ids or (finds_padding and self._takes_floats):
            return True
        return any(self._matches(name, node) for name in self._names)

    @staticmethod
    def _matches(name: str, node: Node) -> bool:
        in_path = re.search(rf"(^|[/;]){re.escape(name.strip('/'))}($|[/;.:])", _path(node))
        return bool(in_path) or name.lower() == op_name(node).lower()


def _is_index(x: Any) -> bool:
    return x.dtype in (torch.int32, torch.int64) and is_float(x.args[0])


def _input_behind(node: Node) -> str | None:
    x = node.args[0]
    while x.op in vocabulary.VIEWS and isinstance(x.args[0], Value):
        x = x.args[0]
    return x.label if x.op is None and x.scope is not None and x.scope.parent is None else None


def computes(node: Node) -> bool:
    """Whether it makes floats that were not among its operands."""
    made = node.values if isinstance(node, Results) else [node]
    return node.op not in PICKING and any(map(is_float, made))


def refuse_floats(program: Program, kept: Kept, dtype: torch.dtype) -> None:
    if nodes := [x for x in program.body.walk() if not _has_integer_form(x, dtype) and x not in kept]:
        raise refusal(nodes, dtype)


def refusal(nodes: Iterable[Node], dtype: torch.dtype) -> BridgeError:
    names = dict.fromkeys(f"{op_name(node)} at {layer_name(node)!r}" for node in nodes)
    return BridgeError(
        f"these have no {levels_of(dtype)} form: {_listed(names)}. "
        "To leave them in float, list the calls or their layers in keep_float="
    )


def _has_integer_form(node: Node, dtype: torch.dtype) -> bool:
    floats = list(filter(is_float, [node, *node.inputs]))
    if node.op in (*CONTROL, Tensor.size) or isinstance(node.args[0], Results) or not floats:
        return True
    if any(x.dtype != torch.float32 for x in floats):  # type: ignore[attr-defined]
        return False
    if node.op in LAYERS:
        return all(isinstance(x, Constant | None) for x in node.args[1:3])
    if node.op in ORDERING:
        return all(x.tensor.isfinite().all() for x in floats if isinstance(x, Constant))
    if node.op is functional.interpolate:
        return node.kwargs["mode"] in ("nearest", "linear", "bilinear")
    return node.op in (*PICKING, *AVERAGING, *COMPUTING[dtype], recurrent_ops.lstm, quantization.dequantize)


def _listed(names: Iterable[str]) -> str:
    first, more = (found := list(names))[:_MOST_NAMED], len(found) - _MOST_NAMED
    return ", ".join(first) + (f" and {more} more" if more > 0 else "")
