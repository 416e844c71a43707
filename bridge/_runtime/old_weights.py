"""Loads a `state_dict` from the first release, which rounded some weights that are now kept as floats.

Each function edits the dict that `load_state_dict` is about to read.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn

from bridge._runtime.quantization import dequantize, fake_quantize, quantize


def before_their_pairs(module: fx.GraphModule, state: dict[str, Tensor], prefix: str) -> None:
    """For each weight that an ONNX QuantizeLinear rounds. No gradient reached it then."""
    own = {prefix + name: x for name, x in (*module.named_parameters(), *module.named_buffers())}
    for keys in _pairs(module, prefix, {}):
        weight, scale, zero = (key if key in own else None for key in (*keys, None)[:3])
        if weight and scale and weight in state:
            _before_its_pair(state, own, prefix, weight, scale, zero)


def unrounded(module: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """For a weight that `quantize` leaves in float. It is also a hook, which pickles name."""
    for name, weight in (*module._parameters.items(), *module._buffers.items()):
        key = next((key for key in (f"{prefix}{name}_int8", prefix + name) if key in state), None)
        is_float = weight is not None and weight.is_floating_point()
        if key and is_float and state[key].dtype == torch.int8 and f"{prefix}{name}_scale" in state:
            scale = state.pop(f"{prefix}{name}_scale").reshape(-1, *[1] * (state[key].ndim - 1))
            state[prefix + name] = dequantize(state.pop(key), scale)


def _pairs(module: Any, prefix: str, captured: dict[fx.Node, Any]) -> Iterator[list[Any]]:
    """For each call that rounds, in bodies too, the key of the tensor that each argument stands for."""

    def key_of(x: Any) -> Any:
        while getattr(x, "target", None) in (torch.reshape, torch.permute):
            x = x.args[0]
        return prefix + x.target if getattr(x, "op", None) == "get_attr" else captured.get(x)

    for node in module.graph.nodes:
        if node.target in (quantize, fake_quantize, dequantize):
            yield list(map(key_of, node.args))
        for body in module.get_submodule(node.target).children() if node.op == "call_module" else ():
            if isinstance(body, fx.GraphModule):
                params = body.graph.find_nodes(op="placeholder")[::-1]
                yield from _pairs(body, "", dict(zip(params, map(key_of, node.args[-1][::-1]), strict=False)))


def _before_its_pair(
    state: dict[str, Tensor], own: Any, prefix: str, weight: str, scale: str, zero: str | None
) -> None:
    """It was stored as its integers, or with a zero point as whole floats that lacked it."""
    stored, wanted = state[weight], own[weight]
    if not stored.is_floating_point():
        if wanted.is_floating_point():
            state[scale] = state.get(scale, own[scale]).reshape(own[scale].shape)
            state[weight] = dequantize(stored, state[scale].to(stored.device), state.get(zero or ""))
        return
    if not (zero and scale in state and stored.equal(stored.round())) or stored.equal(wanted.to(stored)):
        return
    offset = state.get(zero, own[zero]).to(stored.device)
    if wanted.is_floating_point():
        state[weight] = stored * state[scale]
    else:  # `bridge.quantize` has rounded it for good
        state[weight] = quantize(
            stored, stored.new_ones(()), offset, str(wanted.dtype).removeprefix("torch.")
        )
    for key in state.keys() - own.keys():
        if key.startswith(prefix) and state[key].dtype == offset.dtype and state[key].equal(offset):
            del state[key]  # the file's second copy of the zero point
