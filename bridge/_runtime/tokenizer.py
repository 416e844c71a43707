"""The part of a text model that turns strings into ids."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
from torch import Tensor

from bridge._errors import BridgeError
from bridge._runtime.signature import TEXT, Port
from bridge._runtime.strings import Pool

HOW = "It takes ids in place of text; bridge.tokenizer(module) makes them."
_FREE_BYTES, _MOST_GROWTH = 1 << 22, 256  # of all the strings that one call makes


class Tokenizer:
    """Takes the source's inputs, and returns the module's: ids for each text, and the others as they are."""

    def __init__(
        self,
        ports: Sequence[tuple[Any, ...]],
        counts: Sequence[int],
        words: Sequence[bytes],
        graph: Callable[..., Sequence[Tensor]],
    ) -> None:
        """`counts` has the number of the module's inputs that each port becomes. `graph` takes the texts."""
        self.ports = tuple(Port(*port) for port in ports)
        self.counts, self.words, self._graph = tuple(counts), tuple(words), graph
        self._known = {word: i for i, word in enumerate(words)}

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokenizer, (tuple(map(tuple, self.ports)), self.counts, self.words, self._graph)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # nothing changes it

    def __repr__(self) -> str:
        return f"Tokenizer({', '.join(f'{port.name!r}: {port}' for port in self.ports)})"

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        inputs, others = self.replaced(args, named, lambda i, ids: ids)
        if others or len(args) > len(self.ports):
            raise BridgeError(f"the tokenizer takes only the inputs {[port.name for port in self.ports]}")
        return inputs[0] if len(inputs) == 1 else inputs

    def replaced(
        self, args: Sequence[Any], named: dict[str, Any], placed: Callable[[int, Tensor], Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments for the module. `placed` has the last word on each tensor of ids, by position."""
        named, given = dict(named), list(args)
        for port in self.ports[len(args) :]:
            if port.name not in named:
                raise BridgeError(f"input {port.name!r} is missing")
            given.append(named.pop(port.name))
        texts = [as_texts(port, x) for port, x in zip(self.ports, given, strict=False) if port.dtype == TEXT]
        size = sum(len(string) + 1 for x in texts for string in x.flat)
        with (pool := Pool(self.words, self._known, _FREE_BYTES + _MOST_GROWTH * size)).in_use():
            ids = iter(self._graph(*(pool.handles(x.flat).reshape(x.shape) for x in texts)))
        inputs: list[Any] = []
        for port, count, x in zip(self.ports, self.counts, given, strict=False):
            for _ in range(count):
                inputs.append(placed(len(inputs), next(ids).contiguous()) if port.dtype == TEXT else x)
        return (*inputs, *given[len(self.ports) :]), named


def is_text(x: Any) -> bool:
    """An empty list counts, because nothing else tells its dtype."""
    while isinstance(x, list | tuple) and x:
        x = x[0]
    kind = getattr(getattr(x, "dtype", None), "kind", None)
    return isinstance(x, str | bytes | list | tuple) or kind in ("U", "S", "T", "O")


def as_texts(port: Port, x: Any) -> np.ndarray:
    """An array of UTF-8 bytes. As in Keras, a last axis of size 1 may be left out."""
    array, dims = np.array(x, dtype=object), port.dims
    if dims and dims[-1] == 1 and array.ndim == len(dims) - 1:
        array = array[..., None]
    if others := [item for item in array.flat if not isinstance(item, str | bytes)]:
        raise BridgeError(f"input {port.name!r} must be {port}, and holds a {type(others[0]).__name__}")
    sizes = zip(array.shape, dims or (), strict=False)
    if dims is not None and (array.ndim != len(dims) or any(a != b for a, b in sizes if isinstance(b, int))):
        raise BridgeError(f"input {port.name!r} must be {port}, not {Port('', TEXT, array.shape)}")
    try:
        strings = [item.encode() if isinstance(item, str) else bytes(item) for item in array.flat]
    except UnicodeEncodeError as error:
        raise BridgeError(f"input {port.name!r} is not Unicode text: {error}") from error
    return np.array(strings, dtype=object).reshape(array.shape)
