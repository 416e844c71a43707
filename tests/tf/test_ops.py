import numpy as np
import pytest
import torch

import bridge
from tests.helpers import assert_same, exported_onnx, outputs_of, run_onnx
from tests.tf import argument_cases, image_cases, sparse_cases  # noqa: F401  (they add to CASES)
from tests.tf.models import (
    check_calls,
    check_graph,
    floats,
    graph_of,
    normal,
    tensorflow_gradients,
    tf,
    torch_gradients,
    traced,
    v1,
)
from tests.tf.op_cases import CASES, FAILING_GRADIENT, IMAGE, WITHOUT_GRADIENT, raw

from bridge.frontends.tf import op_counts  # isort: skip


@pytest.mark.parametrize(
    ("name", "case"),
    [pytest.param(name, case, id=f"{name}-{i}") for name in CASES for i, case in enumerate(CASES[name])],
)
def test_op_has_tensorflows_values_and_gradients(name, case):
    expected = case.function(*map(tf.constant, case.inputs))
    for free in (False, True):
        function = traced(
            case.function,
            *case.inputs,
            dynamic=lambda i, axis, free=free: free and i == 0 and axis not in case.fixed,
        )
        module = bridge.to_torch(function)
        check_calls(module, lambda *_: expected, case.inputs, onnx=case.onnx, atol=case.atol)
    assert name in op_counts(function)
    try:
        gradients = tensorflow_gradients(case.function, case.inputs)
    except LookupError:
        assert name in WITHOUT_GRADIENT
    except (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError):
        assert name in FAILING_GRADIENT
    else:
        assert_same(torch_gradients(module, case.inputs), gradients, max(case.atol, 2e-5))


def to_first(x):
    return tf.transpose(x, [0, 3, 1, 2])


W, V = normal(3, 2, 4, 4), normal(4)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, layout: tf.nn.conv2d(x, W, [2, 1], "SAME", layout),
        lambda x, layout: tf.nn.conv2d_transpose(x, W, tf.shape(x), 1, "SAME", layout),
        lambda x, layout: raw.DepthwiseConv2dNative(
            input=x, filter=W, strides=[1] * 4, padding="SAME", data_format=layout
        ),
        lambda x, layout: tf.nn.max_pool2d(x, [3, 2], [1, 2], "SAME", layout),
        lambda x, layout: tf.nn.avg_pool2d(x, [3, 2], [2, 1], "SAME", layout),
        lambda x, layout: v1.nn.fused_batch_norm(
            x, V, V + 1, -V, abs(V), data_format=layout, is_training=False
        )[0],
        lambda x, layout: tf.nn.space_to_depth(tf.nn.depth_to_space(x, 2, layout) * 2, 2, layout),
    ],
)
def test_channels_first_matches_channels_last(function):
    """TensorFlow has few CPU kernels for channels first."""
    x = to_first(IMAGE).numpy()
    module = bridge.to_torch(traced(lambda x: function(x, "NCHW"), x))
    check_calls(module, lambda _: to_first(function(IMAGE, "NHWC")), [x])


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x, padding: tf.nn.convolution(x, W[0], padding=padding, dilations=3), IMAGE[:, 0]),
        (lambda x, padding: tf.nn.atrous_conv2d(x, W, 2, padding), IMAGE),
        (lambda x, padding: tf.nn.depthwise_conv2d(x, W, [1] * 4, padding, dilations=[2, 3]), IMAGE),
    ],
)
def test_a_dilated_convolution_does_not_go_through_the_batch(function, x, padding):
    for free in (False, True):
        concrete = traced(
            lambda x: function(x, padding), x, dynamic=lambda _, axis, free=free: free and axis < 2
        )
        module = check_calls(bridge.to_torch(concrete), lambda x: function(x, padding), [x])
        assert "SpaceToBatchND" in op_counts(concrete)
        (conv,) = (node for node in module.graph.nodes if node.target is torch.conv2d)
        assert max(conv.args[5]) > 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x: tf.abs(tf.signal.stft(x, 4, 2)),
        lambda x: tf.nn.avg_pool1d(x[..., None], 4, 3, "VALID"),
        lambda x: tf.nn.avg_pool3d(x[:, :, None, None, None], [5, 3, 3], 1, "SAME"),
        lambda x: tf.squeeze(x[..., None]) * 2,
        lambda x: tf.reshape(tf.squeeze(x), [-1, 1]) @ V[None],
    ],
)
def test_short_and_single_inputs(function):
    source = traced(function, normal(1, 1), dynamic=lambda *_: True)
    exported = exported_onnx(module := bridge.to_torch(source))
    for x in (normal(2, 9), normal(1, 2), normal(3, 1), normal(1, 1)):
        assert_same(outputs_of(module, x), [source(x)])
        assert_same(run_onnx(exported, x), [source(x)])


def test_the_batch_norm_of_the_oldest_graphs():
    graph_def = graph_of(
        lambda: tf.add_n([floats(2, 7, 6, 4), *map(tf.constant, (V, abs(V), -V, V + 1))][:1])
    ).as_graph_def()
    graph_def.versions.producer = 0
    node = graph_def.node.add(name="norm", op="BatchNormWithGlobalNormalization")
    node.input.extend(["x", "Const", "Const_1", "Const_2", "Const_3"])
    node.attr["variance_epsilon"].f, node.attr["scale_after_normalization"].b = 0.5, True
    module = bridge.to_torch(graph_def, outputs=["norm"])
    check_calls(module, lambda x: (x - V) / np.sqrt(abs(V) + 0.5) * (V + 1) - V, [IMAGE])


def test_prints_are_dropped():
    def build():
        x = floats(3)
        with tf.control_dependencies([tf.print("x is", x, output_stream="file:///dev/null")]):
            return raw.Print(input=x * 2, data=["text"], first_n=0)

    check_graph(build, [normal(3)])


def test_a_function_that_another_calls_by_name_keeps_its_outputs_apart():
    from tensorflow.python.framework.function import Defun

    def build():
        inner = Defun(tf.float32, func_name="inner")(lambda x: (x + 1, x * 2, -x))
        return Defun(tf.float32, func_name="outer")(lambda x: inner(x)[::-1])(floats(3))

    check_graph(build, [normal(3)])


def test_ops_that_only_a_session_runs():
    def build():
        x = floats(3)
        return raw.AccumulateNV2(inputs=[x, x * 2], shape=[3]), v1.placeholder_with_default(x + 1, [3])

    check_graph(build, [normal(3)])
