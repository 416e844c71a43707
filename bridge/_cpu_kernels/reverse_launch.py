"""Turns a call into one plan of the reverse time loop per direction, and runs the plans."""

import ctypes
from typing import Any

import torch
from torch import Tensor

from bridge._calls import Gradients, LstmCall
from bridge._cpu_kernels import reverse_sequence
from bridge._cpu_kernels.execution import execute, useful_threads
from bridge._cpu_kernels.launch import options_of
from bridge._cpu_kernels.matrix import Matrix
from bridge._cpu_kernels.plan import Plan
from bridge._cpu_kernels.team import multiply_shares


def unwind_lstm(call: Any, tape: Tensor, gradients: Gradients) -> None:
    copies: list[Tensor] = []  # that plans point to

    def address(tensor: Tensor | None, dtype: torch.dtype = torch.float32) -> int:
        if tensor is not None and (tensor.dtype != dtype or not tensor.is_contiguous()):
            copies.append(tensor := tensor.to(dtype).contiguous())
        return 0 if tensor is None else tensor.data_ptr()

    def describe(matrix: Matrix, weight: Tensor) -> None:
        matrix.depth, matrix.rows = weight.shape
        matrix.weights, matrix.is_transposed = address(weight), True

    for d, w_hh in enumerate(call.w_hh):
        plan = Plan()
        plan.options, plan.hidden = options_of(call, d), call.hidden_size
        _, plan.steps, plan.batch, plan.tape_width = tape.shape
        plan.y, plan.y_stride = gradients.y.data_ptr() + 4 * d * w_hh.shape[1], gradients.y.shape[2]
        plan.h0 = plan.final_h = _of_direction(gradients.h, d)
        plan.c0 = plan.final_c = _of_direction(gradients.c, d)
        plan.tape, plan.unwinding.steps = _of_direction(tape, d), _of_direction(gradients.steps, d)
        plan.unwinding.step_width = gradients.steps.shape[3]
        plan.lengths, plan.mask = address(call.lengths, torch.int64), address(call.mask, torch.bool)
        if isinstance(call, LstmCall):
            second = call.w_proj[d] if call.w_proj else None
            for name in ("bias", "peephole", "norm_gain"):
                if vectors := getattr(call, name):
                    setattr(plan.given, name, address(vectors[d]))
                    setattr(plan.unwinding.totals, name, _of_direction(getattr(gradients, name), d))
        else:
            w_hh, second = (w_hh, None) if call.reset_after else w_hh.split(2 * plan.hidden)
        describe(plan.w_hh, w_hh)
        if second is not None:
            describe(plan.w_second, second)
        plan.team.size = useful_threads(plan)
        execute(reverse_sequence.run, multiply_shares, ctypes.addressof(plan), 0, 0)


unwind_gru = unwind_lstm


def _of_direction(tensor: Tensor | None, d: int) -> int:
    return 0 if tensor is None else tensor.data_ptr() + (d and 4 * (tensor.numel() // 2))
