"""A calibrated module is close to its float model, and its files compute in integers."""

from collections import Counter
from functools import cache

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import bridge
from bridge._builder import F, T
from bridge._builder.operations.indexing import gather
from bridge._builder.operations.tensors import cast
from tests.calibration import models
from tests.calibration.models import MODELS, SEQUENCE, batches, float_tensors, normal, snr, worst_snr
from tests.helpers import assert_same, exported_onnx, outputs_of, run_onnx
from tests.programs import program_of
from tests.tflite.models import LiteRT, op_counts

calibrated = cache(models.calibrated)
FUSED = "UNIDIRECTIONAL_SEQUENCE_LSTM"
LSTMS = {"lstm": 1, "last state": 1, "two lstms": 3, "coupled lstm": 1, "normed lstm": 1, "started lstm": 1}


def check_tflite(small, x, float_ports=None):
    content, expected = bridge.to_tflite(small), outputs_of(small, x)
    assert_same(LiteRT(content, reference=True)(x.numpy()), expected, atol=0, rtol=0)
    assert float_tensors(content) == (1 + len(expected) if float_ports is None else float_ports)
    return content


@pytest.mark.parametrize("name", MODELS)
def test_litert_gives_the_modules_integers(name):
    module, small, x = calibrated(name)
    assert worst_snr(small, module, x) > 30
    layers = {layer.name for layer in small.calibration_report.layers}
    assert all(f"model/{cell}" in layers for cell in ("lstm", "gru") if cell in name)
    assert op_counts(check_tflite(small, x))[FUSED] == LSTMS.get(name, 0)


@pytest.mark.parametrize("name", ["convolutional", "lstm", "audio"])
def test_16_bits_leave_only_the_weights_noise(name):
    module, small, x = calibrated(name, activations="int16")
    assert worst_snr(small, module, x) > worst_snr(calibrated(name)[1], module, x) + 3
    check_tflite(small, x)
    model = exported_onnx(small)
    assert "QuantizeLinear" in {node.op_type for node in model.graph.node}
    assert min(map(snr, run_onnx(model, x), outputs_of(small, x))) > 55


ONE_CALL = {
    "exp": lambda x: T.exp(x * 0.3),
    "abs": T.abs,
    "sqrt": lambda x: T.sqrt(x * x + 1.0),
    "log": lambda x: T.log(T.abs(x) + 1.0),
    "div": lambda x: x / (T.abs(x) + 2.0),
    "sum": lambda x: T.sum(x, [1]),
    "gelu": F.gelu,
    "elu": lambda x: F.elu(x, 1.0),
    "hardswish": F.hardswish,
    "unit clamp": lambda x: T.clamp(T.abs(x), 0.0, 1.0),
    "log_softmax": lambda x: T.log_softmax(x, 1),
    "prelu": lambda x: T.where(x < 0.0, x * models.w(4), x),
    "mask": lambda x: x * cast(T.amax(x, [2], True) > 0.0, torch.float32),
    "minimum": lambda x: T.minimum(T.tanh(x), x + 1.0),
    "pool": lambda x: F.avg_pool1d(x, [2], [2], [0], count_include_pad=True),
    "resize": lambda x: F.interpolate(T.tanh(x), [8], mode="nearest"),
    "reflect": lambda x: F.pad(T.tanh(x), [1, 2], "reflect"),
}


@pytest.mark.parametrize("name", ONE_CALL)
def test_each_call_that_is_taken_has_an_integer_op(name):
    module, data = models.module_of(ONE_CALL[name], SEQUENCE), batches(SEQUENCE, 2)
    small = bridge.quantize(module, calibration=data)
    assert worst_snr(small, module, data[0]) > 20
    check_tflite(small, data[0])


def test_an_embedding_is_int8_and_rows_that_calibration_missed_keep_their_size():
    table = normal(50, 4)
    table[40] *= 3
    module = models.to_module(
        program_of(lambda x: models.dense(gather(models.weight(table), 0, x), 3), x=(torch.int32, [None]))
    )
    small = bridge.quantize(module, calibration=[torch.arange(30, dtype=torch.int32)], keep_float=["dense"])
    assert worst_snr(small, module, torch.tensor([40], dtype=torch.int32)) > 30
    small = bridge.quantize(module, calibration=[every := torch.arange(50, dtype=torch.int32)])
    check_tflite(small, every, float_ports=1)


def test_ids_that_come_as_floats_stay_whole():
    def network(x):
        rows = gather(models.weight(normal(1000, 4)), 0, cast(x, torch.int64))
        return models.dense(T.where(T.ne(x, 0.0)[:, None], rows, 0.0), 3)

    module, x = models.module_of(network, [None]), torch.arange(1000.0)
    small = bridge.quantize(module, calibration=[x], io="int8")
    assert list(small.calibration_report.input_grids) == []
    scale, zero = small.calibration_report.output_grids["y0"]
    assert snr((small(x[:3]).float() - zero).numpy() * scale, *outputs_of(module, x[:3])) > 25


