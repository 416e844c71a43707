"""One step of an LSTM or a GRU, for the rows that run.

Row `rows[n]` of the state goes with output row `first + n` of `w_ih`.
"""

import math

import numpy as np

from bridge._cpu_kernels.activations import SIGMOID, TANH, activate, clip, sigmoid, tanh
from bridge._cpu_kernels.compiler import inline, jit
from bridge._cpu_kernels.matrix import output_row, stage
from bridge._cpu_kernels.memory import Floats, Ints
from bridge._cpu_kernels.plan import FGO, GRU_RESET_AFTER, IFGO, Plan
from bridge._cpu_kernels.target import LANES
from bridge._cpu_kernels.team import multiply
from bridge._cpu_kernels.vectors import Vector, fma, keep_first, lane_sum, load, splat, store


@jit
def center(z: Floats, count: int, eps: float) -> float:
    """Subtracts the mean, zeroes the padding, and returns the factor that gives unit variance."""
    # Sums are taken from the first value, so that equal values give exactly zero.
    origin = z[0]
    sums = squares = splat(0.0)
    for j in range(0, count, LANES):
        sums += keep_first(load(z, j) - origin, count - j)
    mean = lane_sum(sums) / np.float32(count)
    for j in range(0, count, LANES):
        deviation = keep_first(load(z, j) - origin - mean, count - j)
        squares = fma(deviation, deviation, squares)
        store(z, j, deviation)
    return 1 / math.sqrt(lane_sum(squares) / count + eps)


@jit
def _normalize(z: Floats, count: int, eps: float, gain: Floats, bias: Floats) -> None:
    factor = center(z, count, eps)
    for j in range(0, count, LANES):
        store(z, j, fma(load(z, j) * factor, load(gain, j), load(bias, j)))


@jit
def _lstm_gate(plan: Plan, gate: int, candidate: int, projected: Floats, recurred: Floats, c: Floats) -> None:
    """Leaves gate number `gate`, activated, in that row of `plan.gates`."""
    options, padded, hidden = plan.options, plan.padded, plan.hidden
    z, start = plan.gates + gate * plan.stride, gate * hidden
    projected, recurred, bias = projected + start, recurred + start, padded.bias + start
    if padded.peephole and gate != candidate:
        peephole = padded.peephole + (start if gate < candidate else start - hidden)
        for j in range(0, hidden, LANES):
            store(z, j, fma(load(peephole, j), load(c, j), load(recurred, j)))
        recurred = z
    if padded.norm_gain:
        for j in range(0, hidden, LANES):
            store(z, j, load(projected, j) + load(recurred, j))
        _normalize(z, hidden, options.norm_eps, padded.norm_gain + start, bias)
    else:
        for j in range(0, hidden, LANES):
            store(z, j, _sum(projected, recurred, bias, j))
    clip(z, hidden, options.gate_clip)
    activate(options.candidate_function if gate == candidate else options.gate_function, z, z, hidden)


@jit
def _lstm_cell(plan: Plan, projected: Floats, recurred: Floats, c: Floats, h: Floats) -> None:
    options, hidden, gates = plan.options, plan.hidden, plan.gates
    candidate = 2 if options.cell == IFGO else 1
    for gate in range(candidate + 1):
        _lstm_gate(plan, gate, candidate, projected, recurred, c)
    g = gates + candidate * plan.stride
    if options.cell == IFGO:
        f = gates + plan.stride
        for j in range(0, hidden, LANES):
            store(c, j, fma(load(f, j), load(c, j), load(gates, j) * load(g, j)))
    else:
        with_gate, with_complement = (c, g) if options.cell == FGO else (g, c)
        for j in range(0, hidden, LANES):
            gate_value = load(gates, j)
            store(c, j, fma(gate_value, load(with_gate, j), (1.0 - gate_value) * load(with_complement, j)))
    clip(c, hidden, options.cell_clip)
    _lstm_gate(plan, candidate + 1, candidate, projected, recurred, c)
    activate(options.cell_function, h, c, hidden)
    o = g + plan.stride
    for j in range(0, hidden, LANES):
        store(h, j, load(o, j) * load(h, j))


@inline
def _sum(projected: Floats, recurred: Floats, bias: Floats, index: int) -> Vector:
    return load(projected, index) + load(recurred, index) + load(bias, index)


