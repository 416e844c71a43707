"""ONNX's own node cases: each passes and survives a round trip, or is listed here with its reason.

A seeded quarter make the round trip by default, and all with BRIDGE_ALL_CASES=1.
"""

import dataclasses
import re
import zlib
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto
from onnx.backend.test.loader import load_model_tests

import bridge
from bridge import onnx_backend
from tests.helpers import ALL_CASES
from tests.onnx import suite
from tests.onnx_models import run_reference

# A pattern for the cases' names, and one for the error that says why each is refused.
REFUSED = {
    r"string|strnorm|regex_full_match|label_encoder": "tensors of type string are not supported",
    r"adagrad|adam|momentum": r"training\.\w+ .* the op is not supported",
    r"image_decoder": "ImageDecoder .* the op is not supported",
    r"tree_ensemble": "TreeEnsemble .* the op is not supported",
    r"training_dropout(?!_zero_ratio)": "in training mode its result is random",
    r"bernoulli_seed": "attribute 'seed' is not supported",
    r"averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": "runtimes disagree",
}
# These expect the rounding errors of NumPy's own arithmetic. They are held to float64 instead.
NOISY = r"dft_inverse(_opset19)?|attention_4d_fp16|attention_4d_causal_fp16(_expanded)?"
# These expect one draw from NumPy's generator.
RANDOM = r"bernoulli(_double)?(_expanded)?"


def in_float64(case):
    """The reference evaluator's results with every float in double precision, rounded once."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    for node in model.graph.node:
        for entry in node.attribute:
            if entry.name == "to" and entry.i in (TensorProto.FLOAT, TensorProto.FLOAT16):
                entry.i = TensorProto.DOUBLE
        if node.op_type in ("Constant", "ConstantOfShape"):
            value = onnx.numpy_helper.to_array(node.attribute[0].t) if node.attribute else np.zeros(1)
            if value.dtype.kind == "f":
                del node.attribute[:]
                wide = onnx.numpy_helper.from_array(value.astype(np.float64))
                node.attribute.append(onnx.helper.make_attribute("value", wide))
    ((inputs, expected),) = case.data_sets
    exact = run_reference(model, *(x.astype(np.float64) if x.dtype.kind == "f" else x for x in inputs))
    return dataclasses.replace(case, data_sets=[(inputs, [exact[0].astype(expected[0].dtype)])])


def check_case(case, patterns_met):
    name = case.name.removeprefix("test_")
    if pattern := next((pattern for pattern in REFUSED if re.search(pattern, name)), None):
        with pytest.raises(bridge.BridgeError, match=REFUSED[pattern]):
            suite.check(case)
    elif re.fullmatch(pattern := RANDOM, name):
        ((inputs, (expected,)),) = case.data_sets
        (drawn,) = onnx_backend.run_model(case.model, inputs)
        assert (drawn.shape, drawn.dtype) == (expected.shape, expected.dtype) and set(drawn.flat) <= {0, 1}
    elif re.fullmatch(pattern := NOISY, name):
        with pytest.raises(AssertionError):
            suite.check(case)
        suite.check(in_float64(case))
    else:
        prepared = suite.check(case)
        if ALL_CASES or zlib.crc32(name.encode()) % 4 == 0:
            suite.check_round_trip(case, prepared)
        return True
    patterns_met.add(pattern)
    return False


def test_node_cases():
    """One test, because generating the cases takes a third as long as running them."""
    passed, failures, patterns_met = [], [], set()
    for case in suite.node_cases():
        try:
            passed += [case] if check_case(case, patterns_met) else []
        except (Exception, pytest.fail.Exception) as error:
            failures.append(f"{case.name}: {type(error).__name__}: {' '.join(str(error).split())[:200]}")
    assert not failures, "\n".join(failures)
    assert patterns_met == {*REFUSED, NOISY, RANDOM}
    assert sum(map(suite.is_core, passed)) >= 1960


SMALL_MODELS = [
    case for case in load_model_tests(kind="simple") if not re.search("strnorm|gradient", case.name)
]


@pytest.mark.parametrize("case", sorted(SMALL_MODELS, key=lambda case: case.name), ids=lambda case: case.name)
def test_small_models(case):
    folder = Path(case.model_dir)
    inputs, expected = (
        [onnx.load_tensor(path) for path in sorted(folder.glob(f"test_data_set_0/{kind}_*.pb"))]
        for kind in ("input", "output")
    )
    suite.check(
        dataclasses.replace(case, model=onnx.load(folder / "model.onnx"), data_sets=[(inputs, expected)])
    )
