"""Files from onnxruntime's quantiser, narrow weights, and bridge's own int8 and stateful exports."""

import pickle
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

import bridge
from tests.helpers import assert_same, count_calls, exported_onnx, outputs_of, run_onnx
from tests.onnx_models import Stored, check, normal, one_node, parse

NETWORK = """g (float[n, 3, 8, 8] x) => (float[n, 5] y) {
    a = Conv<pads = [1, 0, 1, 2]>(x, w1, b1)
    b = LeakyRelu(a)
    c = Conv<group = 4, pads = [1, 1, 1, 1]>(b, w2)
    d = Sigmoid(c)
    e = Mul(d, b)
    f = Add(e, a)
    h = AveragePool<kernel_shape = [3, 3], strides = [2, 2]>(f)
    i = Concat<axis = 1>(h, h)
    j = GlobalAveragePool(i)
    k = Flatten(j)
    l = Gemm<transB = 1>(k, w3, b3)
    m = MatMul(l, w4)
    y = Softmax(m) }"""
WEIGHTS = {"w1": normal(4, 3, 3, 3) * 0.3, "b1": normal(4), "w2": normal(4, 1, 3, 3) * 0.3}
WEIGHTS |= {"w3": normal(6, 8) * 0.3, "b3": normal(6), "w4": normal(6, 5) * 0.3}


