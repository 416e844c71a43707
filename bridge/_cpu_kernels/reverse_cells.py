"""Unwinds one step of an LSTM or a GRU, for the rows that ran. `backward_reference` has the derivation.

Each step is replayed from its row of the tape. `position` is that row for row 0 of the state, and
`plan.gates` holds first a gate's sum, then its gradient.
"""

import numpy as np

from bridge._cpu_kernels.activations import Function, clip, differentiate, sigmoid, stop_where_clipped, tanh
from bridge._cpu_kernels.cells import center, has_plain_cell
from bridge._cpu_kernels.compiler import inline, jit
from bridge._cpu_kernels.matrix import Matrix, output_row
from bridge._cpu_kernels.memory import Floats, Ints, copy_floats
from bridge._cpu_kernels.plan import FGO, GRU_RESET_AFTER, IFGO, Plan
from bridge._cpu_kernels.tape import add_rows
from bridge._cpu_kernels.target import LANES
from bridge._cpu_kernels.team import multiply
from bridge._cpu_kernels.vectors import fma, keep_first, lane_sum, load, splat, store


@jit
def _multiply_rows(product: Floats, a: Floats, b: Floats, count: int) -> None:
    for j in range(0, count, LANES):
        store(product, j, load(a, j) * load(b, j))


@jit
def _add_product(total: Floats, a: Floats, b: Floats, count: int) -> None:
    for j in range(0, count, LANES):
        store(total, j, fma(load(a, j), load(b, j), load(total, j)))


@inline
def _input_row(matrix: Matrix, slot: int) -> Floats:
    return matrix.inputs + slot * matrix.input_stride


@inline
def _read_tape(plan: Plan, position: int) -> Floats:
    copy_floats(plan.unwinding.kept, plan.tape + position * plan.tape_width, plan.tape_width)
    return plan.unwinding.kept


@inline
def _step_gradients(plan: Plan, position: int) -> Floats:
    return plan.unwinding.steps + position * plan.unwinding.step_width


@jit
def _replay(plan: Plan, gate: int, function: Function, z: Floats) -> None:
    """Fills row `gate` of the values and the slopes, from the gate's sum `z`."""
    work, hidden, bound = plan.unwinding, plan.hidden, plan.options.gate_clip
    values, slopes = work.values + gate * plan.stride, work.slopes + gate * plan.stride
    if bound > 0:
        copy_floats(work.spare, z, hidden)
        clip(work.spare, hidden, bound)
        differentiate(function, values, slopes, work.spare, hidden)
        stop_where_clipped(slopes, z, hidden, bound)
    else:
        differentiate(function, values, slopes, z, hidden)


@jit
def _replay_lstm_gate(plan: Plan, gate: int, candidate: int, sums: Floats, c: Floats) -> None:
    options, padded, work, hidden = plan.options, plan.padded, plan.unwinding, plan.hidden
    start = gate * hidden
    z, changed = sums + start, plan.gates + gate * plan.stride
    if padded.peephole and gate != candidate:
        peephole = padded.peephole + (start if gate < candidate else start - hidden)
        for j in range(0, hidden, LANES):
            store(changed, j, fma(load(peephole, j), load(c, j), load(z, j)))
        z = changed
    if padded.norm_gain:
        normalized = work.normalized + gate * plan.stride
        copy_floats(normalized, z, hidden)
        work.inverse_deviations[gate] = factor = center(normalized, hidden, options.norm_eps)
        gain, bias = padded.norm_gain + start, padded.bias + start
        for j in range(0, hidden, LANES):
            store(normalized, j, load(normalized, j) * factor)
            store(changed, j, fma(load(normalized, j), load(gain, j), load(bias, j)))
        z = changed
    _replay(plan, gate, options.candidate_function if gate == candidate else options.gate_function, z)


