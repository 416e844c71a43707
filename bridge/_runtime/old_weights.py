"""Edits a `state_dict` from the first release, where it only spells a tensor differently."""

from typing import Any

import torch
from torch import Tensor, nn

from bridge._runtime.quantization import dequantize


def unrounded(module: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """For a weight that `quantize` now leaves in float. It is also a hook, which pickles name."""
    for name, weight in (*module._parameters.items(), *module._buffers.items()):
        key = next((key for key in (f"{prefix}{name}_int8", prefix + name) if key in state), None)
        is_float = weight is not None and weight.is_floating_point()
        if key and is_float and state[key].dtype == torch.int8 and f"{prefix}{name}_scale" in state:
            scale = state.pop(f"{prefix}{name}_scale").reshape(-1, *[1] * (state[key].ndim - 1))
            state[prefix + name] = dequantize(state.pop(key), scale)


def reshaped(module: nn.Module, state: dict[str, Tensor], prefix: str) -> None:
    """The axes of size 1 around a vector follow the transposes that a conversion cancels."""
    for name, x in (*module.named_parameters(), *module.named_buffers()):
        if isinstance(old := state.get(prefix + name), Tensor) and old.squeeze().shape == x.squeeze().shape:
            state[prefix + name] = old.reshape(x.shape)
