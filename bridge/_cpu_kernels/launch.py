"""Turns a call into one plan per direction, and runs the plans."""

import ctypes
from array import array
from functools import lru_cache
from itertools import accumulate, starmap
from typing import Any

import numba
import torch
from torch import Tensor

from bridge._calls import GruCall, LstmCall, flattened, parse_activations, result_shapes
from bridge._cpu_kernels import activations, sequence
from bridge._cpu_kernels.execution import execute, useful_threads
from bridge._cpu_kernels.matrix import Matrix
from bridge._cpu_kernels.plan import CELLS, Options, Plan
from bridge._cpu_kernels.team import multiply_shares
from bridge._cpu_kernels.tiles import INTEGER, WIDENED

_INTEGER_DEPTH = 2**16  # 255 * 127 times this fits an int32
_guards: Any = torch._C._dynamo.guards
empty = _guards._empty_strided_cpu  # spares the dispatcher


def why_not(call: LstmCall | GruCall) -> str | None:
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


def lstm(call: LstmCall | GruCall, tape: Tensor | None = None) -> tuple[Tensor, ...]:
    return Launch(call, tape is not None)(_flattened(call)[0], tape)


gru = lstm


class Launch:
    """Runs any call with these options whose tensors have these types and strides. It keeps no tensor."""

    def __init__(self, call: LstmCall | GruCall, taped: bool) -> None:
        drafts = [_Draft(call, direction, taped) for direction in range(len(call.w_hh))]
        self._plans = [(draft.plan, draft.pointers) for draft in drafts]  # to which the orders point
        self._orders = [
            (ctypes.addressof(plan), words.buffer_info()[0], len(words) // 2) for plan, words in self._plans
        ]
        self._copies = [copy for draft in drafts for copy in draft.copies.items()]
        self._results = [
            (shape, (shape[1] * shape[2], shape[2], 1), torch.float32) for shape in result_shapes(call)
        ]
        self._narrow = None if call.x.dtype == torch.float32 else call.x.dtype

    def __call__(self, tensors: list[Tensor], tape: Tensor | None) -> tuple[Tensor, ...]:
        """`tensors` are the call's, flattened, in a list that it may change."""
        for i, dtype in self._copies:
            tensors[i] = tensors[i].to(dtype).contiguous()
        results = tuple(starmap(empty, self._results))
        addresses = [*map(Tensor.data_ptr, (*tensors, *results)), 0 if tape is None else tape.data_ptr()]
        for order in self._orders:
            execute(sequence.run, multiply_shares, *order, *addresses)
        return tuple(y.to(self._narrow) for y in results) if self._narrow else results


class _Draft:
    """One direction's plan, in which a pointer is still an offset into one of the call's tensors."""

    def __init__(self, call: Any, direction: int, taped: bool) -> None:
        self.call, self.direction, self.plan = call, direction, Plan()
        self.pointers = array("q")  # as an `Order` has them
        self.copies: dict[int, torch.dtype] = {}  # of the tensors that the kernel cannot read as they are
        tensors, outline = _flattened(call)
        counts = (1 if part is Tensor else part or 0 for part in outline)
        self._firsts = dict(zip(call._fields, accumulate(counts, initial=0), strict=False))
        plan, (rows, out), is_lstm = self.plan, call.w_hh[0].shape, isinstance(call, LstmCall)
        plan.options, plan.hidden = options_of(call, direction), call.hidden_size
        plan.steps, plan.batch, plan.y_stride = (shapes := result_shapes(call))[0]

        self._read(plan, "x", "x")
        self._read(plan, "lengths", "lengths", torch.int64)
        self._read(plan, "mask", "mask", torch.bool)
        self._point(plan, "y", len(tensors), 4 * direction * out)
        for i, (name, shape) in enumerate(zip("hc", shapes[1:], strict=False), len(tensors) + 1):
            self._read(plan, f"{name}0", f"{name}0", offset=(offset := 4 * direction * shape[1] * shape[2]))
            self._point(plan, f"final_{name}", i, offset)
        if taped:
            plan.tape_width = sum(call.tape_widths)
            self._point(
                plan,
                "tape",
                len(tensors) + len(shapes),
                4 * direction * plan.steps * plan.batch * plan.tape_width,
            )

        split = rows if is_lstm or call.reset_after else 2 * plan.hidden
        self._matrix(plan.w_ih, "w_ih", 0, rows)
        self._matrix(plan.w_hh, "w_hh", 0, split)
        if split < rows:
            self._matrix(plan.w_second, "w_hh", split, rows)
        elif is_lstm and call.w_proj:
            self._matrix(plan.w_second, "w_proj", 0, out)
        if is_lstm:
            for name in ("bias", "peephole", "norm_gain", "proj_bias"):
                self._read(plan.given, name, name)
        else:
            self._read(plan.given, "bias", "bias_ih")
            self._read(plan.given, "recurrent_bias", "bias_hh")
        plan.team.size = useful_threads(plan)

    def _matrix(self, matrix: Matrix, name: str, start: int, stop: int) -> None:
        """Those rows of a weight."""
        call, d = self.call, self.direction
        scales, zeros = getattr(call, f"{name}_scale"), getattr(call, f"{name}_zero", None)
        dtype = torch.int8 if scales else torch.float32
        matrix.rows, matrix.depth = stop - start, getattr(call, name)[d].shape[1]
        self._read(matrix, "weights", name, dtype, start * matrix.depth * dtype.itemsize)
        if scales:
            matrix.arithmetic = INTEGER if call.compute == "int8" else WIDENED
            matrix.rounds_asymmetrically = call.compute == "int8_asymmetric"
            matrix.rounds_whole = call.compute == "uint8"
            matrix.scale_step = scales[d].numel() > 1
            self._read(matrix, "given_scales", f"{name}_scale", offset=4 * start * matrix.scale_step)
        if zeros:
            matrix.zero_point_step = zeros[d].numel() > 1
            self._read(matrix, "given_zero_points", f"{name}_zero", torch.int8)

    def _read(
        self, part: Any, field: str, name: str, dtype: torch.dtype = torch.float32, offset: int = 0
    ) -> None:
        """Points a field at this direction's tensor of the call's argument `name`, if it has one."""
        tensor, number = getattr(self.call, name), self._firsts[name]
        if not isinstance(tensor, Tensor):
            if not tensor:
                return
            tensor, number = tensor[self.direction], number + self.direction
        if tensor.dtype != dtype or not tensor.is_contiguous():
            self.copies[number] = dtype
        self._point(part, field, number, offset)

    def _point(self, part: Any, field: str, number: int, offset: int) -> None:
        setattr(part, field, offset)
        place = ctypes.addressof(part) + getattr(type(part), field).offset - ctypes.addressof(self.plan)
        self.pointers.extend((place // 8, number))


def _flattened(call: LstmCall | GruCall) -> tuple[list[Tensor], tuple[Any, ...]]:
    return flattened(call[: call._fields.index("reverse")])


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