@jit
def _plain_lstm_cell(plan: Plan, projected: Floats, recurred: Floats, c: Floats, h: Floats) -> None:
    """`_lstm_cell` for the cell of `nn.LSTM`, in fewer passes."""
    hidden, bias = plan.hidden, plan.padded.bias
    for j in range(0, hidden, LANES):
        i = sigmoid(_sum(projected, recurred, bias, j))
        f = sigmoid(_sum(projected, recurred, bias, j + hidden))
        g = tanh(_sum(projected, recurred, bias, j + 2 * hidden))
        store(c, j, fma(f, load(c, j), i * g))
    for j in range(0, hidden, LANES):
        store(h, j, sigmoid(_sum(projected, recurred, bias, j + 3 * hidden)) * tanh(load(c, j)))


@inline
def has_plain_cell(plan: Plan) -> bool:
    options = plan.options
    if options.cell != IFGO or options.gate_clip > 0 or options.cell_clip > 0:
        return False
    if plan.padded.peephole or plan.padded.norm_gain or options.gate_function.kind != SIGMOID:
        return False
    return options.candidate_function.kind == TANH and options.cell_function.kind == TANH


@jit
def lstm_step(plan: Plan, rows: Ints, count: int, first: int) -> None:
    """Expects the product of h and `w_hh`."""
    w_proj = plan.w_second
    for n in range(count):
        h, c = plan.h + rows[n] * plan.stride, plan.c + rows[n] * plan.stride
        projected, recurred = output_row(plan.w_ih, first + n), output_row(plan.w_hh, n)
        if has_plain_cell(plan):
            _plain_lstm_cell(plan, projected, recurred, c, h)
        else:
            _lstm_cell(plan, projected, recurred, c, h)
        if w_proj.rows:
            stage(w_proj, n, h)
    if w_proj.rows:
        multiply(plan.team, w_proj, count)
        for n in range(count):
            h, projection = plan.h + rows[n] * plan.stride, output_row(w_proj, n)
            for j in range(0, w_proj.rows, LANES):
                store(h, j, load(projection, j) + load(plan.padded.proj_bias, j))
            clip(h, w_proj.rows, plan.options.proj_clip)


@jit
def _gru_gate(plan: Plan, gate: int, slot: int, first: int) -> Floats:
    hidden, start, z = plan.hidden, gate * plan.hidden, plan.gates + gate * plan.stride
    projected, recurred = output_row(plan.w_ih, first + slot) + start, output_row(plan.w_hh, slot) + start
    bias, recurrent_bias = plan.padded.bias + start, plan.padded.recurrent_bias + start
    for j in range(0, hidden, LANES):
        store(z, j, (load(projected, j) + load(bias, j)) + (load(recurred, j) + load(recurrent_bias, j)))
    clip(z, hidden, plan.options.gate_clip)
    activate(plan.options.gate_function, z, z, hidden)
    return z


@jit
def gru_step(plan: Plan, rows: Ints, count: int, first: int) -> None:
    """Expects the product of h and `w_hh`."""
    hidden, reset_after = plan.hidden, plan.options.cell == GRU_RESET_AFTER
    if not reset_after:
        for n in range(count):
            h, reset = plan.h + rows[n] * plan.stride, _gru_gate(plan, 0, n, first)
            for j in range(0, hidden, LANES):
                store(reset, j, load(reset, j) * load(h, j))
            stage(plan.w_second, n, reset)
        multiply(plan.team, plan.w_second, count)

    start, z = 2 * hidden, plan.gates + 2 * plan.stride
    bias, recurrent_bias = plan.padded.bias + start, plan.padded.recurrent_bias + start
    for n in range(count):
        projected = output_row(plan.w_ih, first + n) + start
        recurred = output_row(plan.w_hh, n) + start if reset_after else output_row(plan.w_second, n)
        reset = _gru_gate(plan, 0, n, first) if reset_after else z
        for j in range(0, hidden, LANES):
            recurrent = load(recurred, j) + load(recurrent_bias, j)
            if reset_after:
                recurrent = recurrent * load(reset, j)
            store(z, j, load(projected, j) + load(bias, j) + recurrent)
        clip(z, hidden, plan.options.gate_clip)
        activate(plan.options.candidate_function, z, z, hidden)
        h, update = plan.h + rows[n] * plan.stride, _gru_gate(plan, 1, n, first)
        for j in range(0, hidden, LANES):
            store(h, j, fma(load(update, j), load(h, j), (1.0 - load(update, j)) * load(z, j)))
