"""Seeded chains of ops on [batch, steps, channels], of which the first two are dynamic.

`BRIDGE_RANDOM_GRAPHS=500` runs that many instead of the sample.
"""

import os
import random

import pytest

import bridge
from tests.helpers import assert_same, exported_onnx, outputs_of, run_onnx
from tests.tf.models import arrays, normal, tensorflow_gradients, tf, torch_gradients, traced
from tests.tflite.models import LiteRT

CHANNELS = 4
SIZES = [(2, 7), (1, 1), (3, 2), (0, 3), (2, 0), (1, 12)]


def weight(r, *shape):
    return normal(*shape, seed=r.randrange(99)) * 0.5


def steps_of(x):
    return tf.shape(x)[1]


def filled(x):
    """Rules out empty input, on which TensorFlow's convolutions return anything and other runtimes stop."""
    tf.debugging.assert_positive(tf.size(x))
    return x


def time_major(x):
    return tf.transpose(x, [1, 0, 2])


def counted_loop(x, r):
    w, rows = weight(r, CHANNELS, CHANNELS), tf.TensorArray(x.dtype, steps_of(x))

    def step(t, h, rows):
        h = tf.tanh(h @ w + x[:, t])
        return t + 1, h, rows.write(t, h)

    _, h, rows = tf.while_loop(lambda t, *_: t < steps_of(x), step, (0, tf.reduce_sum(x, 1), rows))
    return (
        tf.concat([x, h[:, None]], 1)
        if r.random() < 0.5
        else x + tf.reshape(time_major(rows.stack()), tf.shape(x))
    )


def collecting_loop(x, r):
    """It stacks scalars until a condition on values ends it, perhaps at once."""

    def step(total, i, found):
        return total * 2 + 1, i + 1, found.write(i, total)

    start = tf.reduce_sum(tf.abs(x)), 0, tf.TensorArray(x.dtype, 0, dynamic_size=True, element_shape=[])
    found = tf.while_loop(lambda total, *_: total < 20, step, start)[2].stack()
    return x + tf.reduce_sum(found) * 0.1


def spectrum(x, r):
    frames = tf.signal.stft(tf.transpose(x, [0, 2, 1]), 4, r.choice([1, 3]), pad_end=r.random() < 0.5)
    return tf.transpose(tf.reduce_sum(tf.math.real(frames) - tf.math.imag(frames) * 0.5, 3), [0, 2, 1])


def pool(x, r):
    function = r.choice([tf.nn.max_pool1d, tf.nn.avg_pool1d])
    return function(filled(x), r.choice([2, 3, 9]), r.choice([1, 2]), "SAME")


def sliced(x, r):
    bounds = [None, 0, 1, -1, 2, -3, 9]
    part = slice(r.choice(bounds), r.choice(bounds), r.choice([1, 1, 2, -1, -2]))
    return x[part] if r.random() < 0.3 else x[:, part]


def reduced(x, r):
    function = r.choice([tf.reduce_sum, tf.reduce_max, tf.reduce_min, tf.reduce_prod, tf.reduce_logsumexp])
    return tf.tanh(function(tf.cos(x), r.choice([0, 1, [0, 1]]), keepdims=True))


