"""Full-integer models give the very integers of LiteRT's reference kernels.

A sample is compiled by default. BRIDGE_ALL_CASES=1 compiles every case, and tries more seeds.
"""

import itertools
import pickle

import numpy as np
import pytest
import torch
from ai_edge_litert import schema_py_generated as schema

import bridge
from bridge._runtime.recurrent_ops import lstm
from tests.helpers import ALL_CASES, assert_same, count_calls, exported_onnx, outputs_of, run_onnx
from tests.tflite.integer_ops import OPS, Model, built
from tests.tflite.lstms import CELLS, INPUTS, Variant, integer_lstm
from tests.tflite.models import (
    FloatTwin,
    LiteRT,
    Ref,
    assert_within_steps,
    dequantised,
    new_model,
    normal,
    op_counts,
    options,
    unpacked,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
CASES = [(name, dtype) for name, (dtypes, _) in OPS.items() for dtype in dtypes]
COMPILED = {(name, "int8") for name in ("CONV_2D", "DEPTHWISE_CONV_2D", "ADD", "SOFTMAX", "MEAN", "SVDF")}
COMPILED |= {("FULLY_CONNECTED", "int16"), ("AVERAGE_POOL_2D", "uint8"), ("TANH", "int16")}


def check_exact(content, calls, compiles=False, **export):
    """Eager, compiled, and in the file that the module exports to."""
    module, source = bridge.to_torch(content), LiteRT(content, reference=True)
    exported = bridge.to_tflite(module, calls[0], **export)
    runs = [LiteRT(exported, reference=True)]
    compiled = [bridge.compile(bridge.to_torch(content))] if compiles else []
    for runner in [module, *compiled]:
        runs.append(lambda *inputs, runner=runner: outputs_of(runner, *inputs))
    for inputs in calls:
        expected = source(*inputs)
        for run in runs:
            assert_same(run(*inputs), expected, atol=0, rtol=0)
    assert "all in torch" not in str(compiled)
    floats = [
        sum(x.type == schema.TensorType.FLOAT32 for x in unpacked(file).subgraphs[0].tensors)
        for file in (exported, content)
    ]
    assert floats[0] <= floats[1]
    return module, exported


@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_op(name, dtype):
    first = CASES.index((name, dtype))
    for seed in range(first, first + (12 if ALL_CASES else 1)):
        content, inputs = built(name, dtype, seed)
        _, exported = check_exact(content, [inputs] * 2, ALL_CASES or (name, dtype) in COMPILED)
        for ports in ("get_input_details", "get_output_details"):
            ours, theirs = (getattr(LiteRT(file).interpreter, ports)() for file in (exported, content))
            if name not in ("MAXIMUM", "CONCATENATION"):  # which take their inputs to be on one grid
                assert [x["quantization"] for x in ours] == [x["quantization"] for x in theirs]


@pytest.mark.parametrize("name", [name for name, dtype in CASES if dtype == "int8" and name != "NEG"])
def test_onnx_has_the_float_op_between_roundings(name):
    content, inputs = built(name, "int8", 1)
    got = run_onnx(exported_onnx(bridge.to_torch(content)), *inputs)[:1]
    expected = LiteRT(content, reference=True)(*inputs)
    if name == "comparison":  # the kernel compares 8 bits below the point
        assert (got[0] != expected[0]).mean() < 0.02
    elif name == "float ends":
        assert_same(got, expected, atol=0.07)  # a step of each grid
    else:
        assert_within_steps(got, expected, 3 if name == "REDUCE_PROD" else 1)


def test_a_pool_of_int16_keeps_an_activation_that_litert_has_only_fused():
    first = CASES.index(("MAX_POOL_2D", "int16"))
    files = (built("MAX_POOL_2D", "int16", seed) for seed in range(first, first + 12))
    assert sum(op_counts(check_exact(content, [inputs])[1])["MINIMUM"] for content, inputs in files)


def test_an_op_that_litert_lacks_is_neither_written_nor_run():
    content, _ = built("SQUARED_DIFFERENCE", "int16", 0)
    module = bridge.to_torch(content)
    for attempt in (lambda: bridge.to_tflite(module), lambda: bridge.verify(content, module)):
        with pytest.raises(bridge.BridgeError, match="no SQUARED_DIFFERENCE of int16"):
            attempt()


def test_a_small_quotient_is_right_where_litert_overruns_its_shift():
    m = Model("int8", 0)
    y = m.op("DIV", [m.input((1, 2), scale=0.03), m.input((1, 2), scale=0.04)], options("Div"), scale=0.4)
    content, inputs = m.graph.returns(y).pack(), (np.int8([[-3, 3]]), np.int8([[65, 127]]))
    assert LiteRT(content, reference=True)(*inputs)[0].tolist() == [[-128, 127]]
    assert outputs_of(bridge.to_torch(content), *inputs)[0].tolist() == [[0, 0]]


def network(batch=None):
    """With float ends."""
    m = Model("int8", 3)
    m.last = m.grid(4)
    x = m.op("QUANTIZE", [m.graph.input(shape=(batch, 5, 5, 3))], **m.last)
    y = m.op("CONV_2D", [x, *m.weights((3, 3, 3, 3), 0)], options("Conv2D", strideH=1, strideW=1), reach=20)
    y = m.op("TANH", [m.op("ADD", [y, x], options("Add"), reach=20)], **m.unit(signed=True))
    y = m.op("MEAN", [y, np.int32([1, 2])], options("Reducer"), reach=2)
    return m.graph.returns(m.graph.op("DEQUANTIZE", [y])).pack()


def test_gradients_are_those_of_the_float_model():
    x = torch.from_numpy(normal(4, 5, 5, 3) / 2).requires_grad_()
    module = bridge.to_torch(network())
    weights = dict(module.named_buffers())
    (filters,), (scale,), (bias,) = (
        [x for name, x in weights.items() if test(name, x) and not name.startswith("_")]
        for test in (
            lambda _, x: x.dtype == torch.int8,
            lambda name, _: name.endswith("_scale"),
            lambda _, x: x.shape == (3,),
        )
    )
    image = x.permute(0, 3, 1, 2)
    plain = (torch.nn.functional.conv2d(image, filters * scale, bias, padding=1) + image).tanh().mean([2, 3])
    got, expected = (torch.autograd.grad(y.sum(), x)[0] for y in (module(x), plain))
    assert (got - expected).norm() < 0.1 * expected.norm()


def test_transforms_get_the_same_slopes():
    module, x = bridge.to_torch(network()), torch.from_numpy(normal(2, 5, 5, 3))
    (expected,) = torch.autograd.grad(module(leaf := x.clone().requires_grad_()).sum(), leaf)
    by_row = torch.vmap(torch.func.grad(lambda row: module(row[None]).sum()))
    torch.testing.assert_close(by_row(x), expected)
    tangent = torch.func.jvp(module, (x,), (torch.ones_like(x),))[1]
    torch.testing.assert_close(tangent.sum(), expected.sum())


def test_no_gradient_passes_a_saturated_result():
    m = Model("int8", 0)
    x = m.op("QUANTIZE", [m.graph.input(shape=(3,))], scale=0.1)
    y = m.graph.op("DEQUANTIZE", [m.op("ADD", [x, x], options("Add"), scale=0.1)])
    module, x = bridge.to_torch(m.graph.returns(y).pack()), torch.tensor([-9.0, 1, 9], requires_grad=True)
    assert torch.autograd.grad(module(x).sum(), x)[0].tolist() == [0, 2, 0]


def test_a_module_keeps_its_integers_however_it_is_run():
    x = normal(3, 5, 5, 3)
    expected, module = LiteRT(network(), reference=True)(x), bridge.to_torch(network())
    runners = [pickle.loads(pickle.dumps(module)), bridge.to_torch(network(batch=1), shapes={"t0": x.shape})]
    runners.append(torch.compile(module, fullgraph=True, backend="aot_eager"))
    for runner in runners:
        assert_same(outputs_of(runner, torch.from_numpy(x)), expected, atol=0, rtol=0)
    with torch.autocast("cpu"):
        assert_same(outputs_of(module, x), expected, atol=0, rtol=0)
    if ALL_CASES:
        traced = bridge.to_tflite(torch.nn.Sequential(module), torch.from_numpy(x))
        assert_same(LiteRT(traced, reference=True)(x), expected, atol=0, rtol=0)


def sequences(*shape, count=3, dtype=np.int8):
    limits = np.iinfo(dtype)
    floats = [normal(*shape, seed=call) * limits.max / 2.5 for call in range(count)]
    return [[x.clip(limits.min, limits.max).astype(dtype)] for x in floats]


@pytest.mark.parametrize("seed", range(16))
def test_lstm(seed):
    variant = Variant(*list(itertools.product([False, True], repeat=4))[seed])
    fields = {
        "timeMajor": seed % 3 == 0,
        "cellClip": [0, 1.5, 10][seed % 4 % 3],
        "projClip": 0.7 * (seed > 9),
    }
    content = integer_lstm(variant, 2.0 ** (seed % 7 - 15), seed + 1, fields=fields)
    calls = sequences(*([12, 2] if fields["timeMajor"] else [2, 12]), INPUTS)
    module, exported = check_exact(
        content, calls, ALL_CASES or seed == 15, dynamic_shapes={} if seed % 2 else None
    )
    assert count_calls(module, lstm) == op_counts(exported)["UNIDIRECTIONAL_SEQUENCE_LSTM"] == 1


@pytest.mark.parametrize(("bits", "clip"), [(-15, 0.3), (-12, 0), (-9, 1.5)])
@pytest.mark.parametrize("cifg", [False, True])
def test_the_kernel_of_the_plain_lstm(cifg, bits, clip):
    content = integer_lstm(Variant(cifg), 2.0**bits, -bits, fields={"cellClip": clip})
    module, source = bridge.to_torch(content), LiteRT(content, reference=True)
    for inputs in sequences(2, 40, INPUTS):
        assert_same(outputs_of(module, *inputs), source(*inputs), atol=0, rtol=0)


@pytest.mark.parametrize("cifg", [False, True])
def test_lstm_of_8_bit_sums(cifg):
    content = integer_lstm(Variant(cifg, cifg, True, True), 2.0**-15, 1, "8x8_8", {"cellClip": 0.5 + cifg})
    module, _ = check_exact(content, calls := sequences(2, INPUTS, count=12), ALL_CASES)
    assert count_calls(module, lstm) == 1
    bridge.reset_state(module)
    assert_within_steps(run_onnx(exported_onnx(module), *calls[0])[:1], LiteRT(content)(*calls[0]), 2)


def test_lstm_state_with_a_grid_of_its_own():
    # TFLiteConverter writes such files, and the kernel feeds h back on the wrong grid.
    content, calls = integer_lstm(Variant(), scale=1 / 100, zero=20), sequences(2, 3, INPUTS)
    module, _ = check_exact(content, calls)
    assert_within_steps(run_onnx(exported_onnx(module), *calls[0])[:1], LiteRT(content)(*calls[0]), 2)


def test_lstm_follows_its_stored_scales():
    module, (x,) = bridge.to_torch(integer_lstm(Variant()), state="reset"), sequences(2, 3, INPUTS)[0]
    halved = {key: x / 2 if key.endswith("_scale") else x for key, x in module.state_dict().items()}
    before = outputs_of(module, x)
    module.load_state_dict(halved)
    assert (outputs_of(module, x)[0] != before[0]).any()
    assert_same(outputs_of(module, x), LiteRT(bridge.to_tflite(module), reference=True)(x))


def test_lstm_without_kept_state():
    content, (x,) = integer_lstm(Variant()), sequences(2, 3, INPUTS)[0]
    run = LiteRT(bridge.to_tflite(bridge.to_torch(content, state="reset")), xnnpack=True)
    assert_same([*run(x), *run(x)], LiteRT(content)(x) * 2)


@pytest.mark.parametrize("xnnpack", [False, True])
def test_lstm_with_explicit_state(xnnpack):
    content = integer_lstm(Variant())
    exported = bridge.to_tflite(bridge.to_torch(content, state="explicit"))
    assert not {"QUANTIZE", "DEQUANTIZE"} & set(op_counts(exported))
    source, run = LiteRT(content), LiteRT(exported, xnnpack)
    state = [np.full((2, CELLS), -2, np.int8), np.zeros((2, CELLS), np.int16)]
    for (x,) in sequences(2, 3, INPUTS):
        y, *state = run(x, *state)
        assert_same([y], source(x))


def test_lstm_with_a_cell_finer_than_the_kernel_takes():
    content = integer_lstm(Variant(), 2.0**-16, fields={"cellClip": 0.5})
    x = (normal(2, 3, INPUTS) * 5).astype(np.int8)
    with pytest.warns(UserWarning, match="computes in float.*skips the tanh"):
        expected, module = FloatTwin(content)(x), bridge.to_torch(content)
    assert np.abs(np.int64(LiteRT(content)(x)) - np.int64(expected)).max() > 10
    with bridge.use_backend("reference"):
        assert_within_steps(outputs_of(module, x), expected, 1)
    exported = bridge.to_tflite(module, [x], dynamic_shapes={})
    assert "DEQUANTIZE" not in op_counts(exported)
    assert_within_steps(LiteRT(exported)(x), expected, 2)


def test_the_basic_lstm_of_uint8_says_that_it_is_not_exact():
    m, unit, cell = Model("uint8", 0), {"scale": 2**-7, "zero": 128}, {"scale": 2**-11, "zero": 0}
    c = m.graph.input("int16", (2, 4), **cell)
    x, h = (m.input((2, size), **unit) for size in (3, 4))
    results = [m.graph.tensor(dtype, **grid) for dtype, grid in [("uint8", unit), ("int16", cell)] * 2]
    m.graph.op("LSTM", [x, h, *m.weights((16, 7), 0), c], options("LSTM", kernelType=1), results)
    content, inputs = m.graph.returns(results[0]).pack(), [np.int16(normal(2, 4) * 2000), *m.inputs]
    with pytest.warns(UserWarning, match="computes in float.*basic kernel"):
        module = bridge.to_torch(content)
    assert_within_steps(outputs_of(module, *inputs)[:1], LiteRT(content)(*inputs), 1)


@pytest.mark.parametrize("variant", [Variant(peephole=True), Variant(True, False, True, True)])
def test_lstm_gradients_are_those_of_the_float_cell(variant):
    model = unpacked(integer_lstm(variant))
    plain = bridge.to_torch(dequantised(integer_lstm(variant)))
    (graph := new_model()).model, graph.packed = model, model.subgraphs[0]
    inner, (operator,) = (graph.packed.inputs[0], graph.packed.outputs[0]), graph.packed.operators
    graph.packed.inputs, graph.packed.operators = [], []
    graph.op("QUANTIZE", [graph.input(shape=(2, None, INPUTS))], out=Ref(inner[0]))
    graph.packed.operators.append(operator)
    module = bridge.to_torch(graph.returns(graph.op("DEQUANTIZE", [Ref(inner[1])])).pack())
    x = torch.from_numpy(normal(2, 6, INPUTS)).requires_grad_()
    with bridge.use_backend("reference"):
        got, expected = (torch.autograd.grad(runner(x).sum(), x)[0] for runner in (module, plain))
    assert (got - expected).norm() < 0.1 * expected.norm()


def test_lstm_of_int16_is_that_of_tflite_micro():
    micro = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
    (graph := new_model()).model = model = unpacked(integer_lstm(Variant(), seed=1, form="16x8"))
    main, (x,) = model.subgraphs[0], sequences(2, 30, INPUTS, dtype=np.int16)[0]
    main.tensors[main.inputs[0]].shape, main.tensors[main.inputs[0]].shapeSignature = x.shape, None
    main.tensors[main.outputs[0]].shape = [2, 30, CELLS]
    module, results = bridge.to_torch(graph.pack()), []
    for content in graph.pack(), bridge.to_tflite(module, runtime="micro"):
        (interpreter := micro.Interpreter.from_bytes(content, arena_size=1 << 20)).set_input(x, 0)
        interpreter.invoke()
        results.append(interpreter.get_output(0))
    assert_same([*outputs_of(module, x), results[1]], [results[0]] * 2)
    with pytest.raises(bridge.BridgeError, match="runtime='micro'"):
        bridge.to_tflite(module)


def test_a_float_island_stays_float():
    m = Model("int8", 0)
    x = m.graph.op("DEQUANTIZE", [m.every()])
    _, exported = check_exact(
        m.graph.returns(m.op("QUANTIZE", [m.graph.op("SQUARE", [x])])).pack(), [m.inputs]
    )
    assert op_counts(exported)["DEQUANTIZE"] == 1