@jit
def _unwind_norm(dz: Floats, normalized: Floats, gain: Floats, factor: float, count: int) -> None:
    total = along = splat(0.0)
    for j in range(0, count, LANES):
        scaled = keep_first(load(dz, j) * load(gain, j), count - j)
        total += scaled
        along = fma(scaled, load(normalized, j), along)
        store(dz, j, scaled)
    mean, mean_along = lane_sum(total) / np.float32(count), lane_sum(along) / np.float32(count)
    for j in range(0, count, LANES):
        store(dz, j, (load(dz, j) - mean - load(normalized, j) * mean_along) * factor)


@jit
def _add_to_total(plan: Plan, total: Floats, dz: Floats, factors: Floats) -> None:
    _multiply_rows(plan.unwinding.spare, dz, factors, plan.hidden)
    add_rows(total, total, plan.unwinding.spare, plan.hidden)


@jit
def _unwind_lstm_gate(plan: Plan, gate: int, candidate: int, row: int, c: Floats, dc: Floats) -> None:
    """Turns the gradient of a gate's value into that of its sum. Its peephole saw `c`."""
    padded, work, totals, hidden = plan.padded, plan.unwinding, plan.unwinding.totals, plan.hidden
    start, width, dz = gate * hidden, plan.w_hh.depth, plan.gates + gate * plan.stride
    _multiply_rows(dz, dz, work.slopes + gate * plan.stride, hidden)
    if totals.bias:
        total = totals.bias + (row * width + start)
        add_rows(total, total, dz, hidden)
    if padded.norm_gain:
        normalized = work.normalized + gate * plan.stride
        if totals.norm_gain:
            _add_to_total(plan, totals.norm_gain + (row * width + start), dz, normalized)
        _unwind_norm(dz, normalized, padded.norm_gain + start, work.inverse_deviations[gate], hidden)
    if padded.peephole and gate != candidate:
        if gate > candidate:
            start -= hidden
        if totals.peephole:
            _add_to_total(plan, totals.peephole + (row * (width - hidden) + start), dz, c)
        _add_product(dc, dz, padded.peephole + start, hidden)


@jit
def _unwind_lstm_cell(plan: Plan, row: int, sums: Floats, dh: Floats, dc: Floats) -> None:
    """`dh` is the gradient of the output before any projection. `dc` moves back a step."""
    options, work, hidden, stride = plan.options, plan.unwinding, plan.hidden, plan.stride
    candidate = 2 if options.cell == IFGO else 1
    c, first, d_first = sums + plan.w_hh.depth, work.values, plan.gates
    g, dg = first + candidate * stride, d_first + candidate * stride
    o, do = g + stride, dg + stride
    with_gate, with_complement = (c, g) if options.cell == FGO else (g, c)

    for gate in range(candidate + 1):
        _replay_lstm_gate(plan, gate, candidate, sums, c)
    for j in range(0, hidden, LANES):
        other = load(first + stride, j) if options.cell == IFGO else 1.0 - load(first, j)
        store(work.next_c, j, fma(other, load(with_complement, j), load(first, j) * load(with_gate, j)))
        store(work.unclipped_c, j, load(work.next_c, j))
    clip(work.next_c, hidden, options.cell_clip)
    _replay_lstm_gate(plan, candidate + 1, candidate, sums, work.next_c)
    differentiate(options.cell_function, work.squashed, work.squash_slopes, work.next_c, hidden)

    for j in range(0, hidden, LANES):
        store(do, j, load(dh, j) * load(work.squashed, j))
        store(dc, j, fma(load(dh, j) * load(o, j), load(work.squash_slopes, j), load(dc, j)))
    _unwind_lstm_gate(plan, candidate + 1, candidate, row, work.next_c, dc)
    stop_where_clipped(dc, work.unclipped_c, hidden, options.cell_clip)
    if options.cell == IFGO:
        for j in range(0, hidden, LANES):
            incoming = load(dc, j)
            store(d_first, j, incoming * load(g, j))
            store(d_first + stride, j, incoming * load(c, j))
            store(dg, j, incoming * load(first, j))
            store(dc, j, incoming * load(first + stride, j))
    else:
        d_with_gate, d_with_complement = (dc, dg) if options.cell == FGO else (dg, dc)
        for j in range(0, hidden, LANES):
            incoming = load(dc, j)
            store(d_first, j, incoming * (load(with_gate, j) - load(with_complement, j)))
            store(d_with_gate, j, incoming * load(first, j))
            store(d_with_complement, j, incoming * (1.0 - load(first, j)))
    for gate in range(candidate + 1):
        _unwind_lstm_gate(plan, gate, candidate, row, c, dc)


