"""What `to_torch` returns: how it is called, what it holds, and how it moves and is stored."""

import copy
import io
import subprocess
import sys

import numpy as np
import pytest
import torch

import bridge
from tests.helpers import assert_same, exported_onnx, outputs_of, run_onnx
from tests.onnx_models import normal, parse

MODEL = """g (float[n, 3] x, int64[n] ids, float gain) => (float[n, 1] y, float[n, 5] logits) {
    rows = Gather(table, ids)
    sum = Add(x, rows)
    normed = BatchNormalization(sum, scale, shift, mean, var)
    shifted = Add(normed, epsilon)
    transposed = Transpose(table)
    logits = MatMul(shifted, transposed)
    product = MatMul(shifted, head)
    biased = Add(product, bias)
    position = Cast<to = 1>(ids)
    column = Unsqueeze(position, one)
    moved = Add(biased, column)
    y = Mul(moved, gain) }"""
STORED = {name: np.abs(normal(3, seed=i)) for i, name in enumerate(["scale", "shift", "mean", "var"])}
STORED |= {
    "table": normal(5, 3),
    "head": normal(3, 1),
    "bias": normal(1),
    "epsilon": np.float32([1e-3]),
    "one": [1],
}
INPUTS = normal(2, 3), np.array([4, 0]), np.array(2, np.float32)


@pytest.fixture
def module():
    return bridge.to_torch(parse(MODEL, **STORED))


@pytest.fixture(scope="module")
def expected():
    return run_onnx(parse(MODEL, **STORED), *INPUTS)


def test_weights_are_parameters_and_tied_ones_stay_tied(module):
    assert isinstance(module, torch.fx.GraphModule) and not module.training
    assert sorted(dict(module.named_parameters())) == ["bias", "head", "scale", "shift", "table"]
    assert sorted(module.state_dict()) == ["bias", "head", "mean", "scale", "shift", "table", "var"]
    again = bridge.to_torch(bridge.to_onnx(module))
    assert sorted(again.state_dict()) == sorted(module.state_dict())


def test_inputs_by_position_or_name_as_tensors_arrays_or_numbers(module, expected):
    x, ids, _ = INPUTS
    with torch.no_grad():
        assert_same(module(torch.from_numpy(x), gain=2, ids=[4, 0]), expected)
        assert_same(module(x[::-1][::-1], ids, 2.0), expected)


@pytest.mark.parametrize(
    ("args", "named", "message"),
    [
        (INPUTS[:2], {}, "'gain' is missing"),
        ((*INPUTS, 1), {}, "got 4 inputs"),
        (INPUTS, {"x": 1}, "'x' was given twice"),
        (INPUTS[:2], {"gian": 1}, "no input 'gian'"),
        ((normal(3), *INPUTS[1:]), {}, r"'x' must be float32\[\?, 3\], not float32\[3\]"),
        ((normal(2, 1), *INPUTS[1:]), {}, r"'x' must be float32\[\?, 3\], not float32\[2, 1\]"),
        ((normal(2, 3, dtype=np.float64), *INPUTS[1:]), {}, "'x' must be float32.*not float64"),
        ((INPUTS[0], [0.5, 1], 1), {}, "'ids' must be int64"),
        ((INPUTS[0], "text", 1), {}, "'ids' must be a tensor"),
    ],
)
def test_a_wrong_input_is_named(module, args, named, message):
    with pytest.raises(bridge.BridgeError, match=message):
        module(*args, **named)


@pytest.mark.parametrize(("dtype", "atol"), [(np.float64, 1e-5), (np.float16, 0.1)])
def test_half_and_double_run_and_export(module, expected, dtype, atol):
    module = module.double() if dtype is np.float64 else module.half()
    inputs = [x.astype(dtype) if x.dtype.kind == "f" else x for x in INPUTS]
    wanted = [x.astype(dtype) for x in expected]
    assert_same(outputs_of(module, *inputs), wanted, atol)
    assert_same(run_onnx(exported_onnx(module), *inputs), wanted, atol)


def test_everything_that_the_graph_makes_follows_its_device():
    text = "g (float[n] x) => (y) { n = Size(x) r = Range(zero, n, one) f = Cast<to = 1>(r) y = Add(x, f) }"
    module = bridge.to_torch(parse(text, zero=0, one=1)).to("meta")
    assert module(normal(4)).device.type == "meta"


def test_changing_an_output_in_place_leaves_the_module_alone():
    module = bridge.to_torch(
        parse("g (float[n] x) => (y, z) { y = Identity(w) s = Shape(x) z = ConstantOfShape(s) }", w=normal(3))
    )
    with torch.no_grad():
        for output in module(normal(2)):
            output += 1
    assert_same(outputs_of(module, normal(2)), [normal(3), np.zeros(2, np.float32)])


def saved_and_loaded(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_copy_is_whole_and_independent(module, expected, duplicate):
    other = duplicate(duplicate(module))
    module.table.data.zero_()
    assert list(other.state_dict()) == list(module.state_dict())
    assert_same(outputs_of(other, *INPUTS), expected)
    assert_same(run_onnx(exported_onnx(other), *INPUTS), expected)


def test_importing_bridge_loads_no_framework_or_compiler():
    heavy = {"tensorflow", "onnx", "onnxruntime", "ai_edge_litert", "numba", "triton"}
    script = f"import sys, bridge; print(*sys.modules.keys() & {heavy!r})"
    assert (
        subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout.strip() == b""
    )


def test_a_weight_that_is_also_used_through_arithmetic_stays_one_parameter():
    text = "g (float[n, 3] x) => (y) { v = Mul(w, two) t = Transpose(v) a = MatMul(x, w) y = MatMul(a, t) }"
    module = bridge.to_torch(parse(text, w=normal(3, 3), two=np.float32(2)))
    (weight,) = module.parameters()
    weight.data.mul_(3)
    assert_same(outputs_of(module, normal(2, 3)), [normal(2, 3) @ normal(3, 3) @ normal(3, 3).T * 18], 1e-3)
