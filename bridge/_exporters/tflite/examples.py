"""The size that each dynamic dimension has for the example. A TFLite tensor must declare one."""

from collections.abc import Sequence

from bridge._builder import Dim, Size, Value
from bridge._builder.vocabulary.formulas import estimate


class Examples:
    """A size that depends on data counts as 1."""

    def __init__(self) -> None:
        self._sizes: dict[Size, int] = {}

    def assume(self, x: Value, shape: Sequence[int]) -> None:
        for dim, size in zip(x.dims or (), shape, strict=False):
            if isinstance(dim, Size):
                self._sizes.setdefault(dim, size)

    def shape(self, dims: Sequence[Dim | None]) -> tuple[int, ...]:
        return tuple(1 if dim is None else max(estimate(dim, self._sizes, of_data=1), 0) for dim in dims)
