"""Allocates a call's buffers and launches its kernels."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from bridge._calls import LstmCall, Tensors
from bridge.triton_kernels import devices
from bridge.triton_kernels.barrier import COUNTER_STRIDE
from bridge.triton_kernels.cells import Cell
from bridge.triton_kernels.input_gemm import input_gemm
from bridge.triton_kernels.tiling import Tiling, choose_tiling
from bridge.triton_kernels.time_loop import time_loop

PATIENCE = 1 << 23  # polls of a barrier, each a trip to L2: a few seconds in all
_TIMED_OUT = "bridge: a recurrent kernel timed out waiting for its other programs"


def lstm(call: LstmCall) -> tuple[Tensor, ...]:
    """`why_not_lstm(call)` must be None."""
    options = call.gate_clip, call.cell_clip, call.repeat_output
    cells = [
        Cell(call.hidden_size, call.gates, len(call.gates), gate, candidate, squash, *options)
        for gate, candidate, squash in call.functions
    ]
    with torch.cuda.device(call.x.device) if call.x.is_cuda else nullcontext():
        return _run(call, cells, {"h": call.h0, "c": call.c0}, peephole=_each_dense(call.peephole))


def tiling_for(call: LstmCall) -> Tiling:
    limits = devices.limits(call.x.device)
    return choose_tiling(call.hidden_size, call.x.shape[1], len(call.w_hh), _precision(call.x.dtype), limits)


def _run(
    call: LstmCall, cells: list[Cell], initial: dict[str, Tensor | None], **arguments: Any
) -> tuple[Tensor, ...]:
    x, limits, tiling = call.x, devices.limits(call.x.device), tiling_for(call)
    steps, batch, _ = x.shape
    shape = len(cells), batch, call.hidden_size
    y = x.new_empty(steps, batch, len(cells) * call.hidden_size)
    arguments |= _weight_arguments(call.w_hh, call.w_hh_scale, call.w_hh_zero) | {
        "projected": _project_inputs(call, tiling.precision),
        "lengths": _dense(call.lengths),
        "mask": _dense(call.mask),
        "y": y,
        "steps": steps,
        "batch": batch,
        "reverse": int(call.reverse),
    }

    def advance(state: dict[str, Any], start: int, stop: int, dtype: torch.dtype) -> dict[str, Tensor]:
        final = {name: x.new_empty(shape, dtype=dtype) for name in state}
        states = {f"{name}0": _dense(s) for name, s in state.items()} | {
            f"{n}_n": s for n, s in final.items()
        }
        _launch_time_loop(arguments | states | {"start": start, "stop": stop}, cells, tiling, limits)
        return final

    if tiling.is_persistent(limits):
        return y, *advance(initial, 0, steps, x.dtype).values()
    # The slices cannot all run at once, so the end of a launch has to serve as their barrier.
    state = {
        n: x.new_zeros(shape, dtype=torch.float32) if s is None else s.float() for n, s in initial.items()
    }
    for step in range(steps):
        state = advance(state, step, step + 1, torch.float32)
    return y, *(s.to(x.dtype) for s in state.values())


def _launch_time_loop(
    arguments: dict[str, Any], cells: list[Cell], tiling: Tiling, limits: devices.Limits
) -> None:
    """Covers every direction and tile, in as few launches as the device can hold."""
    y, swaps, room = arguments["y"], tiling.swaps(limits), tiling.tiles_per_launch(limits)
    tiles = -(-arguments["batch"] // tiling.tile)
    directions = len(cells) if cells[0] == cells[-1] and len(cells) * tiles <= room else 1
    for first_direction in range(0, len(cells), directions):
        for first_tile in range(0, tiles, room):
            count = min(room, tiles - first_tile)
            mailboxes = counters = timed_out = None
            if swaps:
                mailboxes = y.new_empty(count * directions, 2, tiling.tile, tiling.width)
                counters = y.new_zeros(count * directions + 1, COUNTER_STRIDE.value, dtype=torch.int64)
                timed_out = counters[-1, 0]
            time_loop[tiling.slices, count, directions](
                **arguments,
                mailboxes=mailboxes,
                counters=counters,
                timed_out=timed_out,
                patience=PATIENCE,
                first_tile=first_tile,
                first_direction=first_direction,
                CELL=cells[first_direction],
                TILING=tiling,
                num_warps=tiling.warps,
                num_stages=1,
                maxnreg=255,  # without it, ptxas saves registers by loading h in several trips
                enable_fp_fusion=True,
                launch_cooperative_grid=swaps,
            )
            if timed_out is not None:
                # Checked on the device and in stream order: reading the flag here would stall the host.
                torch._assert_async(timed_out == 0, _TIMED_OUT)


def _project_inputs(call: LstmCall, precision: str) -> Tensor:
    (steps, batch, inputs), directions, rows = call.x.shape, len(call.w_ih), call.w_ih[0].shape[0]
    projected = call.x.new_empty(directions, steps, batch, rows, dtype=torch.float32)
    block, depth = 128, 128 // call.x.itemsize
    if precision == "tf32x3":  # tensor cores truncate their sums, which shows over many inputs
        precision, block, depth = "ieee", 64, 16
    elif inputs % 8:  # rows are loaded a value at a time, each with an address to hold
        depth = 32
    input_gemm[-(-steps * batch // block) * -(-rows // block), directions](
        x=_dense(call.x),
        **_weight_arguments(call.w_ih, call.w_ih_scale, call.w_ih_zero),
        bias=_each_dense(call.bias),
        projected=projected,
        tokens=steps * batch,
        ROWS=rows,
        INPUTS=inputs,
        PRECISION=precision,
        BLOCK=block,
        DEPTH=depth,
        num_warps=8,
        num_stages=3,
        enable_fp_fusion=True,
    )
    return projected


def _precision(dtype: torch.dtype) -> str:
    if dtype == torch.float32:
        switch = torch.backends.cudnn.rnn.fp32_precision  # type: ignore[attr-defined]
        return "tf32" if switch == "tf32" else "tf32x3"
    return "fp16" if dtype == torch.float16 else "bf16"


def _weight_arguments(weights: Tensors, scales: Tensors, zeros: Tensors) -> dict[str, Any]:
    """A stride of 0 repeats a per-tensor scale or zero point for every row."""
    return {
        "weight": _each_dense(weights),
        "scale": _each_dense(scales),
        "scale_stride": int(len(scales[0]) > 1) if scales else 0,
        "zero": _each_dense(zeros),
        "zero_stride": int(len(zeros[0]) > 1) if zeros else 0,
    }


def _each_dense(tensors: Tensors) -> tuple[Tensor | None, ...] | None:
    return tuple(map(_dense, tensors)) if tensors else None


def _dense(tensor: Tensor | None) -> Tensor | None:
    """Contiguous and aligned to 16 bytes: the one layout that the kernels are compiled for."""
    if tensor is None or (tensor.is_contiguous() and tensor.data_ptr() % 16 == 0):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
