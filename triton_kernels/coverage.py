"""Which calls the kernels take."""

import torch

from bridge._calls import GruCall, LstmCall
from bridge.triton_kernels import devices
from bridge.triton_kernels.arithmetic import ACTIVATIONS
from bridge.triton_kernels.cells import cell_of
from bridge.triton_kernels.tiling import MAX_HIDDEN, MAX_INT8_HIDDEN, backward_tiling_for, tiling_for


def why_not(call: LstmCall | GruCall) -> str | None:
    if reason := devices.why_not_on(call.x.device):
        return reason
    if call.x.dtype == torch.float64:
        return "it does not compute in float64"
    keeps_int8 = call.w_hh_scale and not getattr(call, "w_hh_zero", None)
    largest = MAX_INT8_HIDDEN if keeps_int8 and not cell_of(call).swaps_within_a_step else MAX_HIDDEN
    for size in (call.hidden_size, call.w_hh[0].shape[1]):
        if not 1 <= size <= largest:
            return f"for this cell and these weights it takes hidden sizes from 1 to {largest}, not {size}"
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


def why_not_unwind(call: LstmCall | GruCall) -> str | None:
    if reason := why_not(call):
        return reason
    if len(call.x) == 0:
        return "there is no step to unwind"
    if backward_tiling_for(call) is None:
        return "at this size and precision, the device cannot hold the backward's weights on chip"
    return None
