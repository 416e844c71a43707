"""Selects that are spelled as arithmetic, which is what tf2onnx makes of `dynamic_rnn` with lengths."""

from functools import partial

import numpy as np
import pytest
import torch
from onnx import TensorProto

import bridge
from tests.helpers import assert_same, exported_onnx, outputs_of, run_onnx
from tests.onnx_models import normal
from tests.recognition.checks import LSTM, calls_of, census, check, reasons
from tests.recognition.onnx_cells import CELLS, FORMS, INPUTS, Graph, cell_model, check_cell, feeds, lstm

OUTPUTS = 4


def as_float(g, x):
    return g.Cast(x, to=TensorProto.FLOAT)


def tf2onnx_model(batch):
    """A TF1 LSTMCell with every option. With a fixed batch, its zeros are constants of the file."""
    g = Graph()
    x, lengths = g.input("x", "T", batch, INPUTS), g.input("lengths", batch, dtype=TensorProto.INT32)

    def zeros(name, width):
        if isinstance(batch, int):
            return g.store(name, np.zeros((batch, width), np.float32))
        return g.Expand(0.0, g.Concat(g.Shape(lengths), np.array([width]), axis=0))

    def step(i, again, c, t, h):
        z = g.Concat(g.Gather(x, i), h, axis=1) @ g.weight("cell/kernel", INPUTS + OUTPUTS, 4 * CELLS)
        i, j, f, o = g.Split(z + g.weight("cell/bias", 4 * CELLS), axis=1, num_outputs=4, outputs=4)
        w_i, w_f, w_o = (g.weight(f"cell/w_{gate}_diag", CELLS) for gate in "ifo")
        new_c = g.Max(g.Min(g.Sigmoid(f + 1.0 + c * w_f) * c + g.Sigmoid(i + c * w_i) * g.Tanh(j), 0.5), -0.5)
        y = (g.Sigmoid(o + new_c * w_o) * g.Tanh(new_c)) @ g.weight("cell/projection/kernel", CELLS, OUTPUTS)
        y = g.Max(g.Min(y, 0.2), -0.2)
        ended = g.Reshape(g.GreaterOrEqual(t, lengths), np.array([-1, 1]))
        old, new = as_float(g, ended), as_float(g, g.Not(ended))
        return again, new_c * new + old * c, t + np.int32(1), old * h + y * new, old * nothing + y * new

    nothing, steps = zeros("nothing", OUTPUTS), g.Gather(g.Shape(x), np.int64(0))
    initial = zeros("c0", CELLS), np.int32(0), zeros("h0", OUTPUTS)
    c, _, h, ys = g.Loop(steps, np.True_, *initial, body=g.loop_body(step, 3), outputs=4)
    return g.model(ys, c, h)


CALLS = [[normal(6, 3, INPUTS), np.int32(lengths)] for lengths in ([5, 0, 2], [6, 9, 1])]


@pytest.mark.parametrize("batch", ["B", 3])
def test_tf2onnx_loop_is_one_call_with_lengths(batch):
    module = check(model := tf2onnx_model(batch), partial(run_onnx, model), CALLS, lstm=1)
    (call,) = calls_of(module, LSTM)
    assert {"lengths", "peephole", "w_proj", "cell_clip", "proj_clip"} <= call.kwargs.keys()
    assert_same(run_onnx(exported_onnx(module), *CALLS[0]), run_onnx(model, *CALLS[0]), 1e-5)


@pytest.mark.parametrize("batch", ["B", 3])
def test_weights_that_were_trained_while_it_was_a_loop_still_load(batch):
    loop, module = (bridge.to_torch(tf2onnx_model(batch), fuse=fuse) for fuse in (False, True))
    for each in (loop, module):
        sum(y.square().sum() + y.sum() for y in each(*CALLS[0])).backward()
    for name, weight in loop.named_parameters():
        torch.testing.assert_close(module.get_parameter(name).grad, weight.grad)
    torch.optim.SGD(loop.parameters(), 0.1).step()
    module.load_state_dict(loop.state_dict())
    assert_same(outputs_of(module, *CALLS[1]), outputs_of(loop, *CALLS[1]), 1e-5)


def blended(opposite, g, x, mask, h, c):
    new_h, new_c, _ = lstm(g, x, h, c)
    runs, rests = as_float(g, mask), opposite(g, mask)
    return runs * new_h + h * rests, rests * c + runs * new_c, new_h * runs


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("opposite", [lambda g, k: as_float(g, g.Not(k)), lambda g, k: 1.0 - as_float(g, k)])
def test_a_blend_of_any_mask(form, opposite):
    check_cell(form, partial(blended, opposite), masked=True, lstm=1)


@pytest.mark.parametrize("opposite", [as_float, lambda g, k: 2.0 - as_float(g, k)])
def test_factors_that_are_not_opposites_stay(opposite):
    assert reasons(check_cell("scan", partial(blended, opposite), masked=True, loops=1))


def test_a_blend_that_frees_no_cell_keeps_its_nan():
    def decoder(g, x, mask, h, c):
        return blended(lambda g, k: 1.0 - as_float(g, k), g, x * g.ReduceMax(h), mask, h, c)

    x, mask, *state = feeds(2, 3, (CELLS, CELLS), masked=True)
    module = bridge.to_torch(cell_model("scan", decoder, (CELLS, CELLS), 3, masked=True))
    assert census(module)["loops"] == 1 and module(x * np.nan, mask & False, *state)[0].isnan().all()
