"""Turns a call into one plan per direction, and runs the plans."""

from collections.abc import Sequence
from functools import lru_cache

import numba
import torch
from torch import Tensor

from bridge._calls import GruCall, LstmCall, Tensors, parse_activations
from bridge._cpu_kernels import activations
from bridge._cpu_kernels.execution import execute
from bridge._cpu_kernels.matrix import Matrix
from bridge._cpu_kernels.plan import CELLS, Options, Plan
from bridge._cpu_kernels.tiles import INTEGER, WIDENED

_INTEGER_DEPTH = 2**16  # 255 * 127 times this fits an int32


def why_not_lstm(call: LstmCall | GruCall) -> str | None:
    x = call.x
    if not x.is_cpu:
        return f"its tensors are on {x.device}"
    if x.dtype == torch.float64:
        return "it computes in float32, and the call is float64"
    if not x.numel() or not call.w_hh[0].numel():
        return "a size is zero"
    if call.compute == "uint8" and (isinstance(call, GruCall) or call.w_proj):
        return "it has compute='uint8' only for an LSTM without a projection"
    if call.compute == "int8" and max(x.shape[2], call.hidden_size, call.w_hh[0].shape[1]) > _INTEGER_DEPTH:
        return f"integer sums could overflow on rows of more than {_INTEGER_DEPTH} values"
    if numba.config.DISABLE_JIT:
        return "NUMBA_DISABLE_JIT is set"
    return None


why_not_gru = why_not_lstm


def lstm(call: LstmCall, tape: Tensor | None = None) -> tuple[Tensor, ...]:
    rows, out = call.w_hh[0].shape
    hidden = rows // len(call.gates)
    launch = _Launch(call, hidden, out)
    final_c = launch.new_state(hidden)
    for d in range(len(call.w_hh)):
        plan = launch.plan(d, tape)
        plan.c0, plan.final_c = launch.state(call.c0, d, hidden), launch.state(final_c, d, hidden)
        launch.describe(plan.w_ih, d, rows, launch.inputs, call.w_ih, call.w_ih_scale, call.w_ih_zero)
        launch.describe(plan.w_hh, d, rows, out, call.w_hh, call.w_hh_scale, call.w_hh_zero)
        if call.w_proj:
            launch.describe(plan.w_second, d, out, hidden, call.w_proj, call.w_proj_scale)
        given = plan.given
        if call.bias:
            given.bias = launch.address(call.bias[d])
        if call.peephole:
            given.peephole = launch.address(call.peephole[d])
        if call.norm_gain:
            given.norm_gain = launch.address(call.norm_gain[d])
        if call.proj_bias:
            given.proj_bias = launch.address(call.proj_bias[d])
        execute(plan)
    return launch.results(final_c)


def gru(call: GruCall, tape: Tensor | None = None) -> tuple[Tensor, ...]:
    rows, hidden = call.w_hh[0].shape
    launch = _Launch(call, hidden, hidden)
    for d in range(len(call.w_hh)):
        plan = launch.plan(d, tape)
        launch.describe(plan.w_ih, d, rows, launch.inputs, call.w_ih, call.w_ih_scale)
        launch.describe(plan.w_hh, d, rows, hidden, call.w_hh, call.w_hh_scale)
        if not call.reset_after:
            plan.w_second = plan.w_hh
            _split_rows(plan.w_hh, plan.w_second, 2 * hidden)
        if call.bias_ih:
            plan.given.bias = launch.address(call.bias_ih[d])
        if call.bias_hh:
            plan.given.recurrent_bias = launch.address(call.bias_hh[d])
        execute(plan)
    return launch.results()


class Addresses:
    """Owns the copies that plans point to."""

    __slots__ = ("copies",)

    def __init__(self) -> None:
        self.copies: list[Tensor] = []

    def address(self, tensor: Tensor, dtype: torch.dtype = torch.float32) -> int:
        if tensor.dtype is not dtype or not tensor.is_contiguous():
            tensor = tensor.to(dtype).contiguous()
            self.copies.append(tensor)
        return tensor.data_ptr()


