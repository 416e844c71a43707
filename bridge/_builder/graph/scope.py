"""Where new nodes go: the program or control-flow body being built, and the source node's name."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

_V = TypeVar("_V")


class Scope:
    def __init__(self, parent: "Scope | None") -> None:
        self.parent = parent
        self.root: Scope = parent.root if parent else self
        self.recorded: dict[Any, Any] = {}  # equal calls share one node
        self.effects: list[Any] = []  # assertions, which no result depends on
        self.folded_growth = 0

    def find(self, key: Any) -> Any:
        scope: Scope | None = self
        while scope and key not in scope.recorded:
            scope = scope.parent
        return scope.recorded[key] if scope else None


current: ContextVar[Scope] = ContextVar("bridge_scope")
label: ContextVar[str] = ContextVar("bridge_label", default="")


def program_scope() -> AbstractContextManager[Scope]:
    return setting(current, Scope(None))


def nested_scope() -> AbstractContextManager[Scope]:
    return setting(current, Scope(current.get()))


def reopened(scope: Scope) -> AbstractContextManager[Scope]:
    """Lets a writer spell a node of a finished block in other ops."""
    return setting(current, scope)


def labelled(name: str) -> AbstractContextManager[str]:
    """Nodes made in this block are named after `name`, in generated code and in errors."""
    return setting(label, name)


@contextmanager
def setting(variable: ContextVar[_V], value: _V) -> Iterator[_V]:
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)
