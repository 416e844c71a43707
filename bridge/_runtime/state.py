"""State that a source carries from one call to the next."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from bridge._errors import BridgeError


class State(nn.Module):
    initial: Tensor
    value: Tensor

    def __init__(self, name: str, initial: Tensor, kept: bool) -> None:
        super().__init__()
        self.name, self.kept = name, kept
        self.register_buffer("initial", initial, persistent=False)
        self.register_buffer("value", initial.clone(), persistent=False)
        self.fresh = True

    def forward(self, shape: Sequence[int], given: Tensor | None = None) -> Tensor:
        """The state at the start of this call."""
        if given is not None:
            return given
        if self.value.shape == shape:
            return self.value
        if not self.fresh:
            raise BridgeError(
                f"state {self.name!r} has shape {list(self.value.shape)} and this call needs {list(shape)}: "
                "call bridge.reset_state(module) before changing the batch size"
            )
        return torch.broadcast_to(self.value, shape)

    def store(self, value: Tensor) -> None:
        self.value = value.detach().to(self.value.dtype, copy=True)
        self.fresh = False


def reset_state(module: nn.Module) -> None:
    """Return the state that `module`, or any module inside it, keeps between calls to its initial value."""
    for part in module.modules():
        if isinstance(part, State):
            part.value, part.fresh = part.initial.clone(), True
