"""State that a source carries from one call to the next."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from bridge._errors import BridgeError
from bridge._runtime.tracing import is_exporting

# Each State's live value, by the State's id. Inductor's freezing takes any tensor that it reaches through a
# module for a constant, and compiles again whenever that is replaced.
_LIVE: dict[int, list[Tensor]] = {}


class State(nn.Module):
    """The live value is not a buffer, because DistributedDataParallel gives every rank the first one's
    buffers. An exported program can only keep state in a buffer, so it uses `exported`."""

    initial: Tensor
    exported: Tensor

    def __init__(self, name: str, initial: Tensor, kept: bool) -> None:
        super().__init__()
        self.name, self.kept = name, kept
        self.register_buffer("initial", initial, persistent=False)
        self.register_buffer("exported", initial.clone(), persistent=False)
        self._hold(initial.clone())
        self.fresh = True

    def _hold(self, value: Tensor) -> None:
        _LIVE[id(self)] = [value]
        weakref.finalize(self, _LIVE.pop, id(self))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"value": self.value}

    def __setstate__(self, fields: dict[str, Any]) -> None:
        self._hold(fields.pop("value"))
        super().__setstate__(fields)

    @property
    def value(self) -> Tensor:
        return _LIVE[id(self)][0]

    @value.setter
    def value(self, value: Tensor) -> None:
        _LIVE[id(self)][0] = value

    def reset(self) -> None:
        self.value, self.fresh = self.initial.clone(), True

    def forward(self, shape: Sequence[int], given: Tensor | None = None) -> Tensor:
        """The state at the start of this call."""
        if given is not None:
            return given
        if is_exporting() or not self.kept:
            return torch.broadcast_to(self.exported, shape).clone()
        if self.value.shape != shape and not self.fresh:
            raise BridgeError(
                f"state {self.name!r} has shape {list(self.value.shape)} and this call needs {list(shape)}: "
                "call bridge.reset_state(module) before changing the batch size"
            )
        # Autograd cannot save a tensor that an earlier call made in inference mode.
        value = self.value.clone() if torch.is_grad_enabled() else self.value
        return value if value.shape == shape else torch.broadcast_to(value, shape)

    def store(self, value: Tensor) -> None:
        if not is_exporting():
            _LIVE[id(self)][0], self.fresh = value.detach().to(self.value.dtype, copy=True), False
        elif value.shape == self.exported.shape:
            self.exported.copy_(value.detach())
        else:
            raise BridgeError(f"state {self.name!r} has a dynamic size; to export it, use state='explicit'")

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Self:
        self.value = fn(self.value)
        return super()._apply(fn, *args, **kwargs)


def reset_state(module: nn.Module) -> None:
    """Return the state that `module`, or any module inside it, keeps between calls to its initial value."""
    for part in module.modules():
        if isinstance(part, State):
            part.reset()
