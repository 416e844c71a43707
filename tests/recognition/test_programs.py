"""What the pass promises about whole programs: long ones, stored weights, and the rest of a loop's body."""

from functools import partial

import numpy as np
import pytest
import torch
from onnx import TensorProto

import bridge
from bridge._passes.recognition import fuse_recurrences
from bridge.frontends import formats
from bridge.frontends.request import Request
from tests.helpers import assert_same, exported_onnx, outputs_of, run_onnx
from tests.onnx_models import normal, parse, run_reference
from tests.recognition.checks import LSTM, SIZES, calls_of, census, check
from tests.recognition.onnx_cells import CELLS, INPUTS, Graph, cell_model, feeds, lstm, run_steps

STATE = [CELLS] * 2


def test_a_program_with_no_recurrence_is_not_rewritten():
    model = parse("g (float[N, 2] x) => (y) { s = Sigmoid(x) \n t = Tanh(x) \n y = Mul(s, t) }")
    program = formats.read(model, Request())
    fused, findings = fuse_recurrences(program)
    assert fused is program and not findings


def test_more_steps_than_python_has_stack_frames():
    model = cell_model("unrolled", lstm, STATE, 400)
    module, inputs = bridge.to_torch(model), feeds(2, 400, STATE)
    assert_same(outputs_of(module, *inputs), run_reference(model, *inputs), atol=1e-4, rtol=0)
    assert len(module.graph.nodes) < 30


@pytest.mark.parametrize("form", ["scan", "loop"])
def test_a_loop_of_no_steps_returns_its_initial_state(form):
    x, h, c = feeds(2, 0, STATE)
    module = bridge.to_torch(cell_model(form, lstm, STATE, None))
    assert_same(outputs_of(module, x, h, c), [h, c, np.zeros((0, 2, CELLS), np.float32)], atol=0, rtol=0)


@pytest.mark.parametrize("form", ["scan", "unrolled"])
@pytest.mark.parametrize("per_row", [False, True])
def test_int8_values_and_scales_pass_through_unchanged(form, per_row):
    def weight(name, *shape):
        if len(shape) == 1:
            return Graph.weight(g, name, *shape)
        values[name] = np.random.default_rng(shape).integers(-127, 128, shape, np.int8)
        return g.DequantizeLinear(g.store(name, values[name]), g.store(f"{name}_scale", scale), axis=1)

    g, values = Graph(), {}
    scale = np.linspace(0.002, 0.01, 4 * CELLS, dtype=np.float32) if per_row else np.float32(0.005)
    weights = {
        "cell/kernel": (INPUTS, 4 * CELLS),
        "cell/recurrent": (CELLS, 4 * CELLS),
        "cell/bias": (4 * CELLS,),
    }
    weights = {name: weight(name, *shape) for name, shape in weights.items()}
    g.weight = lambda name, *shape: weights[name]
    x, state = g.input("x", 4, "B", INPUTS), [g.input(name, "B", CELLS) for name in "hc"]
    model = g.model(*run_steps(g, form, partial(lstm, g), state, [x], 4))
    model.opset_import[0].version = 19
    stored = check(model, partial(run_reference, model), [feeds(3, 4, STATE)], lstm=1).state_dict()
    expected = {"ih": values["cell/kernel"].T, "hh": values["cell/recurrent"].T}
    for name, matrix in expected.items():
        actual = [stored[f"cell_weight_{name}"], stored[f"cell_weight_{name}_scale"]]
        assert_same(actual, [matrix, scale.reshape(-1)], atol=0, rtol=0)


def test_a_forget_bias_alone_does_not_become_a_parameter():
    def cell(g, x, h, c):
        z = g.Concat(x, h, axis=1) @ g.weight("cell/kernel", INPUTS + CELLS, 4 * CELLS)
        i, f, candidate, o = g.Split(z, axis=1, num_outputs=4, outputs=4)
        c = g.Sigmoid(f + 1.0) * c + g.Sigmoid(i) * g.Tanh(candidate)
        return g.Sigmoid(o) * g.Tanh(c), c

    module = bridge.to_torch(cell_model("scan", cell, STATE, None))
    assert {name for name, _ in module.named_parameters()} == {"cell_weight_ih", "cell_weight_hh"}


def test_an_embedding_and_a_counter_inside_the_loop():
    def step(token, h, c, count):
        x = g.Gather(g.weight("table", 9, INPUTS), token) * g.Cast(count, to=TensorProto.FLOAT)
        h, c, _ = lstm(g, x, h, c)
        return h, c, count + np.int64(2), h

    g = Graph()
    tokens, state = (
        g.input("tokens", "T", "B", dtype=TensorProto.INT64),
        [g.input(s, "B", CELLS) for s in "hc"],
    )
    model = g.model(*run_steps(g, "scan", step, [*state, np.int64(-1)], [tokens], None))
    calls = [[np.arange(n * b).reshape(n, b) % 9, *feeds(b, n, STATE)[1:]] for b, n in SIZES]
    check(model, partial(run_onnx, model), calls, lstm=1)


