"""Decides between the kernels and cuDNN, for the `auto` backend."""

from collections.abc import Callable

from torch import Tensor

from bridge._calls import GruCall, LstmCall
from bridge.triton_kernels import cudnn, devices, dispatch_table
from bridge.triton_kernels.coverage import why_not
from bridge.triton_kernels.tiling import precision_of, tiling_for


def cudnn_if_better(call: LstmCall | GruCall) -> Callable[..., tuple[Tensor, ...]] | None:
    return cudnn.run if cudnn.takes(call) and _cudnn_wins(call) else None


def kind_of(call: LstmCall | GruCall) -> str:
    """Such as "projected lstm fp16 int8"."""
    cell = "gru" if isinstance(call, GruCall) else "projected lstm" if call.w_proj else "lstm"
    return f"{cell} {precision_of(call.x.dtype)}{' int8' if call.w_hh_scale else ''}"


def _cudnn_wins(call: LstmCall | GruCall) -> bool:
    if why_not(call):
        return True
    (steps, batch, _), device = call.x.shape, call.x.device
    shape = call.hidden_size, batch * len(call.w_hh), steps  # only single directions are measured
    if timing := dispatch_table.nearest(
        dispatch_table.location(), devices.name(device), kind_of(call), *shape
    ):
        return timing.cudnn_us < timing.triton_us
    # Unmeasured. All that the kernels have over cuDNN is to run the whole sequence with the weights on chip.
    tiling, limits = tiling_for(call), devices.limits(device)
    assert tiling is not None
    return tiling.slices * -(-batch // tiling.tile) > limits.processors
