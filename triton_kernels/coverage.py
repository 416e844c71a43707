"""Which calls the kernels take."""

import torch

from bridge._calls import LstmCall
from bridge.triton_kernels import devices
from bridge.triton_kernels.arithmetic import ACTIVATIONS
from bridge.triton_kernels.tiling import MAX_HIDDEN


def why_not_lstm(call: LstmCall) -> str | None:
    if reason := devices.why_not_on(call.x.device):
        return reason
    if call.x.dtype == torch.float64:
        return "it does not compute in float64"
    if not 1 <= call.hidden_size <= MAX_HIDDEN:
        return f"it takes hidden sizes from 1 to {MAX_HIDDEN}, not {call.hidden_size}"
    if call.compute == "int8" and (call.w_ih_scale or call.w_hh_scale):
        return "it does not round activations to int8"
    for functions in call.functions:
        for function in functions:
            if function.name not in ACTIVATIONS:
                return f"it has no {function.name} activation"
    if call.w_proj:
        return "it has no projection"
    if call.norm_gain:
        return "it has no layer norm"
    return None