@jit
def _unwind_plain_lstm_cell(plan: Plan, sums: Floats, dh: Floats, dc: Floats) -> None:
    """`_unwind_lstm_cell` for the cell of `nn.LSTM`, in two passes, and without the bias's gradient."""
    hidden, stride, next_c, c = plan.hidden, plan.stride, plan.unwinding.next_c, sums + plan.w_hh.depth
    di, df, dg, do = plan.gates, plan.gates + stride, plan.gates + 2 * stride, plan.gates + 3 * stride
    for j in range(0, hidden, LANES):
        i, f, g = sigmoid(load(sums, j)), sigmoid(load(sums, j + hidden)), tanh(load(sums, j + 2 * hidden))
        store(next_c, j, fma(f, load(c, j), i * g))
        store(di, j, g * (i * (1.0 - i)))
        store(df, j, f)
        store(dg, j, i * (1.0 - g * g))
    for j in range(0, hidden, LANES):
        o, squashed, f = sigmoid(load(sums, j + 3 * hidden)), tanh(load(next_c, j)), load(df, j)
        incoming = fma(load(dh, j) * o, 1.0 - squashed * squashed, load(dc, j))
        store(di, j, incoming * load(di, j))
        store(df, j, incoming * load(c, j) * (f * (1.0 - f)))
        store(dg, j, incoming * load(dg, j))
        store(do, j, load(dh, j) * squashed * (o * (1.0 - o)))
        store(dc, j, incoming * f)


@jit
def unwind_lstm_step(plan: Plan, first_row: int, position: int, rows: Ints, count: int) -> None:
    work, hidden, stride, w_proj = plan.unwinding, plan.hidden, plan.stride, plan.w_second
    width, out, is_plain = plan.w_hh.depth, plan.w_hh.rows, has_plain_cell(plan) and w_proj.rows == 0
    if w_proj.rows:
        for n in range(count):
            dh, projection = plan.h + rows[n] * stride, _read_tape(plan, position + rows[n])
            stop_where_clipped(dh, projection + (out + width + hidden), out, plan.options.proj_clip)
            copy_floats(_step_gradients(plan, position + rows[n]) + (width + hidden), dh, out)
            copy_floats(_input_row(w_proj, n), dh, out)
        multiply(plan.team, w_proj, count)
    for n in range(count):
        dh = output_row(w_proj, n) if w_proj.rows else plan.h + rows[n] * stride
        sums, gradients = (
            _read_tape(plan, position + rows[n]) + out,
            _step_gradients(plan, position + rows[n]),
        )
        if is_plain:
            _unwind_plain_lstm_cell(plan, sums, dh, plan.c + rows[n] * stride)
        else:
            _unwind_lstm_cell(plan, first_row + rows[n], sums, dh, plan.c + rows[n] * stride)
        staged, gates = _input_row(plan.w_hh, n), width // hidden
        for gate in range(gates):
            copy_floats(staged + gate * hidden, plan.gates + gate * stride, hidden)
        copy_floats(gradients, staged, width)
        if is_plain and work.totals.bias:
            total = work.totals.bias + (first_row + rows[n]) * width
            add_rows(total, total, staged, width)
        if w_proj.rows:
            _multiply_rows(work.spare, work.values + (gates - 1) * stride, work.squashed, hidden)
            copy_floats(gradients + width, work.spare, hidden)
    multiply(plan.team, plan.w_hh, count)
    for n in range(count):
        copy_floats(plan.h + rows[n] * stride, output_row(plan.w_hh, n), out)


