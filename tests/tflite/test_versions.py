"""Each op's version, against files that TensorFlow's converter writes."""

import numpy as np
import pytest
import torch

import bridge
from bridge._builder.formats.tflite_schema import OP_NAMES
from bridge._builder.formats.tflite_versions import version
from tests.tflite.models import normal, unpacked

tf = pytest.importorskip("tensorflow")


def declared(content):
    codes = unpacked(content).operatorCodes
    return {OP_NAMES[max(code.builtinCode, code.deprecatedBuiltinCode)]: code.version for code in codes}


def computed(content):
    model, versions = unpacked(content), {}
    for graph in model.subgraphs:
        for operator in graph.operators:
            type = OP_NAMES[model.operatorCodes[operator.opcodeIndex].builtinCode]
            versions[type] = max(versions.get(type, 1), version(type, operator, graph.tensors))
    return versions


def converted(function, *examples, **settings):
    specs = [tf.TensorSpec(x.shape, x.dtype) for x in examples]
    holder = tf.Module()
    holder.call = tf.function(function, autograph=False)
    converter = tf.lite.TFLiteConverter.from_concrete_functions(
        [holder.call.get_concrete_function(*specs)], holder
    )
    vars(converter).update(settings, allow_custom_ops=True)  # for the types that a builtin op lacks
    return converter.convert()


def network(x):
    y = tf.nn.relu(tf.nn.conv2d(x, normal(3, 3, 8, 128) / 8, 1, "SAME"))
    y = tf.nn.depthwise_conv2d(y, normal(3, 3, 128, 1), [1, 1, 1, 1], "SAME")
    y = tf.nn.max_pool2d(tf.tanh(y), 2, 2, "VALID") + tf.nn.avg_pool2d(y, 2, 2, "VALID")
    y = tf.nn.conv2d_transpose(y, normal(2, 2, 8, 128) / 8, [1, 4, 4, 8], 2) + normal(8)
    y = tf.concat([tf.sigmoid(y) * x, tf.nn.leaky_relu(y - x)], 3)
    y = tf.pad(tf.transpose(y, [0, 2, 1, 3]), [[0, 0], [1, 0], [0, 1], [0, 0]])
    return tf.nn.softmax(tf.reduce_mean(y, [1, 2]) @ (normal(16, 64) / 4))


X = normal(1, 4, 4, 8)
SMALL = {"optimizations": [tf.lite.Optimize.DEFAULT]}
CALIBRATED = SMALL | {"representative_dataset": lambda: [[X]]}
WIDE = tf.lite.OpsSet.EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8
SETTINGS = {
    "float": {},
    "hybrid": SMALL,
    "hybrid with one scale": SMALL | {"_experimental_disable_per_channel": True},
    "int8": CALIBRATED,
    "int16": CALIBRATED | {"target_spec": tf.lite.TargetSpec([WIDE])},
}


@pytest.mark.parametrize("name", SETTINGS)
def test_layers(name):
    source = converted(network, X, **SETTINGS[name])
    theirs, ours = declared(source), declared(bridge.to_tflite(bridge.to_torch(source, compute="int8")))
    assert computed(source) == theirs
    if name == "hybrid with one scale":  # LiteRT's depthwise kernel needs one for each channel
        theirs["DEPTHWISE_CONV_2D"] = 6
    shared = theirs.keys() & ours.keys()
    assert {type: ours[type] for type in shared} == {type: theirs[type] for type in shared}
    assert {"CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"} <= shared


def moves(x):
    rank = len(x.shape)
    return [
        tf.transpose(x),
        x[::-1, ::2],
        tf.gather(x, [1, 0, 0]),
        tf.reverse(x, [1]),
        tf.tile(x, [2] * rank),
        tf.concat([x, x], 1),
        tf.equal(x, x[0]),
        tf.cast(x, tf.float32),
        tf.fill(tf.cast(x, tf.int32)[(0,) * (rank - 1)], x[(0,) * rank]),
    ]


def arithmetic(x):
    y = x[0]
    return [
        x + y,
        x - y,
        x * y,
        tf.maximum(x, y),
        x // y,
        tf.abs(x),
        x < y,
        tf.pad(x, [[1, 1]] * len(x.shape)),
    ]


def options(x):
    return [
        tf.nn.conv2d(x, normal(3, 3, 4, 6), 1, "SAME"),
        tf.raw_ops.DepthwiseConv2dNative(
            input=x, filter=normal(2, 2, 8, 1), strides=[1] * 4, padding="VALID", dilations=[1, 2, 2, 1]
        ),
        tf.nn.relu(tf.nn.conv2d_transpose(x, normal(2, 2, 3, 8), [1, 8, 8, 3], 2)),
        tf.image.resize(x, [5, 7]),
        tf.compat.v1.image.resize_nearest_neighbor(x, [5, 7]),
        x @ normal(8, 3),
    ]


@pytest.mark.parametrize(
    ("function", "dtype", "shape"),
    [
        (moves, np.bool_, (2, 3)),
        (moves, np.int8, (2, 3)),
        (moves, np.float32, (2, 3, 2, 3, 2)),
        (arithmetic, np.int64, (2, 3)),
        (arithmetic, np.float32, (2, 3, 2, 3, 2)),
        (options, np.float32, X.shape),
    ],
)
def test_types_ranks_and_options(function, dtype, shape):
    source = converted(function, np.zeros(shape, dtype))
    assert computed(source) == declared(source)
    assert max(declared(source).values()) > 2


def test_a_product_with_a_scale_for_each_row():
    """Older runtimes accept the versions before this one, and use one scale for every row."""
    module = bridge.quantize(torch.nn.Sequential(torch.nn.Linear(8, 4)), compute="int8")
    assert declared(bridge.to_tflite(module, torch.zeros(1, 8))) == {"FULLY_CONNECTED": 12}