def test_an_image_of_bytes_is_never_float():
    module = models.to_module(
        program_of(lambda x: models.dense(cast(x, torch.float32) / 255.0, 3), x=(torch.uint8, [None, 4]))
    )
    small = bridge.quantize(module, calibration=[x := torch.arange(256, dtype=torch.uint8).view(4, -1).T])
    assert worst_snr(small, module, x) > 40
    check_tflite(small, x, float_ports=1)


def test_integer_inputs_and_outputs_have_the_reported_grids():
    module, small, x = calibrated("lstm", io="int8")
    report = small.calibration_report
    (scale, zero), (y_scale, y_zero) = grids = report.input_grids["x"], report.output_grids["y0"]
    q = ((x / scale).round() + zero).clamp(-128, 127).to(torch.int8)
    assert snr((small(q).float() - y_zero).numpy() * y_scale, *outputs_of(module, x)) > 35
    interpreter = LiteRT(check_tflite(small, q, float_ports=0)).interpreter
    ports = *interpreter.get_input_details(), *interpreter.get_output_details()
    assert tuple(port["quantization"] for port in ports) == grids


@pytest.mark.parametrize("name", ["convolutional", "gru", "two lstms", "coupled lstm"])
def test_micro_runs_it(name):
    runner = pytest.importorskip("bridge._verify.micro_runner")
    _, small, x = calibrated(name, **({"lstm": "loop"} if name == "coupled lstm" else {}))
    content = bridge.to_tflite(small, runtime="micro")
    results = runner.Micro(content)([x[:1].numpy()])
    assert min(map(snr, results, outputs_of(small, x[:1]))) > 30
    assert float_tensors(content) == 1 + len(results)


@pytest.mark.parametrize("name", ["exp", "log", "gelu", "unit clamp"])
def test_micro_gets_a_table_for_an_op_that_it_lacks(name):
    runner = pytest.importorskip("bridge._verify.micro_runner")
    module, x = models.module_of(ONE_CALL[name], SEQUENCE), normal(32, 5, 4)
    small = bridge.quantize(module, calibration=[x])
    content = bridge.to_tflite(small, x, runtime="micro")
    expected = LiteRT(bridge.to_tflite(small), reference=True)(x.numpy())
    assert_same(runner.Micro(content)([x.numpy()]), expected, atol=0, rtol=0)
    assert (op_counts(content)["GATHER"], float_tensors(content)) == (1, 2)


@pytest.mark.parametrize("cell", [models.lstm, models.gru])
def test_a_stream_keeps_its_state_in_integers(cell):
    module, frames = models.streaming(cell), (normal(40, 1, 4) + 1).unbind()
    small = bridge.quantize(module, calibration=frames)
    run = LiteRT(content := bridge.to_tflite(small), reference=True)
    expected = [outputs_of(small, x)[0] for x in frames]
    assert_same([run(x.numpy())[0] for x in frames], expected, atol=0, rtol=0)
    assert snr(expected, [outputs_of(module, x)[0] for x in frames]) > 35
    assert float_tensors(content) == 2
    assert ("READ_VARIABLE" in op_counts(content)) == (cell is models.gru)


def kernels(model, folder):
    """The ops that onnxruntime runs, in bodies too."""

    def ops(graph):
        for node in graph.node:
            yield node.op_type
            yield from (op for attribute in node.attribute for op in ops(attribute.g))

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(folder / "optimised.onnx")
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    return Counter(ops(onnx.load(options.optimized_model_filepath).graph))


@pytest.mark.parametrize("name", [name for name in MODELS if name != "upsampling"])
def test_onnxruntime_runs_every_product_on_an_integer_kernel(name, tmp_path):
    _, small, x = calibrated(name)
    model = exported_onnx(small)
    assert not model.functions and {node.domain for node in model.graph.node} == {""}
    assert min(map(snr, run_onnx(model, x), outputs_of(small, x))) > 33
    found = kernels(model, tmp_path)
    assert not found.keys() & {
        "Conv",
        "FusedConv",
        "Gemm",
        "FusedGemm",
        "MatMul",
        "FusedMatMul",
        "LSTM",
        "GRU",
    }
    assert found.keys() & {"QLinearConv", "QGemm", "QLinearMatMul", "MatMulIntegerToFloat"}


@pytest.mark.filterwarnings("ignore:in integers")
def test_onnxruntime_runs_a_mean_of_almost_nothing():
    module, x = models.module_of(lambda x: T.mean(x, [2], True), SEQUENCE), normal(8, 5, 4)
    small = bridge.quantize(module, calibration=[x := x - x.mean(2, keepdim=True)])
    assert np.abs(run_onnx(exported_onnx(small), x)[0]).max() < 1e-5


def test_the_compiled_module_gives_the_same_numbers():
    _, small, x = calibrated("lstm")
    assert np.array_equal(bridge.compile(small)(x), outputs_of(small, x)[0])
