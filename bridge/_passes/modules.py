"""Moves the recurrent layers of an ordinary `nn.Module` onto bridge's ops."""

import copy
from typing import Any

from torch import Tensor, nn

from bridge._runtime.recurrent_layers import GRU, LSTM

_REPLACEMENTS = {nn.LSTM: LSTM, nn.GRU: GRU}
_CUDNN_BOOKKEEPING = ("_flat_weights", "_flat_weight_refs", "_flat_weights_names", "_all_weights")


def replace_layers(module: Any, kinds: tuple[type[nn.Module], ...]) -> Any:
    """Changes each layer's class in place, so that parameters, hooks and every reference to it survive.

    A subclass may compute something else, and is left alone.
    """
    for layer in module.modules():
        if type(layer) in kinds:
            layer.__class__ = _REPLACEMENTS[type(layer)]
            for name in _CUDNN_BOOKKEEPING:
                vars(layer).pop(name, None)
    return module


def with_bridge_layers(module: nn.Module) -> nn.Module:
    """A copy that shares the module's tensors."""
    shared = {id(tensor): tensor for tensor in (*module.parameters(), *module.buffers())}
    # Tensors that hooks compute, such as weight_norm's, are plain attributes and cannot be deep-copied.
    shared |= {id(x): x for part in module.modules() for x in vars(part).values() if isinstance(x, Tensor)}
    return replace_layers(copy.deepcopy(module, shared), tuple(_REPLACEMENTS))
