"""Allocates a call's buffers and launches its kernels. Ask `coverage` first whether they take the call."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from bridge._calls import Gradients, GruCall, LstmCall, Tensors
from bridge.triton_kernels import devices, timeouts
from bridge.triton_kernels.barrier import COUNTER_STRIDE
from bridge.triton_kernels.cells import cell_of
from bridge.triton_kernels.input_gemm import input_gemm
from bridge.triton_kernels.reverse_loop import reverse_loop
from bridge.triton_kernels.tiling import Tiling, backward_tiling_for, tiling_for
from bridge.triton_kernels.time_loop import time_loop

PATIENCE = 1 << 23  # polls of a barrier, each a trip to L2: a few seconds in all


def lstm(call: LstmCall, tape: Tensor | None = None) -> tuple[Tensor, ...]:
    # Layer norm comes before the bias.
    input_bias, late_bias = (None, call.bias) if call.norm_gain else (call.bias, None)
    return _run(call, input_bias, late_bias, [call.h0, call.c0], tape)


def gru(call: GruCall, tape: Tensor | None = None) -> tuple[Tensor, ...]:
    return _run(call, call.bias_ih, call.bias_hh, [call.h0], tape)


def unwind_lstm(call: LstmCall, tape: Tensor, gradients: Gradients) -> None:
    _unwind(call, call.bias if call.norm_gain else None, tape, gradients)


def unwind_gru(call: GruCall, tape: Tensor, gradients: Gradients) -> None:
    _unwind(call, None, tape, gradients)


def _unwind(call: LstmCall | GruCall, late_bias: Tensors, tape: Tensor, gradients: Gradients) -> None:
    tiling = backward_tiling_for(call)
    assert tiling is not None
    arguments = {
        "tape": _dense(tape),
        "dy": _dense(gradients.y),
        "dsteps": gradients.steps,
        "dh_state": gradients.h,
        "dc_state": gradients.c,
        "dbias": gradients.bias,
        "dpeephole": gradients.peephole,
        "dnorm_gain": gradients.norm_gain,
        "weight": _each_dense(call.w_hh),
        "bias": _each_dense(late_bias),
        **{n: _each_dense(getattr(call, n, None)) for n in ("peephole", "norm_gain", "w_proj")},
    }
    with _on_device_of(call.x):
        _launch_loop(reverse_loop, call, arguments, tiling, tiling.slices * tiling.tile * tiling.width)


def _run(
    call: LstmCall | GruCall,
    input_bias: Tensors,
    late_bias: Tensors,
    state: Sequence[Tensor | None],
    tape: Tensor | None,
) -> tuple[Tensor, ...]:
    x, limits, tiling = call.x, devices.limits(call.x.device), tiling_for(call)
    assert tiling is not None
    steps, batch, _ = x.shape
    directions, outputs = len(call.w_hh), call.w_hh[0].shape[1]
    shapes = [(directions, batch, size) for size in (outputs, call.hidden_size)[: len(state)]]

    def advance(state: Sequence[Tensor | None], start: int, stop: int, dtype: torch.dtype) -> list[Tensor]:
        final = [x.new_empty(shape, dtype=dtype) for shape in shapes]
        share: dict[str, Any] = {"start": start, "stop": stop}
        share.update(zip_longest(("h0", "c0"), map(_dense, state)))
        share.update(zip_longest(("h_n", "c_n"), final))
        _launch_loop(time_loop, call, arguments | share, tiling, tiling.tile * tiling.width)
        return final

    with _on_device_of(x):
        y = x.new_empty(steps, batch, directions * outputs)
        projected = _project_inputs(call, input_bias, tiling.precision)
        arguments = _layer_arguments(call) | {"projected": projected, "y": y, "tape": tape}
        arguments["bias"] = _each_dense(late_bias)
        if tiling.is_persistent(limits):
            return y, *advance(state, 0, steps, x.dtype)
        # The slices cannot all run at once, so the end of a launch has to serve as their barrier.
        wide = [
            x.new_zeros(shape, dtype=torch.float32) if initial is None else initial.float()
            for initial, shape in zip(state, shapes, strict=True)
        ]
        for step in range(steps):
            wide = advance(wide, step, step + 1, torch.float32)
        return y, *(final.to(x.dtype) for final in wide)


def _layer_arguments(call: LstmCall | GruCall) -> dict[str, Any]:
    proj_scale = getattr(call, "w_proj_scale", None)
    return {
        **_weight_arguments(call, "w_hh"),
        **{n: _each_dense(getattr(call, n, None)) for n in ("peephole", "norm_gain", "w_proj", "proj_bias")},
        "proj_scale": _each_dense(proj_scale),
        "proj_scale_stride": _stride(proj_scale),
    }


def _launch_loop(
    kernel: Any, call: LstmCall | GruCall, arguments: dict[str, Any], tiling: Tiling, mailbox_size: int
) -> None:
    """One launch, or one for each direction if the device cannot hold both."""
    x, limits = call.x, devices.limits(call.x.device)
    cells = [cell_of(call, direction) for direction in range(len(call.w_hh))]
    sequence = {"lengths": _dense(call.lengths), "mask": _dense(call.mask), "reverse": int(call.reverse)}
    swaps, room, tiles = tiling.swaps(limits), tiling.tiles_per_launch(limits), -(-x.shape[1] // tiling.tile)
    directions = len(cells) if cells[0] == cells[-1] and len(cells) * tiles <= room else 1
    count = min(room, tiles)
    for first_direction in range(0, len(cells), directions):
        mailboxes = counters = timed_out = None
        if swaps:
            mailboxes = x.new_empty(count * directions, 2, mailbox_size, dtype=torch.float32)
            counters = x.new_zeros(count * directions + 1, COUNTER_STRIDE.value, dtype=torch.int64)
            timed_out = counters[-1, 0]
        kernel[tiling.slices, count, directions](
            **arguments,
            **sequence,
            steps=x.shape[0],
            batch=x.shape[1],
            mailboxes=mailboxes,
            counters=counters,
            timed_out=timed_out,
            patience=PATIENCE,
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
            timeouts.report(timed_out)


def _project_inputs(call: LstmCall | GruCall, bias: Tensors, precision: str) -> Tensor:
    (steps, batch, inputs), directions, rows = call.x.shape, len(call.w_ih), call.w_ih[0].shape[0]
    projected = call.x.new_empty(directions, steps, batch, rows, dtype=torch.float32)
    block, depth = 128, 128 // call.x.itemsize
    if precision == "tf32x3":  # tensor cores truncate their sums, which shows over many inputs
        precision, block, depth = "ieee", 64, 16
    elif inputs % 8:  # rows are loaded a value at a time, each with an address to hold
        depth = 32
    input_gemm[-(-steps * batch // block) * -(-rows // block), directions](
        x=_dense(call.x),
        **_weight_arguments(call, "w_ih"),
        bias=_each_dense(bias),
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


def _on_device_of(x: Tensor) -> AbstractContextManager[Any]:
    return torch.cuda.device(x.device) if x.is_cuda else nullcontext()


def _weight_arguments(call: LstmCall | GruCall, name: str) -> dict[str, Any]:
    scales, zeros = getattr(call, f"{name}_scale"), getattr(call, f"{name}_zero", None)
    return {
        "weight": _each_dense(getattr(call, name)),
        "scale": _each_dense(scales),
        "scale_stride": _stride(scales),
        "zero": _each_dense(zeros),
        "zero_stride": _stride(zeros),
    }


def _stride(vectors: Tensors) -> int:
    """0 repeats a per-tensor scale or zero point for every row."""
    return int(len(vectors[0]) > 1) if vectors else 0


def _each_dense(tensors: Tensors) -> tuple[Tensor | None, ...] | None:
    return tuple(map(_dense, tensors)) if tensors else None


def _dense(tensor: Tensor | None) -> Tensor | None:
    """Contiguous and aligned to 16 bytes: the one layout that the kernels are compiled for."""
    if tensor is None or (tensor.is_contiguous() and tensor.data_ptr() % 16 == 0):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
