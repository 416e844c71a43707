"""The size that each dynamic dimension has for the example. A TFLite tensor must declare one."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from bridge._builder import Dim, Node, Size, Value, vocabulary
from bridge._builder.graph import sizes
from bridge._builder.graph.nodes import Type, map_nodes
from bridge._errors import Unsupported


class Examples:
    """A size that depends on data, or that the example makes impossible, counts as 1."""

    def __init__(self) -> None:
        self._sizes: dict[Size, int] = {}

    def assume(self, x: Value, shape: Sequence[int]) -> None:
        for dim, size in zip(x.dims or (), shape, strict=False):
            if isinstance(dim, Size):
                self._sizes.setdefault(dim, size)

    def shape(self, dims: Sequence[Dim | None]) -> tuple[int, ...]:
        return tuple(1 if dim is None else max(self._size(dim), 0) for dim in dims)

    def _size(self, dim: Dim) -> int:
        if isinstance(dim, Size) and dim not in self._sizes:
            try:
                self._sizes[dim] = self._computed(dim)
            except Unsupported:
                self._sizes[dim] = 1
        return self._sizes[dim] if isinstance(dim, Size) else dim

    def _computed(self, size: Size) -> int:
        if size.op in sizes.OPS:
            return int(sizes.compute(size.op, *map(self._size, size.args)))
        x = size.args[0]
        if (
            size.op is not Tensor.size
            or x.op not in vocabulary.RULES
            or not isinstance(x.args[0], Value | tuple)
        ):
            return 1
        args, kwargs = map_nodes((x.args, x.kwargs), self._stand_in)
        dim = vocabulary.RULES[x.op](*args, **kwargs).dims[size.args[1]]
        return dim if isinstance(dim, int) else 1

    def _stand_in(self, node: Node) -> Any:
        if isinstance(node, Value):
            return Value(Type(node.dtype, None if node.dims is None else self.shape(node.dims)))
        return self._size(node)  # type: ignore[arg-type]
