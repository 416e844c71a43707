"""Cells written by hand, in each of ONNX's three ways to repeat one."""

from functools import partial

import numpy as np
import pytest

from tests.helpers import run_onnx
from tests.onnx_models import normal
from tests.recognition.checks import GRU, LSTM, SIZES, calls_of, check
from tests.recognition.onnx_cells import (
    CELLS,
    FORMS,
    INPUTS,
    Graph,
    check_cell,
    feeds,
    gate_inputs,
    lstm,
    run_steps,
)

every_form = pytest.mark.parametrize("form", FORMS)


def commuted(g, x, h, c):
    o, candidate, f, i = gate_inputs(g, x, h)
    c = g.Tanh(candidate) * g.Sigmoid(i) + c * g.Sigmoid(1.0 + f)
    h = g.Tanh(c) * g.Sigmoid(o)
    return h, c, h


def four_products(g, x, h, c):
    def gate(name):
        from_x = g.Gemm(x, g.weight(f"w{name}", CELLS, INPUTS), g.weight(f"b{name}", CELLS), transB=1)
        return g.weight(f"d{name}", 1, CELLS) + h @ g.weight(f"u{name}", CELLS, CELLS) + from_x

    c = g.Sigmoid(gate("f")) * c + g.Sigmoid(gate("i")) * g.Tanh(gate("g"))
    h = g.Sigmoid(gate("o")) * g.Tanh(c)
    return h, c, h


def state_first_and_sigmoid_before_split(g, x, h, c):
    z = g.Concat(h, x, axis=1) @ g.weight("kernel", CELLS + INPUTS, 4 * CELLS)
    i, f, o = g.Split(g.Sigmoid(z[: 3 * CELLS]), axis=1, num_outputs=3, outputs=3)
    c = f * c + i * g.Tanh(z[3 * CELLS :])
    h = o * g.Tanh(c)
    return h, c, h


def gates_on_an_axis(g, x, h, c):
    z = g.Concat(x, h, axis=1) @ g.weight("kernel", CELLS + INPUTS, 4 * CELLS)
    i, f, candidate, o = (
        g.Gather(g.Reshape(z, np.array([0, 4, CELLS])), np.int64(k), axis=1) for k in range(4)
    )
    c = g.Sigmoid(f) * c + g.Sigmoid(i) * g.Tanh(candidate)
    h = g.Sigmoid(o) * g.Tanh(c)
    return h, c, h


def with_functions(gate, squash):
    def cell(g, x, h, c):
        i, f, candidate, o = gate_inputs(g, x, h)
        c = gate(g, f + 1.0) * c + gate(g, i) * squash(g, candidate)
        h = gate(g, o) * squash(g, c)
        return h, c, h

    return cell


def coupled(kept):
    def cell(g, x, h, c):
        gate, candidate, o = gate_inputs(g, x, h, gates=3)
        gate = g.Sigmoid(gate + c * g.weight("peephole", CELLS))
        i, f = (gate, 1.0 - gate) if kept == "i" else (1.0 - gate, gate)
        c = f * c + i * g.Tanh(candidate)
        h = g.Sigmoid(o) * g.Tanh(c)
        return h, c, h

    return cell


def normalised(g, x, h, c):
    z = g.Concat(x, h, axis=1) @ g.weight("kernel", CELLS + INPUTS, 4 * CELLS)
    i, f, candidate, o = (
        g.LayerNormalization(part, g.weight(f"gain{k}", CELLS), g.weight(f"bias{k}", CELLS), epsilon=1e-3)
        for k, part in enumerate(g.Split(z, axis=1, num_outputs=4, outputs=4))
    )
    c = g.Sigmoid(f) * c + g.Sigmoid(i) * g.Tanh(candidate)
    h = g.Sigmoid(o) * g.Tanh(c)
    return h, c, h