def test_the_same_input_on_every_step():
    def body(t, again, h, c):
        z = projected + h @ g.weight("recurrent", CELLS, 4 * CELLS)
        i, f, candidate, o = g.Split(z, axis=1, num_outputs=4, outputs=4)
        c = g.Sigmoid(f) * c + g.Sigmoid(i) * g.Tanh(candidate)
        h = g.Sigmoid(o) * g.Tanh(c)
        return again, h, c, h

    g = Graph()
    projected = g.input("x", "B", INPUTS) @ g.weight("kernel", INPUTS, 4 * CELLS)
    state, count = [g.input(name, "B", CELLS) for name in "hc"], g.input("count", dtype=TensorProto.INT64)
    model = g.model(*g.Loop(count, np.True_, *state, body=g.loop_body(body, 2), outputs=3))
    calls = [[normal(b, INPUTS), *feeds(b, n, STATE)[1:], np.array(n)] for b, n in SIZES]
    check(model, partial(run_onnx, model), calls, lstm=1)


@pytest.mark.parametrize("first", ["tested", "true", "given"])
@pytest.mark.parametrize("lagging", [False, True])
def test_a_loop_that_counts_for_itself_and_carries_its_weights(first, lagging):
    def body(t, again, time, end, kernel, h, c):
        g.weight = lambda name, *shape: kernel if name == "cell/kernel" else Graph.weight(g, name, *shape)
        h, c, _ = lstm(g, g.Gather(x, time), h, c)
        later = time + np.int64(1)
        return g.Less(time if lagging else later, end), later, end, kernel, h, c, h

    g = Graph()
    x, state = g.input("x", "T", "B", INPUTS), [g.input(name, "B", CELLS) for name in "hc"]
    end, given = g.input("end", dtype=TensorProto.INT64), g.input("given", dtype=TensorProto.BOOL)
    condition = {"tested": g.Less(np.int64(1), end), "true": np.True_, "given": given}[first]
    carried = [np.int64(1), end, g.weight("cell/kernel", INPUTS, 4 * CELLS), *state]
    time, _, _, h, c, y = g.Loop(np.int64(4), condition, *carried, body=g.loop_body(body, 5), outputs=6)
    model = g.model(time, h, c, g.ReduceSum(y, keepdims=0))
    ends = [(2, 3, True), (3, 6, True), (2, 1, True), (2, -1, True), (2, 3, False)]
    calls = [[*feeds(batch, 7, STATE), np.array(end), np.array(given)] for batch, end, given in ends]
    assert len(list(check(model, partial(run_onnx, model), calls, lstm=1).parameters())) == 3


def test_each_step_keeps_its_own_noise():
    def cell(g, x, h, c):
        h, c, _ = lstm(g, x, h, c)
        return h, c, g.RandomUniform(shape=[8])

    module = bridge.to_torch(cell_model("scan", cell, STATE, None))
    noise = outputs_of(module, *feeds(1, 6, STATE))[2]
    assert census(module)["lstm"] == 1
    assert noise.shape == (6, 8) and len(np.unique(noise)) == noise.size


def test_an_assertion_in_the_body_still_stops_the_module():
    def cell(g, x, h, c):
        h, c, _ = lstm(g, x, h, c)
        return h, c, g.Squeeze(h, np.array([0]))

    module = bridge.to_torch(cell_model("scan", cell, STATE, None))
    assert census(module)["lstm"] == 1
    assert outputs_of(module, *feeds(1, 3, STATE))[2].shape == (3, CELLS)
    with pytest.raises(RuntimeError, match="must have size 1"):
        outputs_of(module, *feeds(2, 3, STATE))


@pytest.mark.parametrize("masked", [False, True])
def test_a_layer_that_was_exported_as_a_scan_is_fused_again(masked):
    """ONNX's own op has no projection and no mask."""

    def cell(g, x, *rest):
        *mask, h, c = rest
        z = g.Concat(x, h, axis=1) @ g.weight("kernel", INPUTS + 2, 4 * CELLS) + g.weight("bias", 4 * CELLS)
        i, f, candidate, o = g.Split(z, axis=1, num_outputs=4, outputs=4)
        new_c = g.Sigmoid(f) * c + g.Sigmoid(i) * g.Tanh(candidate)
        new_h = (g.Sigmoid(o) * g.Tanh(new_c)) @ g.weight("projection", CELLS, 2)
        if not masked:
            return new_h, new_c, new_h
        return g.Where(*mask, new_h, h), g.Where(*mask, new_c, c), g.Where(*mask, new_h, 0.0)

    model = cell_model("scan", cell, [2, CELLS], None, masked)
    again = exported_onnx(bridge.to_torch(model))
    calls = [feeds(*size, [2, CELLS], masked) for size in SIZES]
    assert "w_proj" in calls_of(check(again, partial(run_onnx, model), calls, lstm=1), LSTM)[0].kwargs


def test_gradients_are_those_of_the_loop():
    model, gradients = cell_model("scan", lstm, STATE, None), []
    for fuse in (True, False):
        inputs = [torch.from_numpy(x).double().requires_grad_() for x in feeds(3, 4, STATE)]
        outputs = bridge.to_torch(model, fuse=fuse).double()(*inputs)
        gradients.append(torch.autograd.grad(sum(y.square().sum() for y in outputs), inputs))
    assert_same(*gradients, atol=1e-12, rtol=0)