@jit
def _unwind_gru_output(plan: Plan, slot: int, position: int, dh: Floats) -> None:
    """Takes `dh` to the update gate and the candidate, and with `reset_after` to the reset gate."""
    options, work, hidden, stride = plan.options, plan.unwinding, plan.hidden, plan.stride
    h, gradients, staged = (
        _read_tape(plan, position),
        _step_gradients(plan, position),
        _input_row(plan.w_hh, slot),
    )
    projected, recurred = h + 3 * hidden, h + 4 * hidden
    reset, update, candidate = work.values, work.values + stride, work.values + 2 * stride
    d_reset, d_update, d_candidate = plan.gates, plan.gates + stride, plan.gates + 2 * stride

    _replay(plan, 1, options.gate_function, h + 2 * hidden)
    if options.cell == GRU_RESET_AFTER:
        _replay(plan, 0, options.gate_function, h + hidden)
        copy_floats(d_candidate, projected, hidden)
        _add_product(d_candidate, reset, recurred, hidden)
    else:
        add_rows(d_candidate, projected, recurred, hidden)
    _replay(plan, 2, options.candidate_function, d_candidate)

    for j in range(0, hidden, LANES):
        incoming = load(dh, j)
        store(d_update, j, incoming * (load(h, j) - load(candidate, j)) * load(work.slopes + stride, j))
        store(d_candidate, j, incoming * (1.0 - load(update, j)) * load(work.slopes + 2 * stride, j))
        store(dh, j, incoming * load(update, j))
    copy_floats(staged + hidden, d_update, hidden)
    copy_floats(gradients + hidden, d_update, hidden)
    copy_floats(gradients + 2 * hidden, d_candidate, hidden)
    if options.cell == GRU_RESET_AFTER:
        for j in range(0, hidden, LANES):
            store(d_reset, j, load(d_candidate, j) * load(recurred, j) * load(work.slopes, j))
            store(d_candidate, j, load(d_candidate, j) * load(reset, j))
        copy_floats(staged, d_reset, hidden)
        copy_floats(gradients, d_reset, hidden)
        copy_floats(staged + 2 * hidden, d_candidate, hidden)
        copy_floats(gradients + 3 * hidden, d_candidate, hidden)
    else:
        copy_floats(_input_row(plan.w_second, slot), d_candidate, hidden)


@jit
def _unwind_early_reset(plan: Plan, slot: int, position: int, dh: Floats) -> None:
    """Expects the gradient of reset * h from `w_second`."""
    work, hidden, d_reset = plan.unwinding, plan.hidden, plan.gates
    h, gradients, incoming = (
        _read_tape(plan, position),
        _step_gradients(plan, position),
        output_row(plan.w_second, slot),
    )
    _replay(plan, 0, plan.options.gate_function, h + hidden)
    for j in range(0, hidden, LANES):
        store(d_reset, j, load(incoming, j) * load(h, j) * load(work.slopes, j))
        store(dh, j, fma(load(incoming, j), load(work.values, j), load(dh, j)))
        store(work.spare, j, load(work.values, j) * load(h, j))
    copy_floats(_input_row(plan.w_hh, slot), d_reset, hidden)
    copy_floats(gradients, d_reset, hidden)
    copy_floats(gradients + 3 * hidden, work.spare, hidden)


@jit
def unwind_gru_step(plan: Plan, position: int, rows: Ints, count: int) -> None:
    for n in range(count):
        _unwind_gru_output(plan, n, position + rows[n], plan.h + rows[n] * plan.stride)
    if plan.options.cell != GRU_RESET_AFTER:
        multiply(plan.team, plan.w_second, count)
        for n in range(count):
            _unwind_early_reset(plan, n, position + rows[n], plan.h + rows[n] * plan.stride)
    multiply(plan.team, plan.w_hh, count)
    for n in range(count):
        dh = plan.h + rows[n] * plan.stride
        add_rows(dh, dh, output_row(plan.w_hh, n), plan.hidden)
