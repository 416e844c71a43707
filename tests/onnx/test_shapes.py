"""Shapes from partial knowledge, and shape arithmetic that must stay out of tensors."""

import numpy as np
import pytest
import torch

import bridge
from bridge._builder.programs.lift import to_program
from tests.helpers import count_calls
from tests.onnx_models import check_model, normal, parse


def inferred(inputs, nodes, **stored):
    (output,) = to_program(bridge.to_torch(parse(f"g ({inputs}) => (y) {{ {nodes} }}", **stored))).outputs
    return None if output.dims is None else [dim if isinstance(dim, int) else None for dim in output.dims]


@pytest.mark.parametrize(
    ("inputs", "nodes", "dims"),
    [
        ("float[n, 3] a, float[2, m] b", "y = Concat<axis = 0>(a, b)", [None, 3]),
        ("float[n, 3] a, float[2, 4] b", "y = Concat<axis = 1>(a, b)", [2, 7]),
        ("float[] a, float[2, 4] b", "y = Concat<axis = 1>(a, b)", [2, None]),
        ("float[] a, float[] b", "y = Concat<axis = 1>(a, b)", None),
        ("bool[n, 1] c, float[5] a, float[1, m] b", "y = Where(c, a, b)", [None, 5]),
        ("bool[1, 1] c, float[n] a, float[1] b", "y = Where(c, a, b)", [1, None]),
        ("bool[] c, float[5] a, float[5] b", "y = Where(c, a, b)", None),
        ("float[n, 1] a, float[4, m] b", "y = Pow(a, b)", [4, None]),
        ("float[] a, float[4] b", "y = Pow(a, b)", None),
        (
            "float[n, 3] a, float[2, m] b",
            "p = Unsqueeze(a, one) q = Unsqueeze(b, one) y = Concat<axis = 1>(p, q)",
            [2, 2, 3],
        ),
        ("float[n, t, 4, 2] a", "y = Reshape(a, keep_two)", [None, None, 8]),
        ("float[n, 6] a, int64[1] k", "s = Concat<axis = 0>(k, one) y = Reshape(a, s)", [None, 1]),
    ],
)
def test_what_can_be_known_is_kept_and_nothing_is_guessed(inputs, nodes, dims):
    assert inferred(inputs, nodes, one=[1], keep_two=[0, 0, -1]) == dims


def test_two_dynamic_sizes_with_one_name_may_still_differ():
    model = parse("g (float[n] a, float[n] b) => (int64[1] y) { s = Add(a, b) y = Shape(s) }")
    check_model(model, [normal(1), normal(4)], [normal(4), normal(1)])


def test_declared_shapes_of_other_tensors_are_only_hints():
    model = parse(
        "g (float[n, 3] x) => (float[1, 1] y) <float[7] r> { r = Relu(x) y = Flatten<axis = 0>(r) }"
    )
    check_model(model, [normal(2, 3)], expected=lambda _, x: [np.maximum(x, 0).reshape(1, -1)])


def test_a_shape_chain_becomes_arithmetic_on_sizes():
    text = """g (float[n, t, 4] x) => (float[a, b] y) {
        shape = Shape(x)
        floats = Cast<to = 1>(shape)
        front = Gather(floats, first_two)
        rows = ReduceProd(front)
        whole = Cast<to = 7>(rows)
        half = Div(whole, two)
        target = Concat<axis = 0>(half, rest)
        y = Reshape(x, target) }"""
    module = check_model(
        parse(text, first_two=[0, 1], two=[2], rest=[-1]), [normal(2, 3, 4)], [normal(5, 4, 4)]
    )
    assert count_calls(module, torch.reshape) == 1
    assert count_calls(module, torch.full) == count_calls(module, torch.cat) == 0


def test_an_unknown_rank_asks_for_shapes():
    model = parse("g (float[] x) => (y) { r = Relu(x) y = Transpose(r) }")
    with pytest.raises(bridge.BridgeError, match=r"Transpose at 'y'.*shapes="):
        bridge.to_torch(model)
    check_model(model, [normal(2, 3)], shapes={"x": (None, 3)})


def test_a_huge_fill_is_not_allocated_at_conversion():
    nodes = "fill = ConstantOfShape(size) more = Cos(fill) y = Add(more, x)"
    assert inferred("float x", nodes, size=[2**18, 2**18]) == [2**18, 2**18]
