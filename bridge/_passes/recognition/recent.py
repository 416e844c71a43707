"""What the first release did not recognise. Its `state_dict`s need a conversion that does not either."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass
class Recent:
    is_allowed: bool = True
    is_used: bool = False


_current: ContextVar[Recent | None] = ContextVar("recent", default=None)


@contextmanager
def recent_forms(is_allowed: bool) -> Iterator[Recent]:
    token = _current.set(recent := Recent(is_allowed))
    try:
        yield recent
    finally:
        _current.reset(token)


def may_use_recent() -> bool:
    """Ask only on meeting such a form, because asking costs a second conversion."""
    recent = _current.get() or Recent()
    recent.is_used = True
    return recent.is_allowed
