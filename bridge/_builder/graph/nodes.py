"""The nodes of a program. Each is immutable, and `==` on nodes means "provably the same"."""

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import IntEnum
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor

from bridge._builder.graph import limits
from bridge._builder.graph import scope as scopes
from bridge._errors import Unsupported

_serials = itertools.count()


class Node:
    """The call `op(*args, **kwargs)`. Inputs and constants have no op."""

    def __init__(self, op: Any = None, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None):
        self.op, self.args, self.kwargs = op, args, kwargs or {}
        self.scope: scopes.Scope | None = scopes.current.get()
        self.label = scopes.label.get()
        self.serial = next(_serials)  # sorting by it is a topological order

    @property
    def inputs(self) -> list["Node"]:
        return list(nodes_in((self.args, tuple(self.kwargs.values()))))

    @property
    def op_name(self) -> str:
        function = self.op.function if isinstance(self.op, Foreign) else self.op
        return getattr(function, "__name__", str(function))

    @classmethod
    def __torch_function__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        from bridge._builder.recorder.record import call

        return call(op, *args, **(kwargs or {}))


def _operator(op: Callable[..., Any], reflected: bool = False, **options: Any) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        from bridge._builder.recorder.record import call

        if isinstance(operands[0], Size) and isinstance(operands[-1], Value):
            return NotImplemented  # the tensor's own operator takes sizes
        return call(op, *(operands[::-1] if reflected else operands), **options)

    return method


class Size(Node):
    """A Python int that is known only at run time, such as a dynamic dimension."""

    nonnegative = False

    __add__, __radd__ = _operator(operator.add), _operator(operator.add, True)
    __sub__, __rsub__ = _operator(operator.sub), _operator(operator.sub, True)
    __mul__, __rmul__ = _operator(operator.mul), _operator(operator.mul, True)
    __floordiv__, __rfloordiv__ = _operator(operator.floordiv), _operator(operator.floordiv, True)
    __mod__, __rmod__ = _operator(operator.mod), _operator(operator.mod, True)

    def __neg__(self) -> "Dim":
        return 0 - self

    def _refuse(self, *_: Any) -> NoReturn:
        raise Unsupported("it needs a size that is known only at run time; shapes= can fix the input's size")

    __bool__ = __index__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse

    def __repr__(self) -> str:
        return "?"


Dim = int | Size


class Type(NamedTuple):
    dtype: torch.dtype
    dims: Sequence[Dim | None] | None  # None for an unknown size, or an unknown rank


class Value(Node):
    """A tensor."""

    items: np.ndarray | None = None  # of Dim, for a small tensor made from sizes

    def __init__(self, type: Type, *call: Any) -> None:
        super().__init__(*call)
        limits.check_size(type.dims or ())
        self.dtype = type.dtype
        self.dims = None if type.dims is None else tuple(itertools.starmap(self._dim, enumerate(type.dims)))

    def _dim(self, axis: int, dim: Dim | None) -> Dim:
        if dim is None or (isinstance(dim, Size) and not dim.nonnegative):
            dim = Size(Tensor.size, (self, axis))
            dim.nonnegative = True
        return dim

    @property
    def type(self) -> Type:
        return Type(self.dtype, self.dims)

    @property
    def shape(self) -> tuple[Dim, ...]:
        if self.dims is None:
            raise Unsupported("it needs the rank of its input, which is unknown; give it with shapes=")
        return self.dims

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def static_numel(self) -> int | None:
        known = self.dims is not None and all(isinstance(dim, int) for dim in self.dims)
        return math.prod(map(int, self.shape)) if known else None

    def behind(self, *ops: Any) -> "Value":
        """What this is made from by any run of these calls."""
        x = self
        while x.op in ops and isinstance(x.args[0], Value):
            x = x.args[0]
        return x

    __add__, __radd__ = _operator(torch.add), _operator(torch.add, True)
    __sub__, __rsub__ = _operator(torch.sub), _operator(torch.sub, True)
    __mul__, __rmul__ = _operator(torch.mul), _operator(torch.mul, True)
    __truediv__, __rtruediv__ = _operator(torch.div), _operator(torch.div, True)
    __floordiv__, __mod__ = _operator(torch.div, rounding_mode="floor"), _operator(torch.remainder)
    __pow__, __matmul__, __neg__ = _operator(torch.pow), _operator(torch.matmul), _operator(torch.neg)
    __lt__, __le__, __gt__, __ge__ = map(_operator, (torch.lt, torch.le, torch.gt, torch.ge))
    __and__, __or__ = _operator(torch.logical_and), _operator(torch.logical_or)
    __lshift__, __rshift__ = _operator(torch.bitwise_left_shift), _operator(torch.bitwise_right_shift)
    __rlshift__ = _operator(torch.bitwise_left_shift, True)
    __rpow__, __abs__ = _operator(torch.pow, True), _operator(torch.abs)
    __invert__ = _operator(torch.logical_not)
    __iter__ = None  # or Python would index for ever

    def __getitem__(self, key: Any) -> "Value":
        from bridge._builder.operations.indexing import index

        return index(self, key)

    def __bool__(self) -> bool:
        raise Unsupported("it branches on a value that is known only at run time")

    def __repr__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}{'[...]' if self.dims is None else list(self.dims)}"