class _Launch(Addresses):
    """The part of a call that LSTM and GRU share."""

    __slots__ = ("batch", "call", "final_h", "hidden", "inputs", "out", "steps", "x", "y")

    def __init__(self, call: LstmCall | GruCall, hidden: int, out: int) -> None:
        self.call, self.hidden, self.out, self.copies = call, hidden, out, []
        self.steps, self.batch, self.inputs = call.x.shape
        self.x = call.x if call.x.dtype is torch.float32 else call.x.float()
        self.y = self.x.new_empty(self.steps, self.batch, len(call.w_hh) * out)
        self.final_h = self.new_state(out)

    def new_state(self, width: int) -> Tensor:
        return self.x.new_empty(len(self.call.w_hh), self.batch, width)

    def state(self, tensor: Tensor | None, direction: int, width: int) -> int:
        return 0 if tensor is None else self.address(tensor) + 4 * direction * self.batch * width

    def plan(self, direction: int, tape: Tensor | None) -> Plan:
        call, out, plan = self.call, self.out, Plan()
        plan.steps, plan.batch, plan.hidden = self.steps, self.batch, self.hidden
        plan.options, plan.x = options_of(call, direction), self.address(self.x)
        if tape is not None:
            plan.tape, plan.tape_width = tape.data_ptr() + 4 * direction * tape.stride(0), tape.shape[3]
        plan.y, plan.y_stride = self.y.data_ptr() + 4 * direction * out, len(call.w_hh) * out
        plan.h0, plan.final_h = self.state(call.h0, direction, out), self.state(self.final_h, direction, out)
        if call.lengths is not None:
            plan.lengths = self.address(call.lengths, torch.int64)
        if call.mask is not None:
            plan.mask = self.address(call.mask, torch.bool)
        return plan

    def describe(
        self,
        matrix: Matrix,
        direction: int,
        rows: int,
        depth: int,
        weights: Sequence[Tensor],
        scales: Tensors,
        zero_points: Tensors = None,
    ) -> None:
        matrix.rows, matrix.depth = rows, depth
        matrix.weights = self.address(weights[direction], torch.int8 if scales else torch.float32)
        if scales:
            matrix.arithmetic = INTEGER if self.call.compute == "int8" else WIDENED
            matrix.rounds_asymmetrically = self.call.compute == "int8_asymmetric"
            matrix.rounds_whole = self.call.compute == "uint8"
            matrix.given_scales = self.address(scales[direction])
            matrix.scale_step = scales[direction].numel() > 1
        if zero_points:
            matrix.given_zero_points = self.address(zero_points[direction], torch.int8)
            matrix.zero_point_step = zero_points[direction].numel() > 1

    def results(self, *more: Tensor) -> tuple[Tensor, ...]:
        results = self.y, self.final_h, *more
        return results if self.x is self.call.x else tuple(result.to(self.call.x.dtype) for result in results)


def _split_rows(head: Matrix, tail: Matrix, rows: int) -> None:
    """Of two equal matrices without zero points, leaves `head` the first `rows` and `tail` the rest."""
    head.rows, tail.rows = rows, tail.rows - rows
    tail.weights += rows * tail.depth * (1 if tail.given_scales else 4)
    if tail.given_scales:
        tail.given_scales += 4 * rows * tail.scale_step


def options_of(call: LstmCall | GruCall, direction: int) -> Options:
    shared = call.activations, direction, len(call.w_hh), call.reverse, call.repeat_output, call.gate_clip
    if isinstance(call, LstmCall):
        return _options(call.gates, *shared, call.cell_clip, call.proj_clip, call.norm_eps)
    return _options("gru_reset_after" if call.reset_after else "gru_reset_before", *shared)


@lru_cache(maxsize=256)
def _options(
    cell: str, text: str, direction: int, directions: int, reverse: bool, repeat_output: bool, *numbers: float
) -> Options:
    count = 2 if cell.startswith("gru") else 3
    functions = [
        activations.Function(activations.NAMES.index(name), alpha, beta)
        for name, alpha, beta in parse_activations(text, count, directions)[direction]
    ]
    functions += [activations.Function()] * (3 - count)
    return Options(CELLS.index(cell), reverse or direction, repeat_output, *functions, *numbers)
