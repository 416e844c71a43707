"""Loads a `state_dict` from the first release, which rounded some weights that are now kept as floats.

Each function edits the dict that `load_state_dict` is about to read.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn

from bridge._runtime import gradients
from bridge._runtime.quantization import dequantize, fake_quantize, fake_quantize_range, quantize


def upgrade(module: fx.GraphModule, state: dict[str, Tensor], prefix: str) -> None:
    own = {prefix + name: x for name, x in (*module._parameters.items(), *module._buffers.items())}
    for op, keys in _calls(module, prefix, {}):
        keys = [key if key in own else None for key in keys]
        if op is fake_quantize_range and keys[1] and keys[2] and isinstance(own[keys[1]], nn.Parameter):
            _learned_range(state, own, *keys[:3])
        elif op is not fake_quantize_range and keys[0] in state and keys[1]:
            _before_its_pair(state, own, *keys[:3])
    unrounded(module, state, prefix)


def unrounded(module: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """For a weight that `quantize` leaves in float. It is also a hook, which pickles name."""
    for name, weight in (*module._parameters.items(), *module._buffers.items()):
        key = next((key for key in (f"{prefix}{name}_int8", prefix + name) if key in state), None)
        is_float = weight is not None and weight.is_floating_point()
        if key and is_float and state[key].dtype == torch.int8 and f"{prefix}{name}_scale" in state:
            scale = state.pop(f"{prefix}{name}_scale").reshape(-1, *[1] * (state[key].ndim - 1))
            state[prefix + name] = dequantize(state.pop(key), scale)


def _calls(module: Any, prefix: str, captured: dict[fx.Node, Any]) -> Iterator[tuple[Any, list[Any]]]:
    """Each call that rounds, in bodies too, with the key of the tensor that each argument stands for."""

    def key_of(x: Any) -> Any:
        while getattr(x, "target", None) in (gradients.with_slope, torch.reshape, torch.permute):
            x = x.args[x.target is gradients.with_slope]
        return prefix + x.target if getattr(x, "op", None) == "get_attr" else captured.get(x)

    for node in module.graph.nodes:
        if node.target in (quantize, fake_quantize, fake_quantize_range):
            yield node.target, list(map(key_of, node.args))
        for body in module.get_submodule(node.target).children() if node.op == "call_module" else ():
            if isinstance(body, fx.GraphModule):
                params = body.graph.find_nodes(op="placeholder")[::-1]
                yield from _calls(body, "", dict(zip(params, map(key_of, node.args[-1][::-1]), strict=False)))


def _before_its_pair(state: dict[str, Tensor], own: Any, weight: str, scale: str, zero: str | None) -> None:
    """It was stored as its integers, or with a zero point as whole floats that lacked it."""
    stored = state[weight]
    if stored.element_size() > 1:
        is_old = (
            zero and torch.equal(stored, stored.round()) and not torch.equal(stored, own[weight].to(stored))
        )
        if is_old and scale in state:
            state[weight] = stored * state[scale]
        return
    state[scale] = state.get(scale, own[scale]).reshape(own[scale].shape)
    state[weight] = dequantize(stored, state[scale].to(stored.device), state.get(zero or ""))


def _learned_range(state: dict[str, Tensor], own: Any, x: str | None, high: str, low: str) -> None:
    """A weight's range was not stored. Another's keys held its moved ends, its step and the inverse."""
    if f"{high}_1" in state and f"{low}_1" in state and f"{high}_1" not in own:
        del state[f"{high}_1"]
        ends = state[low], state.pop(f"{low}_1")
        state[high], state[low] = (end.reshape(own[low].shape) for end in ends)
    elif x in state and high not in state and low not in state:
        state[high], state[low] = own[high], own[low]
