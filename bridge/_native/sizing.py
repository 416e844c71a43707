"""Records a program again with an extent for each size that follows from the sizes of its inputs.

Equal extents are one node, so shapes agree, loops keep their shapes, and tests of sizes fold, as they do when
all sizes are fixed. Whatever is true only of the example call joins the checks in `Unknowns`.
"""

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bridge._builder import vocabulary
from bridge._builder.graph.constants import literal
from bridge._builder.graph.nodes import Block, Constant, Dim, Node, Size, Type, Value
from bridge._builder.programs.emit import to_function
from bridge._builder.programs.program import Program, rewrite
from bridge._builder.recorder.shape_values import items_of
from bridge._builder.vocabulary.formulas import result_sizes
from bridge._errors import Invalid
from bridge._native import extents
from bridge._native.extents import Extent, Int, Unknowns, same
from bridge._native.tensors import Shape, common_shape

_USUAL_AT_LEAST = 16  # a function that is tuned for less would be slow on long inputs
_ON_EXTENTS = {torch.sym_max: extents.largest, torch.sym_min: extents.smallest}


class Known(Size):
    """Like a constant, it belongs to no scope."""

    def __init__(self, extent: Extent) -> None:
        super().__init__(None, (extent,))
        self.extent, self.scope = extent, None

    @property
    def nonnegative(self) -> bool:  # type: ignore[override]
        return extents.example(self.extent) >= 0 and self.extent >= 0


def is_known(*dims: Any) -> bool:
    """Whether they can be worked out before the call."""
    return all(isinstance(dim, int | Known) for dim in dims)


def extent_of(dim: Any) -> Int:
    return dim.extent if isinstance(dim, Known) else dim


def shape_of(x: Any) -> Shape:
    return tuple(map(extent_of, x.shape))


class Solver:
    """A `sizes.Solver`."""

    def __init__(self) -> None:
        self.unknowns = Unknowns()
        self._nodes: dict[Extent, Known] = {}

    def program(self, program: Program, example: Sequence[Sequence[int]]) -> Program:
        """Dynamic sizes of one name are one unknown. One that is 0 in the example is fixed there."""
        named: dict[Any, Dim] = {}
        ports = []
        for i, (port, shape) in enumerate(zip(program.signature.inputs, example, strict=True)):
            dims: list[Any] = list(port.dims or [None] * len(shape))
            for axis, size in enumerate(shape):
                if not isinstance(dims[axis], int):
                    if (name := (dims[axis] or (i, axis), size)) not in named:
                        usual = max(size, _USUAL_AT_LEAST)
                        named[name] = size and self._node(self.unknowns.given(size, usual))
                    dims[axis] = named[name]
            ports.append(port._replace(dims=tuple(dims)))
        return rewrite(replace(program, signature=program.signature._replace(inputs=tuple(ports))))

    def _node(self, x: Int) -> Dim:
        if isinstance(x, Extent) and x not in self._nodes:
            self._nodes[x] = Known(x)
        return self._nodes[x] if isinstance(x, Extent) else x

    def computed(self, op: Any, a: Dim, b: Dim) -> Dim | None:
        return self._node(_ON_EXTENTS.get(op, op)(extent_of(a), extent_of(b))) if is_known(a, b) else None

    def same(self, a: Dim | None, b: Dim | None) -> bool:
        return is_known(a, b) and same(extent_of(a), extent_of(b))

    def common(self, dims: Sequence[Dim], broadcasts: bool) -> Dim | None:
        if not is_known(*dims):
            return None
        given = list(map(extent_of, dims))
        (best,) = common_shape(*((x,) for x in given))
        if not all(same(x, best) or (broadcasts and same(x, 1)) for x in given):
            raise Invalid(f"sizes of {' and '.join(str(extents.example(x)) for x in given)} do not fit")
        return self._node(best)

    def folded(self, op: Any, args: Sequence[Any]) -> Any:
        if op is Tensor.item:
            return self._in_torch(args[0])
        if op not in vocabulary.COMPARISONS or all(isinstance(x, Constant) for x in args):
            return None
        a, b = map(items_of, args)
        if a is None or b is None or not is_known(*a.flat, *b.flat):
            return None
        pairs = np.broadcast(a, b)
        answers = [_compared(op.__name__, extent_of(x), extent_of(y)) for x, y in pairs]
        return literal(torch.tensor(answers, dtype=torch.bool).reshape(pairs.shape))

    def _in_torch(self, x: Value) -> Dim | None:
        """A size that goes through tensors of floats, as a resize's does, is worked out before the call."""
        reached: dict[Node, None] = {}
        pending: list[Node] = [x]
        while pending:
            if (node := pending.pop()) not in reached and not isinstance(node, Constant):
                is_call = node.op in vocabulary.RULES and node.op not in vocabulary.RANDOM
                if not (is_call or isinstance(node, Known)) or any(isinstance(y, Block) for y in node.args):
                    return None
                reached[node] = None
                pending += node.inputs
        leaves = [node for node in reached if isinstance(node, Known)]
        calls = sorted((node for node in reached if node.op), key=operator.attrgetter("serial"))
        function = to_function(leaves, calls, [x]).forward
        given = [leaf.extent for leaf in leaves]
        return self._node(self.unknowns.derived(lambda *n: int(function(*n)[0]), given)) if given else None

    def typed(self, typed: Any, *call: Any) -> Any:
        """With a formula for each size that has one. None of those is 0, unless it is always."""
        if not isinstance(typed, Type):
            return tuple(map(self._without_empty, typed)) if isinstance(typed, tuple) else typed
        if typed.dims is not None and None in typed.dims:
            typed = Type(typed.dtype, result_sizes(Value(typed, *call)))
        return self._without_empty(typed)

    def _without_empty(self, typed: Type) -> Type:
        def checked(dim: Any) -> Any:
            if not isinstance(dim, Known) or dim.extent >= 1:
                return dim
            if not same(dim.extent, 0):
                raise Invalid(f"a tensor cannot have a size of {extents.example(dim.extent)}")
            return 0

        return typed if typed.dims is None else Type(typed.dtype, list(map(checked, typed.dims)))


def _compared(name: str, a: Int, b: Int) -> bool:
    if name not in ("eq", "ne"):
        return getattr(operator, name)(a, b)
    return (same(a, b) or not (a < b or a > b)) == (name == "eq")
