"""Cells that are almost an LSTM are left alone with a reason, or fused exactly."""

from functools import partial

import numpy as np
import pytest

import bridge
from tests.helpers import run_onnx
from tests.onnx_models import normal
from tests.recognition.checks import LSTM, calls_of, check, reasons
from tests.recognition.onnx_cells import (
    CELLS,
    FORMS,
    INPUTS,
    Graph,
    cell_model,
    check_cell,
    feeds,
    gate_inputs,
    lstm,
    run_steps,
)

every_form = pytest.mark.parametrize("form", FORMS)


def check_refused(form, cell, reason, widths=(CELLS, CELLS), masked=False):
    model = check_cell(form, cell, widths, masked, loops=form != "unrolled")
    (found,) = reasons(model)
    assert reason in found


def varied(change):
    """An LSTM in which `change(g, named values)` replaces some of them, stage by stage."""

    def cell(g, x, h, c):
        named = {"x": x, "h": h, "c": c}
        stages = [
            lambda: dict(zip(("zi", "zf", "zg", "zo"), gate_inputs(g, x, h), strict=True)),
            lambda: {k: (g.Tanh if k == "g" else g.Sigmoid)(named[f"z{k}"]) for k in "ifgo"},
            lambda: {"new_c": named["f"] * c + named["i"] * named["g"]},
            lambda: {"new_h": named["o"] * g.Tanh(named["new_c"])},
        ]
        for stage in stages:
            made = stage()
            named |= made
            named |= {key: change[key](g, named) for key in made if key in change}
        return named["new_h"], named["new_c"], named["new_h"]

    return cell


@every_form
def test_gates_in_each_others_places_are_read_where_they_are(form):
    check_cell(form, varied({"i": lambda g, v: v["o"], "o": lambda g, v: v["i"]}), lstm=1)


@every_form
def test_one_gate_in_two_places_is_fused_exactly(form):
    check_cell(form, varied({"f": lambda g, v: v["i"]}), lstm=1)


REFUSED = {
    "swapped activations": (
        {"f": lambda g, v: g.Tanh(v["zf"]), "g": lambda g, v: g.Sigmoid(v["zg"])},
        "different activations",
    ),
    "extra term": (
        {"zi": lambda g, v: v["zi"] + g.Sin(v["h"])},
        "neither a product with a matrix nor a bias",
    ),
    "extra product": ({"zf": lambda g, v: v["zf"] + v["h"] * v["c"]}, "not a peephole"),
    "o peeps at the old c": ({"zo": lambda g, v: v["zo"] + v["c"] * g.weight("p", CELLS)}, "not a peephole"),
    "g has a peephole": ({"zg": lambda g, v: v["zg"] + v["c"] * g.weight("p", CELLS)}, "not a peephole"),
    "one gate reads more": (
        {"zf": lambda g, v: v["zf"] + v["c"] @ g.weight("full", CELLS, CELLS)},
        "the same inputs",
    ),
    "one gate clipped out of reach": (
        {"zi": lambda g, v: g.Clip(v["zi"], -50.0, 50.0)},
        "clipped differently",
    ),
    "rows mixed": (
        {"zo": lambda g, v: v["zo"] - g.ReduceMean(v["zo"], np.array([0]))},
        "neither a product with a matrix nor a bias",
    ),
}


@every_form
@pytest.mark.parametrize("name", REFUSED)
def test_refused(form, name):
    change, reason = REFUSED[name]
    check_refused(form, varied(change), reason)


@every_form
@pytest.mark.parametrize(("low", "fuses"), [(-10.0, True), (-20.0, False)])
def test_a_clip_that_random_inputs_never_reach(form, low, fuses):
    model = cell_model(form, varied({"new_c": lambda g, v: g.Clip(v["new_c"], low, 10.0)}), [CELLS] * 2, 3)
    x, h, c = feeds(2, 3, [CELLS] * 2)
    counts = {"lstm": 1} if fuses else {"loops": form != "unrolled"}
    module = check(model, partial(run_onnx, model), [[x, h, c], [x, h, c * 1000]], **counts)
    assert [call.kwargs["cell_clip"] for call in calls_of(module, LSTM)] == [10.0] * fuses


@every_form
def test_an_extra_term_in_the_cell_state(form):
    check_cell(form, varied({"new_c": lambda g, v: v["new_c"] + v["h"] * 0.1}), loops=form != "unrolled")


@every_form
def test_a_gate_used_outside_the_cell(form):
    def cell(g, x, h, c):
        i, f, candidate, o = gate_inputs(g, x, h)
        f = g.Sigmoid(f)
        c = f * c + g.Sigmoid(i) * g.Tanh(candidate)
        return g.Sigmoid(o) * g.Tanh(c), c, f

    check_refused(form, cell, "used outside the cell")


@every_form
def test_every_steps_cell_state_is_an_output(form):
    def cell(g, x, h, c):
        h, c, _ = lstm(g, x, h, c)
        return h, c, c

    check_cell(form, cell, **({"lstm": lambda steps: steps} if form == "unrolled" else {"loops": 1}))


