"""Gradients that a graph stops, replaces or forbids. `test_ops.py` compares each op's own."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch

import bridge
from bridge._runtime.recurrent_ops import lstm
from tests.helpers import assert_same, count_calls, exported_onnx, outputs_of, run_onnx
from tests.tf.models import (
    check_calls,
    floats,
    graph_of,
    normal,
    randomised,
    tensorflow_gradients,
    tf,
    torch_gradients,
    traced,
)
from tests.tflite.models import LiteRT

keras = pytest.importorskip("keras")
X = normal(3, 4) * 2


@tf.custom_gradient
def reversed_gradient(x):
    return tf.identity(x), lambda dy: -0.5 * dy


@tf.custom_gradient
def binary(x):
    return tf.cast(x > 0, x.dtype), lambda dy: tf.where(tf.abs(x) <= 1, dy, tf.zeros_like(dy))


@tf.custom_gradient
def soft(x):
    power = tf.exp(x * 50)
    return tf.math.log1p(power), lambda dy: dy * (1 - 1 / (1 + power))


@tf.custom_gradient
def crossed(a, b):
    return (a * 2, a + b), lambda da, db: (db / 3 - da, None)


@tf.custom_gradient
def false_swish(x):
    return x * tf.sigmoid(x), lambda dy: dy


@tf.custom_gradient
def clipped(x):
    return tf.identity(x), lambda dy: tf.clip_by_value(dy, -0.1, 0.1)


@tf.custom_gradient
def transposed(x):
    return tf.identity(x), lambda dy: tf.reverse(dy, [0])


def rounded(x):
    with tf.compat.v1.get_default_graph().gradient_override_map({"Round": "Identity"}):
        return tf.round(x)


def in_loop(x):
    return tf.while_loop(lambda i, _: i < 3, lambda i, y: (i + 1, tf.sin(reversed_gradient(y))), (0, x))[1]


def everything(x):
    y = binary(x) + reversed_gradient(x) + tf.stop_gradient(x) * tf.nn.relu6(x) + tf.nn.selu(x)
    return y + tf.where(x > 0, tf.sqrt(tf.maximum(x, 0.0)), 0.0) + tf.math.xlogy(x, x * x)


def saved(function, folder, **options):
    holder = tf.Module()
    tf.saved_model.save(holder, str(folder), function, tf.saved_model.SaveOptions(**options))
    return folder


def assert_same_gradients(module, function, *inputs):
    assert_same(torch_gradients(module, inputs), tensorflow_gradients(function, inputs))


@pytest.mark.parametrize(
    "function",
    [reversed_gradient, binary, soft, false_swish, in_loop, lambda x: crossed(x, tf.sin(x)), everything],
)
def test_a_custom_gradient_that_scales_is_kept(function, tmp_path):
    source = traced(lambda x: function(tf.tan(x)), X, dynamic=lambda _, axis: axis == 0)
    for model in (source, saved(source, tmp_path)):
        assert_same_gradients(check_calls(bridge.to_torch(model), source, [X], atol=1e-4), source, X)


def test_an_op_may_borrow_the_gradient_of_identity():
    source = traced(lambda x: rounded(x) * x, X)
    assert_same_gradients(bridge.to_torch(source.graph.as_graph_def()), source, X)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (clipped, "'IdentityN'.*does more than scale"),
        (transposed, "does more than scale"),
        (lambda x: tf.raw_ops.PreventGradient(input=x, message="never", name="wall"), "'wall'.*never"),
    ],
)
def test_any_other_refuses_the_backward_pass_that_reaches_it(function, cause):
    source = traced(lambda a, b: function(a) * b, X, X)
    module, (a, b) = check_calls(bridge.to_torch(source), source, [X, X]), torch.tensor(np.stack([X, X]))
    module(a, b.requires_grad_()).sum().backward()
    np.testing.assert_array_equal(b.grad, X)
    for runner in (module, torch.compile(module, fullgraph=True, backend="aot_eager")):
        y = runner(a.clone().requires_grad_(), b)
        with pytest.raises(bridge.BridgeError, match=cause):
            y.sum().backward()


def test_a_file_that_only_names_its_gradient_refuses_it_unless_it_is_a_swish(tmp_path):
    source = traced(lambda a, b: binary(a) + tf.nn.silu(b), X, X)
    frozen = graph_of(lambda: binary(floats(3, 4)) + tf.nn.silu(floats(3, 4, name="z"))).as_graph_def()
    bare = saved(source, tmp_path, experimental_custom_gradients=False)
    for module in (bridge.to_torch(frozen, outputs=["y0"]), bridge.to_torch(bare)):
        x = torch.tensor(X, requires_grad=True)
        module(X, x).sum().backward()
        torch.testing.assert_close(x.grad, torch.autograd.grad(torch.nn.functional.silu(x).sum(), x)[0])
        with pytest.raises(bridge.BridgeError, match="is not stored in the model"):
            module(x, X).sum().backward()


def test_gradients_survive_compiling_and_saving_and_files_need_none():
    source = traced(everything, x := np.float32([-2, -0.5, 0.5, 6, 7]))
    module = bridge.to_torch(source)
    torch.export.save(torch.export.export(module, (torch.tensor(x),)), stored := io.BytesIO())
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    for same in (pickle.loads(pickle.dumps(module)), compiled, torch.export.load(stored).module()):
        assert_same_gradients(same, source, x)
    assert_same(LiteRT(bridge.to_tflite(module))(x), outputs_of(module, x))
    wrapper = torch.nn.Sequential(copy.deepcopy(module))
    assert_same(run_onnx(exported_onnx(wrapper, torch.tensor(x)), x), outputs_of(module, x))


@pytest.mark.parametrize(
    "use",
    [
        tf.stop_gradient,
        lambda w: w * tf.stop_gradient(w),
        lambda w: w + tf.stop_gradient(tf.round(w) - w),
        binary,
        lambda w: w * np.float32(normal(4, 2, seed=1) > 0),
        lambda w: tf.nn.softplus(w) / tf.norm(w, axis=0),
    ],
)
def test_a_variable_trains_as_it_is_whatever_is_computed_from_it(use):
    w = tf.Variable(normal(4, 2), name="w")
    source = traced(lambda x: x @ use(w), X)
    module = check_calls(bridge.to_torch(source), source, [X])
    assert count_calls(bridge.to_torch(exported_onnx(module)), torch.round) == 0
    (weight,) = module.parameters()
    ours, theirs = torch_gradients(module, [X], [weight]), tensorflow_gradients(source, [X], [w])
    assert_same(ours, [theirs[0], theirs[1] if weight.shape == (4, 2) else theirs[1].T])


def test_a_state_dict_that_holds_the_computed_weight_still_loads():
    """The first release folded the mask into the parameter."""
    w, mask = tf.Variable(normal(4, 2), name="w"), np.float32(normal(4, 2, seed=1) > 0)
    module, stored = bridge.to_torch(traced(lambda x: x @ (w * mask), X)), normal(2, 4, seed=2)
    with pytest.warns(UserWarning, match="state_dict"):
        module.load_state_dict({"w": torch.tensor(stored)})
    assert_same(outputs_of(module, X), [X @ stored.T])


def test_no_gradient_passes_through_an_assignment():
    last = tf.Variable(X * 0)
    source = traced(lambda x: last.assign(x * 2) * x, X)
    assert_same_gradients(bridge.to_torch(source), source, X)


@pytest.mark.parametrize(("stopped", "fused"), [("x", 1), ("w", 1), ("h", 0), ("c", 0)])
def test_a_cell_is_fused_unless_that_would_let_a_stopped_gradient_through(stopped, fused):
    kernel, frames = tf.Variable(normal(6, 8)), normal(5, 3, 4)

    def step(state, x):
        parts = {"x": x, "w": kernel, "h": state[0], "c": state[1]}
        x, w, h, c = (tf.stop_gradient(part) if name == stopped else part for name, part in parts.items())
        i, f, g, o = tf.split(tf.concat([x, h], 1) @ w, 4, 1)
        c = tf.sigmoid(f) * c + tf.sigmoid(i) * tf.tanh(g)
        return tf.sigmoid(o) * tf.tanh(c), c

    source = traced(lambda x: tf.scan(step, x, (x[0, :, :2], x[0, :, 2:]))[0], frames)
    module = bridge.to_torch(source)
    assert count_calls(module, lstm) == fused
    *ours, theirs = (
        *torch_gradients(module, [frames], module.parameters()),
        tensorflow_gradients(source, [frames], [kernel]),
    )
    assert_same(ours[:1], theirs[:1])
    assert sum(abs(g).sum() for g in ours[1:]) == pytest.approx(abs(theirs[1]).sum(), rel=1e-4)


def test_a_keras_layer_between_stopped_gradients_stays_fused():
    x = keras.Input([None, 4])
    y = keras.layers.Dense(3, "silu")(x) + keras.ops.stop_gradient(keras.layers.Dense(3)(x))
    y = keras.layers.LSTM(2, recurrent_activation="hard_sigmoid")(keras.layers.Lambda(reversed_gradient)(y))
    model, frames = randomised(keras.Model(x, y)), normal(2, 5, 4)
    module = bridge.to_torch(model)
    assert count_calls(module, lstm) == 1
    assert_same_gradients(module, model, frames)
