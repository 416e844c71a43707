import numpy as np
import pytest

import bridge
from tests.helpers import exported_onnx, outputs_of, run_onnx
from tests.tf.models import arrays, check_graph, floats, ints, normal, tf, traced
from tests.tflite.models import LiteRT


@pytest.mark.parametrize(
    ("draw", "mean", "deviation"), [(tf.random.uniform, 0.5, 12**-0.5), (tf.random.normal, 0.0, 1.0)]
)
def test_random_numbers_are_fresh_and_rightly_spread(draw, mean, deviation):
    x = normal(200, 100)
    module = bridge.to_torch(traced(lambda x: (draw(tf.shape(x)), draw(tf.shape(x))), x))
    draws = [*outputs_of(module, x), *outputs_of(module, x), run_onnx(exported_onnx(module), x)[0]]
    for y in draws:
        assert (y.mean(), y.std()) == pytest.approx((mean, deviation), abs=0.04)
    assert len({y.tobytes() for y in draws}) == len(draws)


def test_dropout_that_keeps_everything_is_exact():
    def build():
        x, keep = floats(None, 4), floats(name="keep")
        return x / keep * tf.floor(keep + tf.random.uniform(tf.shape(x)))

    check_graph(build, [normal(500, 4), np.float32(1)], atol=0)


def samples_of(function, *inputs):
    """TensorFlow's results, and those of the module and of its exported files."""
    tf.random.set_seed(0)
    module = bridge.to_torch(traced(function, *inputs))
    files = run_onnx(exported_onnx(module), *inputs), LiteRT(bridge.to_tflite(module))(*inputs)
    return arrays(function(*inputs)), [outputs_of(module, *inputs), *files]


def assert_distributed_alike(a, b):
    """By Kolmogorov and Smirnov's test, which equal distributions fail once in 30 million times."""
    assert (a.shape, a.dtype) == (b.shape, b.dtype)
    a, b = np.sort(a.ravel()), np.sort(b.ravel())
    shares = [np.searchsorted(x, np.concatenate([a, b]), "right") / len(x) for x in (a, b)]
    assert abs(shares[0] - shares[1]).max() < 3 * (2 / len(a)) ** 0.5


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: tf.random.truncated_normal(x), ints([300, 400])),
        (lambda x: tf.random.uniform([9000], x[0], x[1], tf.int32), ints([-3, 4])),
        (lambda x: tf.random.uniform([9000], x[0], x[1], tf.int64), ints([-(2**51), 2**50], np.int64)),
        (
            lambda x: tf.unstack(tf.random.categorical(x, 9000)),
            np.float32([[0, 1, -np.inf], [np.nan, 80, 81]]),
        ),
        (lambda x: tf.split(tf.random.shuffle(x), 3), np.arange(9000, dtype=np.int32)),
    ],
)
def test_draws_have_tensorflows_distribution(function, x):
    expected, results = samples_of(function, x)
    for result in results:
        for got, wanted in zip(result, expected, strict=True):
            assert_distributed_alike(got, wanted)


def test_a_shuffle_keeps_each_row():
    x = np.arange(60, dtype=np.float32).reshape(30, 2)
    for (y,) in samples_of(tf.random.shuffle, x)[1]:
        assert sorted(y.tolist()) == x.tolist() != y.tolist()


@pytest.mark.parametrize(
    ("boxes", "options"),
    [
        ([[0.1, 0.2, 0.4, 0.5], [0.7, 0.7, 0.9, 1]], {"min_object_covered": 0.8, "max_attempts": 4}),
        (
            [],
            {
                "use_image_if_no_bounding_boxes": True,
                "area_range": [0.2, 0.5],
                "aspect_ratio_range": [0.3, 3],
            },
        ),
    ],
)
def test_random_crops_have_tensorflows_distribution(boxes, options):
    def crops(size, boxes):
        return tf.map_fn(
            lambda _: tuple(tf.image.sample_distorted_bounding_box(size, boxes, seed=0, **options)),
            tf.range(600),
            fn_output_signature=(tf.int32, tf.int32, tf.float32),
        )

    function = tf.function(crops, autograph=False)
    expected, results = samples_of(function, ints([20, 31, 3]), np.float32(boxes).reshape(1, -1, 4))
    for result in results:
        for got, wanted in zip(result, expected, strict=True):
            for i in range(wanted.shape[-1]):
                assert_distributed_alike(got[..., i], wanted[..., i])