@every_form
def test_an_output_fed_back_into_the_input(form):
    def cell(g, x, h, c):
        return lstm(g, g.Tanh(x + h @ g.weight("feedback", CELLS, INPUTS)), h, c)

    if form == "unrolled":
        module = bridge.to_torch(check_cell(form, cell, lstm=lambda steps: steps))
        assert len(list(module.parameters())) == 4  # the calls share their weights
    else:
        check_refused(form, cell, "depends on its own earlier steps")


@every_form
def test_states_that_change_places(form):
    def cell(g, x, h, c):
        h, c, y = lstm(g, x, h, c)
        return c, h, y

    if form == "unrolled":
        check_cell(form, cell, lstm=lambda steps: steps)
    else:
        check_refused(form, cell, "not what the loop carries")


MASKINGS = {
    "the raw output is read": (
        lambda g, m, new, old: (g.Where(m, new[0], old[0]), g.Where(m, new[1], old[1]), new[0])
    ),
    "c is not held": (lambda g, m, new, old: (g.Where(m, new[0], old[0]), new[1], g.Where(m, new[0], 0.0))),
    "c is held on other steps": (
        lambda g, m, new, old: (
            g.Where(m, new[0], old[0]),
            g.Where(m, old[1], new[1]),
            g.Where(m, new[0], 0.0),
        )
    ),
    "skipped rows reach the others": (
        lambda g, m, new, old: (
            g.Where(m, new[0], old[0]),
            g.Where(m, new[1], old[1]),
            g.Where(m, g.Softmax(new[0], axis=0), 0.0),
        )
    ),
    "skipped rows are reset": (
        lambda g, m, new, old: (g.Where(m, new[0], 0.0), g.Where(m, new[1], 0.0), g.Where(m, new[0], 0.0))
    ),
}


@every_form
@pytest.mark.parametrize("name", MASKINGS)
def test_selects_that_are_not_a_mask(form, name):
    def cell(g, x, mask, h, c):
        return MASKINGS[name](g, mask, lstm(g, x, h, c), (h, c))

    model = check_cell(
        form, cell, masked=True, **({"lstm": lambda n: n} if form == "unrolled" else {"loops": 1})
    )
    assert len(reasons(model)) == (form != "unrolled")


def test_weights_that_differ_between_unrolled_steps():
    g, names = Graph(), iter("aabccc")
    x, state = g.input("x", 6, "B", INPUTS), [g.input(name, "B", CELLS) for name in "hc"]
    model = g.model(*run_steps(g, "unrolled", lambda *step: lstm(g, *step, next(names)), state, [x], 6))
    check(model, partial(run_onnx, model), [feeds(batch, 6, [CELLS] * 2) for batch in (1, 4)], lstm=3)


def test_weights_that_differ_between_a_loops_steps():
    def step(x, bias, h, c):
        g.weight = lambda name, *shape: bias if name == "cell/bias" else Graph.weight(g, name, *shape)
        return lstm(g, x, h, c)

    g = Graph()
    sequences = [g.input("x", 4, 1, INPUTS), g.input("biases", 4, 1, 4 * CELLS)]
    model = g.model(*run_steps(g, "scan", step, [g.input(name, 1, CELLS) for name in "hc"], sequences, 4))
    x, h, c = feeds(1, 4, [CELLS] * 2)
    check(model, partial(run_onnx, model), [[x, normal(4, 1, 4 * CELLS), h, c]], loops=1)
    assert reasons(model) == ["its weights change from step to step"]


def test_a_loop_that_stops_on_its_own_output():
    def body(t, again, h, c):
        h, c, _ = lstm(g, g.Gather(x, t), h, c)
        return g.Less(g.ReduceMax(h, keepdims=0), 0.45), h, c

    g = Graph()
    x, state = g.input("x", 6, "B", INPUTS), [g.input(name, "B", CELLS) for name in "hc"]
    model = g.model(*g.Loop(np.int64(6), np.True_, *state, body=g.loop_body(body, 2), outputs=2))
    check(model, partial(run_onnx, model), [feeds(batch, 6, [CELLS] * 2) for batch in (1, 4)], loops=1)
    assert reasons(model) == ["its number of steps is not known before it starts"]


def test_a_plain_rnn_is_reported_and_a_highway_layer_is_not():
    def rnn(g, x, h):
        return [g.Tanh(x @ g.weight("kernel", INPUTS, CELLS) + h @ g.weight("recurrent", CELLS, CELLS))]

    check_refused("scan", rnn, "no LSTM or GRU cell", [CELLS])
    g = Graph()
    x = g.input("x", "B", CELLS)
    gate = g.Sigmoid(x @ g.weight("gate", CELLS, CELLS))
    model = g.model(gate * g.Tanh(x @ g.weight("kernel", CELLS, CELLS)) + (1.0 - gate) * x)
    assert bridge.inspect(model).recurrences == ()