class Kind(IntEnum):
    """How a module holds a constant. What is folded from several takes the highest."""

    LITERAL = 0  # left out of state_dict(): shapes, epsilons, masks
    STORED = 1  # a buffer in state_dict(): running statistics, int8 weights and their scales
    FROZEN = 2  # a Parameter that needs no gradient
    WEIGHT = 3


class Constant(Value):
    """A tensor that is known at conversion time. It belongs to no scope."""

    view: tuple[Any, tuple[Any, ...]] | None = None  # the reshape or permute that this was folded from
    origin: Node | None = None  # the call on weights that this was folded from, of any kind
    plain: "Constant | None" = None  # its form in the first release, if that differs: see `constants.plain`
    varies = False  # it is made from a variable, so even a comparison with it must follow training
    is_held = False  # a module stores it as it is, and computes what is folded from it

    def __init__(self, tensor: Tensor, name: str = "", kind: Kind = Kind.LITERAL) -> None:
        super().__init__(Type(tensor.dtype, tensor.shape))
        self.tensor, self.name, self.kind, self.scope = tensor, name, kind, None


class Results(Node):
    """A call that returns several tensors. Each is a `getitem` of it."""

    values: tuple[Value, ...] = ()


class Foreign(NamedTuple):
    """The op of a torch call outside the vocabulary. It runs, but no pass or writer knows it."""

    function: Callable[..., Any]


class Block:
    """The current scope as a function of `params`, which may also read `captures` from outside."""

    def __init__(self, params: Sequence[Value], results: Sequence[Value]) -> None:
        self.scope = scopes.current.get()
        self.params, self.results = tuple(params), tuple(results)
        reached: set[Node] = set()
        pending: list[Node] = [*results, *self.scope.effects]
        while pending:
            if (node := pending.pop()) not in reached:
                reached.add(node)
                if node.scope is self.scope:
                    pending += node.inputs
        in_order = sorted(reached, key=operator.attrgetter("serial"))
        self.nodes = [node for node in in_order if node.scope is self.scope and node.op is not None]
        self.captures = [node for node in in_order if node.scope is not self.scope]

    def walk(self) -> Iterator[Node]:
        """Every call, in nested blocks too."""
        for node in self.nodes:
            yield node
            for argument in node.args:
                if isinstance(argument, Block):
                    yield from argument.walk()


def nodes_in(argument: Any) -> Iterable[Node]:
    if isinstance(argument, Node):
        yield argument
    elif isinstance(argument, tuple):
        for part in argument:
            yield from nodes_in(part)
    elif isinstance(argument, slice):
        yield from nodes_in((argument.start, argument.stop))
    elif isinstance(argument, Block):
        yield from argument.captures


def map_nodes(argument: Any, function: Callable[[Any], Any]) -> Any:
    """`argument` with each node replaced. Sequences come back as tuples."""
    if isinstance(argument, Node):
        return function(argument)
    if isinstance(argument, tuple | list):
        return tuple(map_nodes(part, function) for part in argument)
    if isinstance(argument, dict):
        return {key: map_nodes(part, function) for key, part in argument.items()}
    if isinstance(argument, slice):
        return slice(map_nodes(argument.start, function), map_nodes(argument.stop, function), argument.step)
    return argument
