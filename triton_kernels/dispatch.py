"""Which of "triton" and "cudnn" to prefer for a call that both can run, without timing them now."""

from bridge._calls import GruCall, LstmCall
from bridge.triton_kernels import devices, dispatch_table
from bridge.triton_kernels.tiling import precision_of, tiling_for


def winner_in_the_table(call: LstmCall | GruCall) -> str | None:
    steps, batch, _ = call.x.shape
    shape = call.hidden_size, batch * len(call.w_hh), steps  # only single directions are measured
    timing = dispatch_table.nearest(
        dispatch_table.location(), devices.name(call.x.device), kind_of(call), *shape
    )
    return None if timing is None else "cudnn" if timing.cudnn_us < timing.triton_us else "triton"


def winner_by_design(call: LstmCall | GruCall) -> str:
    """All that the kernels have over cuDNN is to run the whole sequence with the weights on chip."""
    tiling, limits = tiling_for(call), devices.limits(call.x.device)
    assert tiling is not None
    return "cudnn" if tiling.slices * -(-call.x.shape[1] // tiling.tile) > limits.processors else "triton"


def kind_of(call: LstmCall | GruCall) -> str:
    """Such as "projected lstm fp16 int8"."""
    cell = "gru" if isinstance(call, GruCall) else "projected lstm" if call.w_proj else "lstm"
    return f"{cell} {precision_of(call.x.dtype)}{' int8' if call.w_hh_scale else ''}"
