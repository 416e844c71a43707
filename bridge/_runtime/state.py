"""State that a source carries from one call to the next."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from bridge._errors import BridgeError
from bridge._runtime.tracing import is_exporting

# Each State's live value and whether it is fresh, by the State's id. Inductor's freezing takes any tensor
# that it reaches through a module for a constant, and compiles again whenever that is replaced.
_LIVE: dict[int, list[Any]] = {}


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
        self._hold(initial.clone(), True)

    def _hold(self, value: Tensor, fresh: bool) -> None:
        _LIVE[id(self)] = [value, fresh]
        weakref.finalize(self, _LIVE.pop, id(self))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"value": self.value, "fresh": self.fresh}

    def __setstate__(self, fields: dict[str, Any]) -> None:
        self._hold(fields.pop("value"), fields.pop("fresh"))
        super().__setstate__(fields)

    @property
    def fresh(self) -> bool:
        return _LIVE[id(self)][1]

    @fresh.setter
    def fresh(self, fresh: bool) -> None:
        _LIVE[id(self)][1] = fresh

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
        value = _LIVE[id(self)][0]
        fits = value.shape == shape
        if not fits and not self.fresh:
            raise BridgeError(
                f"state {self.name!r} has shape {list(value.shape)} and this call needs {list(shape)}: "
                "call bridge.reset_state(module) before changing the batch size"
            )
        # Autograd cannot save a tensor that an earlier call made in inference mode.
        value = value.clone() if torch.is_grad_enabled() else value
        return value if fits else torch.broadcast_to(value, shape)

    def __call__(self, *arguments: Any) -> Tensor:
        """torch's own search for every kind of hook takes longer than the call."""
        is_hooked = self._forward_pre_hooks or self._forward_hooks
        return super().__call__(*arguments) if is_hooked else self.forward(*arguments)

    def store(self, value: Tensor) -> None:
        if not is_exporting():
            live, value = _LIVE[id(self)], value.detach()
            live[0] = value.clone() if value.dtype == live[0].dtype else value.to(live[0].dtype)
            live[1] = False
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
