"""How large a model may be. A few bytes can describe far more than any machine could convert."""

import math
from collections.abc import Iterable

from bridge._errors import BridgeError, Unsupported

_MOST_NODES = 1_000_000  # counting a function's once for each call
_DEEPEST = 32  # subgraphs and functions within one another
_MOST_ELEMENTS = 1 << 36
_MOST_UNSTORED = 1 << 28  # elements that conversion must allocate, though the file does not hold them


def check_nodes(count: int) -> None:
    if count > _MOST_NODES:
        raise BridgeError(f"it has more than {_MOST_NODES:,} nodes, with its function calls expanded")


def check_depth(depth: int) -> None:
    if depth > _DEEPEST:
        raise BridgeError(f"its subgraphs or functions are nested more than {_DEEPEST} deep")


def check_size(dims: Iterable[object], *, allocated: bool = False) -> None:
    """A size that is dynamic or zero counts as one: strides must not overflow either."""
    sizes = [dim for dim in dims if isinstance(dim, int) and dim > 0]
    if math.prod(sizes) > (most := _MOST_UNSTORED if allocated else _MOST_ELEMENTS):
        raise Unsupported(f"a tensor with sizes {sizes} is past the limit of {most:,} elements")
