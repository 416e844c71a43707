"""Which calls the kernels take."""

import torch

from bridge._calls import GruCall, LstmCall
from bridge.triton_kernels import devices
from bridge.triton_kernels.arithmetic import ACTIVATIONS
from bridge.triton_kernels.tiling import MAX_HIDDEN, tiling_for


def why_not(call: LstmCall | GruCall) -> str | None:
    if reason := devices.why_not_on(call.x.device):
        return reason
    if call.x.dtype == torch.float64:
        return "it does not compute in float64"
    for size in (call.hidden_size, call.w_hh[0].shape[1]):
        if not 1 <= size <= MAX_HIDDEN:
            return f"it takes hidden sizes from 1 to {MAX_HIDDEN}, not {size}"
    if call.compute != "float" and (
        call.w_ih_scale or call.w_hh_scale or getattr(call, "w_proj_scale", None)
    ):
        return "it does not round activations to int8"
    for functions in call.functions:
        for function in functions:
            if function.name not in ACTIVATIONS:
                return f"it has no {function.name} activation"
    if tiling_for(call) is None:
        return "at this size and precision, the device cannot hold the layer's weights on chip"
    return None