# Each takes and returns [batch, steps, CHANNELS].
STEPS = [
    *(counted_loop, collecting_loop, spectrum, pool, sliced, reduced),
    lambda x, r: r.choice([tf.nn.relu, tf.nn.relu6, tf.nn.silu, tf.nn.gelu, tf.nn.selu, tf.abs, tf.sin])(x),
    lambda x, r: tf.maximum(x, tf.reverse(x, [r.choice([0, 1, 2])])),
    lambda x, r: x * 0.5 + tf.stop_gradient(tf.roll(x, r.choice([1, -2]), r.choice([0, 1]))),
    lambda x, r: x @ weight(r, CHANNELS, CHANNELS) + weight(r, CHANNELS),
    lambda x, r: tf.nn.softmax(tf.matmul(x, x, transpose_b=True)) @ x,
    lambda x, r: r.choice([tf.nn.softmax, tf.nn.log_softmax, tf.math.l2_normalize])(
        filled(x) + 3, r.choice([0, 1, 2])
    ),
    lambda x, r: tf.nn.conv1d(
        filled(x), weight(r, r.choice([1, 2, 5]), CHANNELS, CHANNELS), r.choice([1, 2]), "SAME"
    ),
    lambda x, r: tf.nn.convolution(filled(x), weight(r, 3, CHANNELS, CHANNELS), padding="SAME", dilations=2),
    lambda x, r: tf.pad(x, [[0, r.choice([0, 1])], [r.choice([0, 3]), 1], [0, 0]]),
    lambda x, r: tf.pad(x, [[0, 0], [1, r.choice([0, 2])], [0, 0]], r.choice(["REFLECT", "SYMMETRIC"])),
    lambda x, r: tf.concat([x, -x[:, :1]], 1),
    lambda x, r: tf.tile(x, r.choice([[1, 2, 1], [2, 1, 1]])),
    lambda x, r: time_major(x),
    lambda x, r: tf.reshape(x, [1, -1, CHANNELS]),
    lambda x, r: tf.cumsum(x, r.choice([0, 1]), exclusive=r.random() < 0.5, reverse=r.random() < 0.5) * 0.5,
    lambda x, r: tf.gather(x, tf.range(steps_of(x) // 2) * 2, axis=1),
    lambda x, r: tf.slice(x, [0, 1, 0], [-1, -1, -1]),
    lambda x, r: tf.subtract(*tf.split(x, 2, 1)),
    lambda x, r: tf.boolean_mask(x, tf.reduce_sum(x, [0, 2]) > 0.01, axis=1),
    lambda x, r: tf.where(tf.sequence_mask(tf.range(tf.shape(x)[0]), steps_of(x))[..., None], x, 0.5),
    lambda x, r: tf.reverse_sequence(x, tf.minimum(tf.range(tf.shape(x)[0]) + 2, steps_of(x)), 1, 0),
    lambda x, r: x + tf.one_hot(tf.argmax(x + weight(r, CHANNELS), 2), CHANNELS),
    lambda x, r: tf.sort(x + weight(r, CHANNELS), 2),
    lambda x, r: tf.cond(steps_of(x) > 1, lambda: x[:, 1:] * 2, lambda: x + 1),
    lambda x, r: tf.map_fn(lambda row: row - tf.reduce_sum(row, 0) * 0.1, x),
    lambda x, r: tf.debugging.check_numerics(x, "x"),
]
ENDS = [tf.identity, tf.identity, tf.squeeze, lambda x: tf.reduce_sum(x, 1), lambda x: tf.reshape(x, [-1])]


def graph(seed):
    def function(x):
        r = random.Random(seed)
        for step in r.choices(STEPS, k=r.randint(2, 5)):
            x = step(x, r)
            x.set_shape([None, None, CHANNELS])
        return r.choice(ENDS)(x)

    return traced(function, normal(2, 2, CHANNELS), dynamic=lambda _, axis: axis < 2)


@pytest.mark.parametrize("seed", range(int(os.environ.get("BRIDGE_RANDOM_GRAPHS", "12"))))
@pytest.mark.sampled
def test_a_random_graph_matches_tensorflow_in_torch_and_in_both_files(seed):
    source = graph(seed)
    module = bridge.to_torch(source)
    as_onnx, as_tflite, compared = exported_onnx(module), bridge.to_tflite(module), 0
    for sizes in SIZES:
        x = normal(*sizes, CHANNELS, seed=seed)
        try:
            expected = arrays(source(x))
        except tf.errors.OpError:
            continue
        for results in (outputs_of(module, x), run_onnx(as_onnx, x), LiteRT(as_tflite)(x)):
            assert_same(results, expected, atol=1e-4, rtol=1e-4)
        if (compared := compared + 1) == 1:
            assert_same(torch_gradients(module, [x]), tensorflow_gradients(source, [x]), atol=1e-4, rtol=1e-3)
    assert compared
