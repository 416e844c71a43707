"""Variables, and the values they have at each point of a call."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from bridge._builder import Constant, Kind, T, Value
from bridge._builder.graph.sizes import agree
from bridge._builder.operations.gradients import stop_gradient
from bridge._builder.programs import ties
from bridge._errors import Invalid, Unsupported

_STATISTIC = re.compile(r"(^|/)(moving_mean|moving_variance|mean|variance)(_\d+)?$")


def is_statistic(name: str) -> bool:
    return bool(_STATISTIC.search(name))


def kind_of(name: str, trains: bool) -> Kind:
    return Kind.WEIGHT if trains else Kind.STORED if is_statistic(name) else Kind.FROZEN


@dataclass(eq=False)
class Variable:
    name: str
    load: Callable[[], Tensor]
    kind: Kind
    is_tensor: bool = False  # a TF1 variable is read by any op, without ReadVariableOp

    @cached_property
    def initial(self) -> Constant:
        tensor = self.load()
        return ties.Variable(tensor, self.name, self.kind if tensor.is_floating_point() else Kind.STORED)


class Store:
    def __init__(self, state: dict[Variable, Value]) -> None:
        """`state` holds the variables that the graph is known to write. The rest are constants."""
        self.state = dict(state)
        self.seen: dict[Variable, None] = {}  # in order
        self.written: set[Variable] = set()

    def read(self, variable: Variable) -> Value:
        self.seen[variable] = None
        x = self.state.get(variable, variable.initial)
        return stop_gradient(x) if variable in self.written else x  # none passes through an assignment

    def write(self, variable: Variable, x: Value) -> Variable:
        old = self.read(variable)
        try:
            agree(old.ndim, old.ndim if x.dims is None else x.ndim, what="ranks")
            for sizes in zip(old.shape, x.dims or (), strict=False):
                agree(*sizes)
        except Invalid as error:
            raise Unsupported(f"it changes variable {variable.name!r} from {old} to {x}") from error
        self.written.add(variable)
        if variable in self.state:
            self.state[variable] = T.reshape(x, old.shape)
        return variable

    def values(self) -> list[Value]:
        return list(self.state.values())

    def replace(self, values: Sequence[Value]) -> None:
        """No values means no change."""
        self.state.update(zip(list(self.state), values, strict=False))

    @contextmanager
    def restored(self, values: Sequence[Value] = ()) -> Iterator[None]:
        """For a body, whose values mean nothing outside it."""
        before = self.values()
        self.replace(values)
        try:
            yield
        finally:
            self.replace(before)