LSTMS = {
    "plain": lstm,
    "commuted": commuted,
    "four products": four_products,
    "state first": state_first_and_sigmoid_before_split,
    "gates on an axis": gates_on_an_axis,
    "hard sigmoid": with_functions(lambda g, z: g.HardSigmoid(z), lambda g, z: g.Softsign(z)),
    "ramp": with_functions(lambda g, z: g.Max(g.Min(z * 0.25 + 0.5, 1.0), 0.0), lambda g, z: g.Relu(z)),
    "relu6": with_functions(lambda g, z: g.Clip(z + 3.0, 0.0, 6.0) * (1 / 6), lambda g, z: g.Tanh(z)),
    "logistic": with_functions(lambda g, z: g.Div(1.0, 1.0 + g.Exp(g.Neg(z))), lambda g, z: g.Elu(z)),
    "scaled tanh": with_functions(lambda g, z: g.Sigmoid(z), lambda g, z: g.Tanh(z * 0.6) * 1.7),
    "linear": with_functions(lambda g, z: g.Sigmoid(z), lambda g, z: z),
    "coupled to i": coupled("i"),
    "coupled to f": coupled("f"),
    "layer norm": normalised,
}


@every_form
@pytest.mark.parametrize("name", LSTMS)
def test_lstm(form, name):
    check_cell(form, LSTMS[name], lstm=1)


@every_form
def test_peepholes_projection_and_every_clip(form):
    def cell(g, x, h, c):
        def gate(z, name, state):
            return g.Sigmoid(g.Clip(z + g.weight(name, CELLS) * state, -1.5, 1.5))

        i, f, candidate, o = gate_inputs(g, x, h, outputs=2)
        c = g.Clip(gate(f, "pf", c) * c + gate(i, "pi", c) * g.Tanh(g.Clip(candidate, -1.5, 1.5)), -0.6, 0.6)
        projected = (gate(o, "po", c) * g.Tanh(c)) @ g.weight("projection", CELLS, 2) + g.weight("shift", 2)
        h = g.Max(g.Min(projected, 0.4), -0.4)
        return h, c, h

    check_cell(form, cell, (2, CELLS), lstm=1)


BLENDS = {
    "z keeps": lambda z, h, n: z * h + (1.0 - z) * n,
    "z replaces": lambda z, h, n: h * (1.0 - z) + n * z,
    "from the candidate": lambda z, h, n: n + z * (h - n),
    "from the state": lambda z, h, n: (n - h) * z + h,
}


def gru(g, x, h, reset_after=True, blend=BLENDS["z keeps"]):
    from_x = x @ g.weight("kernel", INPUTS, 3 * CELLS) + g.weight("bias", 3 * CELLS)
    from_h = h @ g.weight("gates", CELLS, 2 * CELLS) + g.weight("gate_bias", 2 * CELLS)
    r, z = g.Split(g.Sigmoid(from_x[: 2 * CELLS] + from_h), axis=1, num_outputs=2, outputs=2)
    weight, bias = g.weight("candidate", CELLS, CELLS), g.weight("candidate_bias", CELLS)
    recurrent = r * (h @ weight + bias) if reset_after else (r * h) @ weight + bias
    h = blend(z, h, g.Tanh(from_x[2 * CELLS :] + recurrent))
    return h, h


@every_form
@pytest.mark.parametrize("reset_after", [True, False])
@pytest.mark.parametrize("blend", BLENDS)
def test_gru(form, reset_after, blend):
    check_cell(form, partial(gru, reset_after=reset_after, blend=BLENDS[blend]), [CELLS], gru=1)


@every_form
def test_stacked_cells_with_work_around_them(form):
    def cell(g, x, h1, c1, h2, c2):
        h1, c1, _ = lstm(g, g.Relu(x), h1, c1, "first")
        h2, c2, _ = lstm(g, g.Concat(h1 * 2.0, x, axis=1), h2, c2, "second", CELLS + INPUTS)
        return h1, c1, h2, c2, g.Softmax((h1 + h2) @ g.weight("head", CELLS, 2))

    check_cell(form, cell, [CELLS] * 4, lstm=2)