def run_as_written(model, *inputs):
    """onnxruntime's optimiser turns dequantised products into integer ones, which round differently."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.x64quantprecision", "1")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return session.run(None, {spec.name: x for spec, x in zip(session.get_inputs(), inputs, strict=True)})


def quantized(tmp_path, model, quantize, *args, **options):
    onnx.save(model, tmp_path / "float.onnx")
    quantize(tmp_path / "float.onnx", tmp_path / "int8.onnx", *args, **options)
    return onnx.load(tmp_path / "int8.onnx")


def op_types(model):
    return {node.op_type for node in model.graph.node}


@pytest.mark.parametrize("form", [QuantFormat.QDQ, QuantFormat.QOperator])
@pytest.mark.parametrize(("activations", "per_channel"), [(QuantType.QUInt8, False), (QuantType.QInt8, True)])
def test_static_quantisation(tmp_path, form, activations, per_channel):
    batches = iter([{"x": normal(8, 3, 8, 8)}])
    reader = SimpleNamespace(get_next=lambda: next(batches, None))
    options = {"quant_format": form, "activation_type": activations, "per_channel": per_channel}
    model = quantized(tmp_path, parse(NETWORK, **WEIGHTS), quantization.quantize_static, reader, **options)
    assert form == QuantFormat.QDQ or {"QLinearConv", "QLinearMul", "QGemm", "QLinearSoftmax"} < op_types(
        model
    )
    module, x = bridge.to_torch(model), normal(20, 3, 8, 8)
    assert not any(
        tensor.is_floating_point() and tensor.squeeze().ndim > 1 for tensor in module.state_dict().values()
    )
    (wanted,) = run_as_written(model, x)
    for got in (*outputs_of(module, x), *run_as_written(exported_onnx(module), x)):
        # Float sums in another order may land on the other side of a rounding step, of 1/255 at most.
        assert_same([got], [wanted], atol=1 / 254)
        assert np.isclose(got, wanted).mean() > 0.95


@pytest.mark.parametrize("weight_type", [QuantType.QInt8, QuantType.QUInt8])
def test_dynamic_quantisation_keeps_its_integer_ops(tmp_path, weight_type):
    model = quantized(
        tmp_path, parse(NETWORK, **WEIGHTS), quantization.quantize_dynamic, weight_type=weight_type
    )
    module, x = bridge.to_torch(model), normal(3, 3, 8, 8)
    exported = exported_onnx(module)
    assert {"DynamicQuantizeLinear", "MatMulInteger", "ConvInteger"} <= op_types(model) & op_types(exported)
    assert_same([*outputs_of(module, x), *run_onnx(exported, x)], run_onnx(model, x) * 2)


@pytest.mark.parametrize("a_type", [np.uint8, np.int8])
@pytest.mark.parametrize("b_type", [np.uint8, np.int8])
@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [((3, 2000), (2000, 4)), ((1, 1), (1, 1)), ((3, 1), (1, 5)), ((2, 3, 5), (2, 5, 4))],
)
def test_integer_products_are_exact_past_float32(a_type, b_type, a_shape, b_shape):
    random = np.random.default_rng(0)
    a, b = (random.integers(100, 128, shape).astype(t) for shape, t in ((a_shape, a_type), (b_shape, b_type)))
    for rows in ((), a_shape[:1] if len(a_shape) == 2 else (*a_shape[:-1], 1)):
        a_zero, b_zero = random.integers(0, 256, rows).astype(a_type), np.array(131).astype(b_type)
        centred = a.astype(np.int32) - (a_zero[:, None] if a_zero.ndim == 1 else a_zero)
        wanted = [centred @ (b.astype(np.int32) - b_zero)]
        module = bridge.to_torch(one_node("MatMulInteger", [a, Stored(b), a_zero, Stored(b_zero)]))
        assert_same(outputs_of(module, a, a_zero), wanted)


def test_a_convolution_with_a_zero_point_for_each_output():
    x, w = (np.random.default_rng(0).integers(0, 256, shape, np.uint8) for shape in ((2, 2, 5), (4, 1, 2)))
    zeros = Stored(7, np.uint8), Stored([1, 200, 3, 90], np.uint8)
    check(
        "ConvInteger",
        x,
        Stored(w),
        *zeros,
        group=2,
        pads=[1, 0],
        expected=lambda *_: [
            torch.conv1d(
                torch.nn.functional.pad(torch.tensor(x).long() - 7, [1, 0]),
                torch.tensor(w).long() - torch.tensor(zeros[1].array)[:, None, None],
                groups=2,
            )
            .int()
            .numpy()
        ],
    )


def dequantized(model):
    """The float LSTM whose weights are exactly the quantised ones."""
    (node,) = model.graph.node
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    weights = []
    for names in ((node.input[1], *node.input[8:10]), (node.input[2], *node.input[10:])):
        values, scale, zero = (stored[name].astype(np.float32) for name in names)
        scale, zero = (x.reshape(len(values), 1, -1) for x in (scale, zero))
        weights.append(((values - zero) * scale).transpose(0, 2, 1))
    return lstm(*weights)


def lstm(w, r):
    inputs = [normal(1, 1, 24), Stored(w), Stored(r), Stored(normal(2, 256) * 0.1)]
    options = {"hidden_size": 32, "direction": "bidirectional", "dynamic": lambda index, axis: axis < 2}
    return onnx.shape_inference.infer_shapes(one_node("LSTM", inputs, outputs=3, **options))


@pytest.mark.parametrize(
    ("weight_type", "per_channel"),
    [(QuantType.QInt8, False), (QuantType.QInt8, True), (QuantType.QUInt8, False)],
)
def test_an_lstm_from_quantize_dynamic(tmp_path, weight_type, per_channel):
    source = lstm(normal(2, 128, 24) * 0.1, normal(2, 128, 32) * 0.1)
    model = quantized(
        tmp_path, source, quantization.quantize_dynamic, weight_type=weight_type, per_channel=per_channel
    )
    x = normal(6, 3, 24)  # short, so that no value falls on a rounding tie
    floats, rounding = bridge.to_torch(model), bridge.to_torch(model, compute="int8")
    assert count_calls(rounding, torch.ops.bridge.lstm.default) == 1
    assert {tensor.dtype for tensor in rounding.state_dict().values() if tensor.ndim == 2} == {torch.int8}

    exact, wanted = run_onnx(dequantized(model), x), run_onnx(model, x)
    assert_same(outputs_of(floats, x), exact)
    assert_same(run_onnx(exported_onnx(floats), x), exact)
    assert np.abs(wanted[0] - exact[0]).max() > 1e-3
    for backend in ("cpu", "reference"):
        with bridge.use_backend(backend):
            assert_same(outputs_of(rounding, x), wanted)
    exported = exported_onnx(rounding)
    assert "DynamicQuantizeLSTM" in op_types(exported)
    assert_same(run_onnx(exported, x), wanted)
    assert_same(outputs_of(bridge.to_torch(exported, compute="int8"), x), outputs_of(rounding, x))


@pytest.mark.parametrize("compute", ["float", "int8"])
def test_our_own_int8_export_imports_again(compute):
    module = bridge.to_torch(parse(NETWORK, **WEIGHTS))
    exported, x = exported_onnx(bridge.quantize(module, compute=compute)), normal(3, 3, 8, 8)
    again = bridge.to_torch(exported)
    assert sum(tensor.element_size() == 1 and tensor.ndim > 1 for tensor in again.state_dict().values()) == 4
    assert_same(outputs_of(again, x), run_onnx(exported, x))


@pytest.mark.parametrize("name", ["INT4", "UINT4", "INT2", "FLOAT8E4M3FN", "FLOAT8E5M2", "FLOAT4E2M1"])
def test_narrow_weights_in_blocks_stay_one_byte(tmp_path, name):
    weight = np.clip(normal(7, 3) * 2, 0 if name == "UINT4" else -2, 1 if name == "INT2" else 6)
    weight = weight.astype(helper.tensor_dtype_to_np_dtype(getattr(TensorProto, name)))
    text = (
        "g (float[n, 7] x) => (y) { v = DequantizeLinear<axis = 0, block_size = 4>(w, s) y = MatMul(x, v) }"
    )
    model, scale, x = parse(text, opset=25, w=weight, s=normal(2, 3)), normal(2, 3), normal(5, 7)
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    module = bridge.to_torch(tmp_path / "m.onnx")
    assert module.state_dict()["w"].element_size() == 1
    wanted = x @ (weight.astype(np.float32) * scale.repeat(4, 0)[:7])
    assert_same([*outputs_of(module, x), *run_onnx(exported_onnx(module), x)], [wanted] * 2)


@pytest.mark.parametrize("name", ["FLOAT4E2M1", "FLOAT6E2M3", "FLOAT6E3M2", "FLOAT8E4M3FN", "FLOAT8E5M2FNUZ"])
def test_casts_round_every_half_precision_number_as_numpy_does(name):
    x = np.arange(2**16, dtype=np.uint16).view(np.float16)
    x, code = x[np.isfinite(x)].astype(np.float32), getattr(TensorProto, name)
    text = f"g (float[n] x) => (y) {{ q = Cast<to = {code}, saturate = 0>(x) y = Cast<to = 1>(q) }}"
    wanted = x.astype(helper.tensor_dtype_to_np_dtype(code)).astype(np.float32)
    assert_same(outputs_of(bridge.to_torch(parse(text, opset=28)), x), [wanted], atol=0, rtol=0)


def test_a_dynamically_quantised_product_keeps_float_activations_by_default():
    x, weight = normal(3, 8), np.random.default_rng(0).integers(0, 256, (8, 4), np.uint8)
    scale, zero = np.abs(normal(4)) * 0.01, np.array([3, 128, 200, 0], np.uint8)
    wanted = [x @ ((weight.astype(np.float32) - zero) * scale)]
    stored = map(Stored, (weight, scale, zero))
    check("DynamicQuantizeMatMul", x, *stored, domain="com.microsoft", expected=lambda *_: wanted)


def test_integer_ops_compile_whole_and_pickle(tmp_path):
    model = quantized(tmp_path, parse(NETWORK, **WEIGHTS), quantization.quantize_dynamic)
    module, x = pickle.loads(pickle.dumps(bridge.to_torch(model))), normal(3, 3, 8, 8)
    compiled = torch.compile(module, backend="eager", fullgraph=True)
    assert_same(outputs_of(compiled, torch.from_numpy(x)), run_onnx(model, x))
