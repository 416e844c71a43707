"""What an ONNX name can stand for besides a `Value`. An op takes these only where it is annotated to."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from onnx import TensorProto

from bridge._builder import T, Value
from bridge._errors import Unsupported


@dataclass(frozen=True)
class Narrow:
    """A tensor of a float8 or sub-byte type, as a tensor of a torch dtype that holds all its values."""

    value: Value
    code: int

    def __str__(self) -> str:
        return f"a {TensorProto.DataType.Name(self.code).lower()} tensor"


@dataclass(frozen=True)
class Listed:
    """A sequence whose length is known."""

    items: tuple[Value, ...] = ()

    def __str__(self) -> str:
        return "a sequence"


@dataclass(frozen=True)
class Stacked:
    """A sequence of tensors of one shape, along axis 0 of `value`. Its length may be dynamic."""

    value: Value

    @property
    def items(self) -> tuple[Value, ...]:
        if not isinstance(length := self.value.shape[0], int):
            raise Unsupported("it needs the length of a sequence, which is known only at run time")
        return tuple(T.select(self.value, 0, i) for i in range(length))

    def __str__(self) -> str:
        return "a sequence of dynamic length"


@dataclass(frozen=True)
class Sliced:
    """A sequence of dynamic length: the parts of `value` along `axis`, between neighbouring `bounds`."""

    value: Value
    axis: int
    bounds: Value

    def __str__(self) -> str:
        return "a sequence of dynamic length whose tensors may differ in shape"


@dataclass(frozen=True)
class Growing:
    """A sequence inside the loop that builds it, of which only this step's additions are known."""

    origin: int  # its place among the carried values
    added: tuple[Value, ...] = ()

    def __str__(self) -> str:
        return "a sequence that a loop of dynamic length is building"


class Absent:
    """An optional with no element. One with an element is that element."""

    def __str__(self) -> str:
        return "an empty optional"


def plain(x: Any) -> Any:
    return x.value if isinstance(x, Narrow) else x


def tensors_only(body: Callable[..., Sequence[Any]]) -> Callable[..., Sequence[Value]]:
    """`body`, for control flow that is decided at run time."""

    def checked(*arguments: Any) -> Sequence[Value]:
        results = body(*arguments)
        for result in results:
            if not isinstance(result, Value):
                raise Unsupported(f"control flow that is decided at run time cannot return {result}")
        return results

    return checked
