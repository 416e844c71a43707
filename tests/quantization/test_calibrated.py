"""A model with quantised activations keeps integer layers in both formats."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from ai_edge_litert import schema_py_generated as schema

import bridge
from tests.helpers import assert_same, exported_onnx, outputs_of, run_onnx
from tests.onnx_models import normal
from tests.quantization.calibration import FORMS, calibrated
from tests.saving import kinds
from tests.tflite.models import LiteRT, assert_within_steps, op_counts, unpacked

X = normal(1, 3, 12, 12, seed=9)


@pytest.fixture(scope="module", params=FORMS)
def model(request):
    return calibrated(request.param, size=12, width=8)


def kernels(model, folder):
    """The ops that onnxruntime runs."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(folder / "optimised.onnx")
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    return Counter(node.op_type for node in onnx.load(folder / "optimised.onnx").graph.node)


def step_of(model):
    return next(onnx.numpy_helper.to_array(x) for x in model.graph.initializer if x.name == "y_scale")


def float_layers(content):
    model, codes = unpacked(content), schema.BuiltinOperator
    graph, layers = model.subgraphs[0], (codes.CONV_2D, codes.DEPTHWISE_CONV_2D, codes.FULLY_CONNECTED)
    found = [o for o in graph.operators if model.operatorCodes[o.opcodeIndex].builtinCode in layers]
    assert found
    return sum(graph.tensors[o.outputs[0]].type == schema.TensorType.FLOAT32 for o in found)


@pytest.mark.filterwarnings("error::UserWarning")
def test_tflite_has_no_float_layer(model):
    content = bridge.to_tflite(bridge.to_torch(model))
    assert not float_layers(content)
    for xnnpack in (False, True):
        assert_same(LiteRT(content, xnnpack)(X), run_onnx(model, X), atol=2.01 * step_of(model))


def test_onnxruntime_finds_the_sources_integer_kernels(model, tmp_path):
    module = bridge.to_torch(model)
    again = exported_onnx(module)
    before, after = kernels(model, tmp_path), kernels(again, tmp_path)
    assert after["QLinearConv"] >= before["QLinearConv"] > 0 and after["Conv"] <= before["Conv"]
    assert after["DequantizeLinear"] <= before["DequantizeLinear"]
    assert_same(
        [*outputs_of(module, X), *run_onnx(again, X)], run_onnx(model, X) * 2, atol=1.01 * step_of(model)
    )


def test_a_wrapped_integer_module_keeps_its_integer_layers():
    module, x = kinds.full_integer()
    content = bridge.to_tflite(torch.nn.Sequential(module), torch.from_numpy(x))
    assert op_counts(content) == {"CONV_2D": 1, "RESHAPE": 1, "FULLY_CONNECTED": 1}
    assert_within_steps(LiteRT(content)(x), outputs_of(module, x), 1)
    traced = exported_onnx(torch.nn.Sequential(module), torch.from_numpy(x))
    assert_within_steps(run_onnx(traced, x), outputs_of(module, x), 1)


def test_uint8_ends_do_not_keep_a_layer_with_scales_per_channel_in_float():
    text = """g (uint8[1, 3, 6, 6] x) => (y) {
        xd = DequantizeLinear(x, x_scale, x_zero)  wd = DequantizeLinear<axis = 0>(w, w_scale)
        c = Conv(xd, wd)  y = QuantizeLinear(c, y_scale, x_zero) }"""
    grid = {"x_scale": np.float32(0.02), "y_scale": np.float32(0.04), "x_zero": np.uint8(120)}
    source = kinds.parse(text, w=kinds.integers(4, 3, 3, 3), w_scale=kinds.scales(4), **grid)
    content, x = bridge.to_tflite(bridge.to_torch(source)), kinds.integers(1, 3, 6, 6, dtype=np.uint8)
    assert not float_layers(content)
    assert_within_steps(LiteRT(content)(x), run_onnx(source, x), 1)