@every_form
@pytest.mark.parametrize("masked", [False, True])
def test_two_cells_with_all_their_state_in_one_tensor(form, masked):
    def cell(g, x, *rest):
        *mask, old = rest
        c1, h1, c2, h2 = (old[k * CELLS : (k + 1) * CELLS] for k in range(4))
        h1, c1, _ = lstm(g, x, h1, c1, "first")
        h2, c2, _ = lstm(g, h1, h2, c2, "second", CELLS)
        new = g.Concat(g.Concat(c1, h1, axis=1), g.Concat(c2, h2, axis=1), axis=1)
        return (g.Where(*mask, new, old), g.Where(*mask, h2, 0.0)) if masked else (new, h2)

    check_cell(form, cell, [4 * CELLS], masked, lstm=2)


@every_form
@pytest.mark.parametrize("output", ["zero", "held", "both", "repeated"])
def test_masks(form, output):
    def cell(g, x, mask, h, c, previous):
        new_h, new_c, _ = lstm(g, x, h, c)
        h, c = g.Where(mask, new_h, h), g.Where(g.Not(mask), c, new_c)
        zeroed, previous = g.Where(mask, new_h, 0.0), g.Where(mask, new_h, previous)
        return h, c, previous, *{"zero": [zeroed], "held": [h], "both": [zeroed, h]}.get(output, [previous])

    check_cell(form, cell, [CELLS] * 3, masked=True, lstm=1)


@pytest.mark.parametrize("form", ["scan", "loop"])
def test_other_state_stays_in_a_smaller_loop(form):
    def cell(g, x, h, c, smoothed, total):
        smoothed = smoothed * 0.5 + x
        h, c, _ = lstm(g, smoothed, h, c)
        total = g.Max(total, h)
        return h, c, smoothed, total, total

    check_cell(form, cell, [CELLS, CELLS, INPUTS, CELLS], lstm=1, loops=2)


@every_form
def test_input_product_ahead_of_the_steps(form):
    def step(projected, h, c):
        z = projected + h @ g.weight("recurrent", CELLS, 4 * CELLS)
        i, f, candidate, o = g.Split(z, axis=1, num_outputs=4, outputs=4)
        c = g.Sigmoid(f) * c + g.Sigmoid(i) * g.Tanh(candidate)
        h = g.Sigmoid(o) * g.Tanh(c)
        return h, c, h

    g = Graph()
    x = g.input("x", "B", 6, INPUTS) @ g.weight("kernel", INPUTS, 4 * CELLS) + g.weight("bias", 4 * CELLS)
    state = [g.input(name, "B", CELLS) for name in "hc"]
    model = g.model(*run_steps(g, form, step, state, [g.Transpose(x, perm=[1, 0, 2])], 6))
    calls = [[normal(batch, 6, INPUTS), *feeds(batch, 6, [CELLS] * 2)[1:]] for batch in (1, 4)]
    check(model, partial(run_onnx, model), calls, lstm=1)


@every_form
def test_weights_that_arrive_at_run_time(form):
    shapes = {
        "cell/kernel": (INPUTS, 4 * CELLS),
        "cell/recurrent": (CELLS, 4 * CELLS),
        "cell/bias": (4 * CELLS,),
    }
    g = Graph()
    x, state = g.input("x", 4, "B", INPUTS), [g.input(name, "B", CELLS) for name in "hc"]
    weights = {name: g.input(name, *shape) for name, shape in shapes.items()}
    g.weight = lambda name, *shape: weights[name]
    model = g.model(*run_steps(g, form, partial(lstm, g), state, [x], 4))
    calls = [
        [*feeds(batch, 4, [CELLS] * 2), *(normal(*shape, seed=batch) for shape in shapes.values())]
        for batch in (1, 4)
    ]
    assert not list(check(model, partial(run_onnx, model), calls, lstm=1).parameters())


