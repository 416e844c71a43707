"""Turns a call into one plan of the reverse time loop per direction, and runs the plans."""

import torch
from torch import Tensor

from bridge._calls import Gradients, GruCall, LstmCall
from bridge._cpu_kernels.execution import execute
from bridge._cpu_kernels.launch import Addresses, options_of
from bridge._cpu_kernels.matrix import Matrix
from bridge._cpu_kernels.plan import Plan


def unwind_lstm(call: LstmCall, tape: Tensor, gradients: Gradients) -> None:
    memory = Addresses()
    for d in range(len(call.w_hh)):
        plan = _plan(call, d, tape, gradients, memory)
        plan.c0 = plan.final_c = _of_direction(gradients.c, d)
        _describe_transposed(plan.w_hh, call.w_hh[d], memory)
        if call.w_proj:
            _describe_transposed(plan.w_second, call.w_proj[d], memory)
        for name in ("bias", "peephole", "norm_gain"):
            if vectors := getattr(call, name):
                setattr(plan.given, name, memory.address(vectors[d]))
                setattr(plan.unwinding.totals, name, _of_direction(getattr(gradients, name), d))
        execute(plan)


def unwind_gru(call: GruCall, tape: Tensor, gradients: Gradients) -> None:
    memory, split = Addresses(), 2 * call.hidden_size
    for d, weight in enumerate(call.w_hh):
        plan = _plan(call, d, tape, gradients, memory)
        _describe_transposed(plan.w_hh, weight if call.reset_after else weight[:split], memory)
        if not call.reset_after:
            _describe_transposed(plan.w_second, weight[split:], memory)
        execute(plan)


def _plan(call: LstmCall | GruCall, d: int, tape: Tensor, gradients: Gradients, memory: Addresses) -> Plan:
    plan = Plan()
    plan.options, plan.hidden = options_of(call, d), call.hidden_size
    _, plan.steps, plan.batch, plan.tape_width = tape.shape
    plan.tape = _of_direction(tape, d)
    plan.y, plan.y_stride = gradients.y.data_ptr() + 4 * d * gradients.h.shape[2], gradients.y.shape[2]
    plan.h0 = plan.final_h = _of_direction(gradients.h, d)
    plan.unwinding.steps, plan.unwinding.step_width = (
        _of_direction(gradients.steps, d),
        gradients.steps.shape[3],
    )
    if call.lengths is not None:
        plan.lengths = memory.address(call.lengths, torch.int64)
    if call.mask is not None:
        plan.mask = memory.address(call.mask, torch.bool)
    return plan


def _of_direction(tensor: Tensor | None, d: int) -> int:
    return 0 if tensor is None else tensor.data_ptr() + 4 * d * (tensor.numel() // len(tensor))


def _describe_transposed(matrix: Matrix, weight: Tensor, memory: Addresses) -> None:
    matrix.depth, matrix.rows = weight.shape
    matrix.weights, matrix.is_transposed = memory.address(weight), True
