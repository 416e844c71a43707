"""An input with a default and a matching `_next` output is state, as `to_onnx` writes it."""

import numpy as np
import pytest

import bridge
from tests.helpers import assert_same, exported_onnx, outputs_of
from tests.onnx_models import normal, parse

FIXED = """g (float[2, 3] x, float[2, 3] total) => (float[2, 3] y, float[2, 3] total_next) {
    total_next = Add(total, x)
    y = Neg(total_next) }"""
BATCHED = """g (float[n, 3] x, float[m, 3] total) => (float[n, 3] y, float[n, 3] total_next) {
    shape = Shape(x)
    rows = Expand(total, shape)
    total_next = Add(rows, x)
    y = Neg(total_next) }"""


@pytest.mark.parametrize(
    ("text", "initial"), [(FIXED, normal(2, 3, seed=1)), (BATCHED, normal(1, 3))], ids=["fixed", "batched"]
)
def test_state_is_kept_through_any_number_of_round_trips(text, initial):
    model, x = parse(text, total=initial), normal(2, 3)
    for _ in range(3):
        module = bridge.to_torch(model)
        assert_same([*outputs_of(module, x), *outputs_of(module, x)], [-initial - x, -initial - 2 * x])
        assert not module.state_dict()
        assert_same(outputs_of(bridge.to_torch(model, state="explicit"), x, x), [-2 * x, 2 * x])
        model = exported_onnx(module)


def test_naming_the_tensors_makes_them_ordinary():
    model, x = parse(FIXED, total=np.ones((2, 3), np.float32)), normal(2, 3)
    assert_same(outputs_of(bridge.to_torch(model, inputs=["x", "total"]), x, x), [-2 * x, 2 * x])
    module = bridge.to_torch(model, outputs=["total_next"])
    assert_same([*outputs_of(module, x), *outputs_of(module, x)], [x + 1] * 2)
