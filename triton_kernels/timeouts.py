"""What becomes of a launch's flag, which says that one of its barriers timed out."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

_TIMED_OUT = "bridge: a recurrent kernel timed out waiting for its other programs"
_flags: ContextVar[list[Tensor] | None] = ContextVar("bridge_timeouts", default=None)


def report(flag: Tensor) -> None:
    if (flags := _flags.get()) is not None:
        flags.append(flag)
    else:
        # Checked on the device and in stream order: reading the flag here would stall the host.
        torch._assert_async(flag == 0, _TIMED_OUT)


@contextmanager
def collected() -> Iterator[list[Tensor]]:
    """Hands the flags of this block's launches to the caller. A failed assertion would end the context."""
    flags: list[Tensor] = []
    token = _flags.set(flags)
    try:
        yield flags
    finally:
        _flags.reset(token)
