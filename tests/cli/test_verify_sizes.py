"""The sizes at which `verify` compares."""

import numpy as np
import onnxruntime
import pytest
import torch

import bridge
from tests.cli.models import running_sum, saved
from tests.cli.test_commands import run
from tests.cli.test_verify import altered
from tests.onnx_models import normal, parse

# Like PaddleOCR's: strided convolutions, a pool that takes the height away, and a class for each column.
RECOGNISER = """g (float[n, 3, %s, width] x) => (y) {
    a = Conv<strides = [4, 4], pads = [1, 1, 1, 1]>(x, first) b = HardSwish(a)
    c = Conv<strides = [4, 2], pads = [1, 1, 1, 1]>(b, second)
    d = AveragePool<kernel_shape = [3, 2], strides = [3, 2]>(c)
    e = Squeeze(d, height) f = Transpose<perm = [0, 2, 1]>(e) z = MatMul(f, head) y = Softmax(z) }"""


def recogniser(height):
    weights = {"first": normal(4, 3, 3, 3) / 5, "second": normal(6, 4, 3, 3) / 6, "head": normal(6, 9)}
    return parse(RECOGNISER % height, height=np.int64([2]), **weights)


@pytest.mark.parametrize("axis", range(3))
def test_each_dynamic_size_is_tried_as_1(axis):
    source = parse("g (float[n, h, w, 2] x) => (y) { y = Neg(x) }")
    assert not bridge.verify(source, altered(source, lambda y: y.squeeze(axis))).ok


def test_two_dynamic_sizes_are_tried_unequal():
    source = parse("g (float[n, h, w] x) => (y) { y = Neg(x) }")
    assert not bridge.verify(source, altered(source, lambda y: y.reshape(y.mT.shape))).ok


@pytest.mark.parametrize(("height", "name"), [(48, "out.onnx"), ("h", "out"), (48, "out.tflite")])
def test_a_recogniser_gets_images_that_fill_its_pool(tmp_path, height, name):
    if name.endswith("tflite"):
        pytest.importorskip("ai_edge_litert")
    source = saved(model := recogniser(height), tmp_path / "ocr.onnx")
    assert run("convert", source, tmp_path / name, "--json")["check"]["ok"]
    assert not bridge.verify(model, altered(model, lambda y: y.flip(1))).ok  # so there are several columns


def test_a_size_that_leaves_a_convolution_nothing_is_passed_over():
    """TensorFlow takes the largest of no numbers to be -inf."""
    tf = pytest.importorskip("tensorflow")
    kernels = normal(2, 3, 4), normal(7, 4, 4)

    @tf.function(input_signature=[tf.TensorSpec([None, None, 3])])
    def model(x):
        for kernel in kernels:
            x = tf.nn.conv1d(x, kernel, 1, "VALID")
        return tf.reduce_max(x, 1)

    report = bridge.verify(model, bridge.to_torch(model))
    assert report.ok and "[2, 7, 3]" not in str(report)


def test_an_exported_program_may_decline_an_unusual_size_but_no_usual_one():
    source = parse("g (float[n, t] x) => (y) { y = Neg(x) }")
    module = bridge.to_torch(source)
    for most in (10, 20):
        sizes = ({0: torch.export.Dim.AUTO, 1: torch.export.Dim("t", max=most)},)
        report = bridge.verify(
            source, torch.export.export(module, (torch.ones(2, 7),), dynamic_shapes=sizes).module()
        )
        assert report.ok == (most == 20) and f"<= {most}" in str(report)


@pytest.mark.parametrize("batch", [None, 5])
def test_a_freed_batch_is_held_against_the_source_row_by_row(batch):
    text = "g (float[2, 6] x) => (y) { rows = Reshape(x, shape) y = MatMul(rows, w) }"
    source = parse(text, shape=np.int64([2, 2, 3]), w=normal(3, 4))
    module = bridge.to_torch(source, shapes={"x": (batch, 6)})
    assert bridge.verify(source, module).ok and bridge.verify(source, bridge.to_onnx(module)).ok
    module.register_forward_hook(lambda _, inputs, y: torch.cat([y[:2], y[2:] * 1.01]))
    assert not bridge.verify(source, module).ok


def test_convert_checks_a_new_batch_size_with_its_state(tmp_path):
    model = running_sum()
    model.graph.initializer[0].raw_data = np.zeros((2, 3), np.float32).tobytes()
    source = saved(model, tmp_path / "sum.onnx")
    check = run("convert", source, tmp_path / "out.onnx", "--shape", "x=3,3", "--json")["check"]
    assert check["ok"] and "[3, 3]" in check["notes"][0]


def test_a_random_source_is_not_tried_at_ever_larger_sizes(monkeypatch):
    model = parse("g (float[1, n] x) => (y) { noise = RandomNormalLike(x) y = Add(x, noise) }")
    lengths, run = set(), onnxruntime.InferenceSession.run

    def watched(session, outputs, feeds):
        lengths.add(feeds["x"].shape[1])
        return run(session, outputs, feeds)

    monkeypatch.setattr(onnxruntime.InferenceSession, "run", watched)
    with pytest.raises(bridge.BridgeError, match="the results are random"):
        bridge.verify(model, bridge.to_torch(model))
    assert max(lengths) < 100
