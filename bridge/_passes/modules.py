"""Moves the recurrent layers of an ordinary `nn.Module` onto bridge's ops."""

from typing import Any

import torch
from torch import Tensor, nn

from bridge._errors import BridgeError
from bridge._passes.hooks import settled
from bridge._runtime import int8_layers
from bridge._runtime.recurrent_layers import GRU, LSTM

_REPLACEMENTS = {nn.LSTM: LSTM, nn.GRU: GRU}
_CUDNN_BOOKKEEPING = ("_flat_weights", "_flat_weight_refs", "_flat_weights_names", "_all_weights")


def replace_layers(module: Any) -> Any:
    """Changes each layer's class in place, so that parameters, hooks and every reference to it survive.

    A subclass may compute something else, and is left alone.
    """
    for layer in _without_packed_layers(module).modules():
        if type(layer) in _REPLACEMENTS:
            layer.__class__ = _REPLACEMENTS[type(layer)]
            for name in _CUDNN_BOOKKEEPING:
                vars(layer).pop(name, None)
    return module


def _without_packed_layers(module: Any) -> Any:
    """Likewise for the layers of torch's `quantize_dynamic`. Their weights keep their values and scales."""
    for layer in list(module.modules()):
        # By name: torch has deprecated these classes.
        kind, is_packed = (
            type(layer).__name__,
            type(layer).__module__.startswith("torch.ao.nn.quantized.dynamic."),
        )
        if is_packed and kind in ("LSTM", "GRU", "Linear"):
            replacement = (_unpacked_linear if kind == "Linear" else _unpacked_recurrent)(layer)
            hooks = {k: v for k, v in vars(layer).items() if k.startswith(("_forward", "_backward"))}
            layer.__class__, layer.__dict__ = (
                type(replacement),
                vars(replacement.train(layer.training)) | hooks,
            )
    return module


def _unpacked_recurrent(packed: Any) -> nn.Module:
    options = ("input_size", "hidden_size", "num_layers", "bias", "batch_first", "dropout", "bidirectional")
    kind = LSTM if packed.mode == "LSTM" else GRU
    layer = kind(*(getattr(packed, name) for name in options), device="meta")
    for name, tensor in (packed.get_weight() | packed.get_bias()).items():
        if name in layer._parameters:
            _install(layer, name, tensor, name, (-1,))
    return layer


def _unpacked_linear(packed: Any) -> nn.Module:
    weight, bias = packed.weight(), packed.bias()
    layer: Any = nn.Linear(packed.in_features, packed.out_features, bias is not None, device="meta")
    _install(layer, "weight", weight, "weight_int8", (-1, 1))
    if bias is not None:
        layer.bias = nn.Parameter(bias.detach())
    if weight.is_quantized:
        layer.__class__, layer.compute = int8_layers.Linear, "float"
    return layer


def _install(
    layer: nn.Module, name: str, tensor: Tensor, int8_name: str, scale_shape: tuple[int, ...]
) -> None:
    delattr(layer, name)
    if not tensor.is_quantized:
        layer.register_parameter(name, nn.Parameter(tensor.detach()))
        return
    if tensor.qscheme() == torch.per_tensor_affine:
        scale, zero = torch.tensor([tensor.q_scale()]), torch.tensor(tensor.q_zero_point())
    else:
        scale, zero = tensor.q_per_channel_scales().float(), tensor.q_per_channel_zero_points()
    if zero.any():
        raise BridgeError(f"{name} is quantised about a zero point, and only symmetric weights are supported")
    layer.register_buffer(int8_name, tensor.int_repr())
    layer.register_buffer(f"{name}_scale", scale.reshape(scale_shape))


def with_bridge_layers(module: nn.Module) -> nn.Module:
    """A copy that shares the module's tensors."""
    return replace_layers(settled(module))
