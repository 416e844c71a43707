"""int8 weights in TFLite Micro, and in onnxruntime on a CPU without VNNI."""

import os
import subprocess
import sys

import numpy as np
import onnx
import pytest

import bridge
from tests.helpers import assert_same, exported_onnx, outputs_of
from tests.onnx_models import Stored, normal, one_node, parse
from tests.saving import kinds
from tests.tflite.models import LiteRT, op_counts


def uneven(*shape):
    """Its rows need different scales."""
    return normal(*shape) * np.linspace(0.05, 0.5, shape[0], dtype=np.float32).reshape(
        -1, *[1] * len(shape[1:])
    )


def lstm(dynamic=False):
    weights = [Stored(uneven(16, size)[None]) for size in (3, 4)]
    return one_node(
        "LSTM", [normal(5, 1, 3), *weights], hidden_size=4, dynamic=lambda _, axis: dynamic and axis < 2
    )


def layers():
    text = """g (float[1, 2, 5, 5] x) => (y) {
        a = Conv(x, w1, b1)  b = Relu(a)  c = Conv<group = 4>(b, w2)
        d = ConvTranspose<strides = [2, 2]>(c, w3)
        e = Flatten(d)  y = Gemm<transB = 1>(e, w4, b4) }"""
    weights = {
        "w1": uneven(4, 2, 2, 2),
        "w2": uneven(4, 1, 3, 3),
        "w3": uneven(4, 2, 2, 2),
        "w4": uneven(3, 32),
    }
    return parse(text, b1=normal(4), b4=normal(3), **weights)


def in_micro(content, x):
    runtime = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
    interpreter = runtime.Interpreter.from_bytes(content, arena_size=1 << 20)
    interpreter.set_input(x, 0)
    interpreter.invoke()
    return [interpreter.get_output(0)]


@pytest.mark.parametrize(("model", "x"), [(layers, normal(1, 2, 5, 5)), (lstm, normal(5, 1, 3))])
def test_scales_per_row_are_right_in_micro(model, x):
    module = bridge.quantize(bridge.to_torch(model()))
    content = bridge.to_tflite(module)
    results = [*in_micro(content, x), *LiteRT(content)(x), *LiteRT(content, xnnpack=True)(x)]
    assert_same(results, outputs_of(module, x) * 3)


def test_a_file_that_micro_refuses_keeps_its_scales_in_dequantize():
    x = normal(5, 1, 3)
    content = bridge.to_tflite(bridge.quantize(bridge.to_torch(lstm(dynamic=True))), [x])
    assert not op_counts(content)["MUL"]
    with pytest.raises(RuntimeError):
        in_micro(content, x)


def saturating_models():
    """Each file, and an input whose neighbouring products with the weights overflow 16 bits."""
    x, ones = np.ones((2, 1, 64), np.float32), Stored(np.full((1, 16, 64), 0.01, np.float32))
    dense = one_node("MatMul", [x, Stored(ones.array[0].T)])
    for model in (dense, one_node("LSTM", [x, ones, Stored(normal(1, 16, 4) / 9)], hidden_size=4)):
        yield bridge.quantize(bridge.to_torch(model), compute="int8"), x
    stored = Stored(np.full((64, 4), 127, np.int8)), Stored(np.float32(1e-4))
    yield (
        bridge.to_torch(
            one_node("DynamicQuantizeMatMul", [x, *stored], domain="com.microsoft"), compute="int8"
        ),
        x,
    )
    yield kinds.full_integer()


def test_integer_kernels_get_unsigned_weights():
    for module, _ in saturating_models():
        matrices = [x for x in exported_onnx(module).graph.initializer if np.prod(x.dims) >= 64]
        assert matrices and {x.data_type for x in matrices} == {onnx.TensorProto.UINT8}


RUN = """import sys, numpy, onnxruntime
for path in sys.argv[1:]:
    session = onnxruntime.InferenceSession(path + ".onnx")
    numpy.save(path, session.run(None, {session.get_inputs()[0].name: numpy.load(path + ".npy")})[0])"""


@pytest.mark.skipif(not os.environ.get("BRIDGE_TEST_VALGRIND"), reason="valgrind takes minutes")
def test_nothing_saturates_on_valgrinds_cpu_which_has_no_vnni(tmp_path):
    cases = [(exported_onnx(module), x, outputs_of(module, x)[0]) for module, x in saturating_models()]
    full = np.full((2, 64), 255, np.uint8)
    control = one_node("MatMulInteger", [full, Stored(np.full((64, 4), 127, np.int8))])
    cases.append((control, full, np.full((2, 4), 255 * 127 * 64)))
    for i, (model, x, _) in enumerate(cases):
        onnx.save(model, tmp_path / f"{i}.onnx")
        np.save(tmp_path / str(i), x)
    paths = [tmp_path / str(i) for i in range(len(cases))]
    subprocess.run(["valgrind", "-q", "--tool=none", sys.executable, "-c", RUN, *paths], check=True)
    right = [
        np.allclose(np.load(f"{path}.npy"), y, atol=1 if y.dtype.kind == "i" else 5e-3)
        for path, (_, _, y) in zip(paths, cases, strict=True)
    ]
    assert right == [True] * (len(cases) - 1) + [False]