@every_form
@pytest.mark.parametrize("rows", [(), (2, 3)])
def test_rows_along_no_axis_or_two(form, rows):
    g = Graph()
    x, state = g.input("x", 4, *rows, INPUTS), [g.input(name, *rows, CELLS) for name in "hc"]
    model = g.model(*run_steps(g, form, partial(lstm, g), state, [x], 4))
    inputs = [normal(4, *rows, INPUTS), normal(*rows, CELLS), normal(*rows, CELLS, seed=1)]
    check(model, partial(run_onnx, model), [inputs], lstm=1)


@every_form
@pytest.mark.parametrize("batch", [1, 4])
def test_states_with_a_leading_axis_that_the_products_lack(form, batch):
    def step(x, h, c):
        z = gate_inputs(g, x, g.Reshape(h, np.array([batch, CELLS])))
        i, f, candidate, o = (g.Unsqueeze(gate, np.array([0])) for gate in z)
        c = g.Sigmoid(f) * c + g.Sigmoid(i) * g.Tanh(candidate)
        h = g.Sigmoid(o) * g.Tanh(c)
        return h, c, g.Squeeze(h, np.array([0]))

    g = Graph()
    x, state = g.input("x", 4, batch, INPUTS), [g.input(name, 1, batch, CELLS) for name in "hc"]
    model = g.model(*run_steps(g, form, step, state, [x], 4))
    x, h, c = feeds(batch, 4, [CELLS] * 2)
    check(model, partial(run_onnx, model), [[x, h[None], c[None]]], lstm=1)


def test_states_stacked_on_an_axis():
    def step(x, state):
        h, c, _ = lstm(g, x, *(g.Gather(state, np.int64(k)) for k in (1, 0)))
        return g.Concat(*(g.Unsqueeze(s, np.array([0])) for s in (c, h)), axis=0), h

    g = Graph()
    x, state = g.input("x", "T", "B", INPUTS), g.input("state", 2, "B", CELLS)
    model = g.model(*run_steps(g, "scan", step, [state], [x], None))
    calls = [[normal(steps, batch, INPUTS), normal(2, batch, CELLS)] for batch, steps in SIZES]
    check(model, partial(run_onnx, model), calls, lstm=1)


def test_scans_in_both_directions_become_one_call():
    g = Graph()
    x, outputs = g.input("x", "T", "B", INPUTS), []
    state = [g.input(name, "B", CELLS) for name in "hc"]
    for backwards in (1, 0):
        body = g.body(lambda h, c, x, name=f"cell{backwards}": lstm(g, x, h, c, name), 3)
        directions = {"scan_input_directions": [backwards], "scan_output_directions": [backwards]}
        outputs += g.Scan(*state, x, body=body, num_scan_inputs=1, outputs=3, **directions)
    model = g.model(*outputs)
    module = check(model, partial(run_onnx, model), [feeds(*size, [CELLS] * 2) for size in SIZES], lstm=1)
    assert len(calls_of(module, LSTM)[0].args[1]) == 2
    assert "flip" not in module.code


@pytest.mark.parametrize(("cell", "op", "count"), [(lstm, LSTM, 2), (gru, GRU, 1)])
def test_one_step_whose_operands_broadcast(cell, op, count):
    g = Graph()
    x, state = g.input("x", "B", INPUTS), [g.input(name, "N", CELLS) for name in "hc"[:count]]
    model = g.model(*cell(g, x, *state))
    calls = [
        [normal(b, INPUTS), *(normal(n, CELLS, seed=i) for i in range(count))]
        for b, n in [(3, 3), (3, 1), (1, 3)]
    ]
    module = check(model, partial(run_onnx, model), calls, lstm=op is LSTM, gru=op is GRU)
    assert module.state_dict()[f"{'cell' if op is LSTM else 'gru'}_weight_ih"].shape[1] == INPUTS
