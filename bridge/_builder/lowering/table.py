"""The table of decompositions."""

from collections.abc import Callable
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])

# A decomposition takes its call's arguments in canonical form, and records the same result in simpler calls.
# It returns None for a form that it cannot simplify.
DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {}


def decomposes(*ops: Any) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        DECOMPOSITIONS.update(dict.fromkeys(ops, function))
        return function

    return register


def decomposed(op: Any, *args: Any, **kwargs: Any) -> Any:
    """The call's result in simpler calls, or None."""
    return DECOMPOSITIONS[op](*args, **kwargs) if op in DECOMPOSITIONS else None
