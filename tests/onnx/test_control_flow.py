import numpy as np
import onnx
import pytest
import torch

import bridge
from tests.helpers import assert_same, exported_onnx, outputs_of, run_onnx
from tests.onnx_models import check_model, normal, parse

IF = """g (float[n, 3] x, bool c) => (float[n, 3] y) {
    doubled = Add(x, x)
    y = If(c) <then_branch = a () => (float[n, 3] t) { t = MatMul(doubled, w) },
               else_branch = b () => (float[n, 3] e) {
        e = If(c) <then_branch = p () => (float[n, 3] u) { u = Neg(x) },
                   else_branch = q () => (float[n, 3] v) { v = Mul(doubled, w0) }> }>
}"""
COUNTED = """g (float[n, 3] x, int64 count) => (float[n, 3] last, float[m, n, 3] all) {
    last, all = Loop(count, "", x) <body = b (int64 i, bool go, float[n, 3] h)
                                     => (bool on, float[n, 3] next, float[n, 3] out) {
        on = Identity(go)
        step = Cast<to = 1>(i)
        mixed = MatMul(h, w)
        next = Tanh(mixed)
        out = Add(next, step) }>
}"""
UNTIL = """g (float[3] x, int64 most) => (float[3] last, float[m] sums) {
    yes = Constant<value = bool {1}>()
    last, sums = Loop(most, yes, x) <body = b (int64 i, bool go, float[3] h)
                                     => (bool on, float[3] next, float sum) {
        next = Add(h, h)
        sum = ReduceL1<keepdims = 0>(next)
        limit = Constant<value = float {50}>()
        on = Less(sum, limit) }>
}"""
GROWING = """g (float[1] x, int64 count) => (float[m] last) {
    last = Loop(count, "", x) <body = b (int64 i, bool go, float[k] h) => (bool on, float[j] next) {
        on = Identity(go)
        size = Size(h)
        extra = Cast<to = 1>(size)
        more = Add(x, extra)
        next = Concat<axis = 0>(h, more) }>
}"""
SCAN = """g (float[n, t, 3] x, float[n, 3] h0) => (float[n, 3] last, float[n, 3, t] all) {
    last, all = Scan<num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
        scan_output_axes = [-1],
        body = b (float[n, 3] h, float[n, 3] row) => (float[n, 3] next, float[n, 3] out) {
            mixed = MatMul(h, w)
            next = Add(mixed, row)
            out = Relu(next) }>(h0, x)
}"""
# PyTorch's spelling of x.squeeze(2), then an op that takes only the squeezed rank.
SQUEEZE = """g (float[n, 3, k] x) => (float[n, 3] y) {
    shape = Shape(x)
    two = Constant<value = int64[1] {2}>()
    one = Constant<value = int64[1] {1}>()
    size = Gather(shape, two)
    is_one = Equal(size, one)
    s = If(is_one) <then_branch = a () => (float t) { t = Squeeze(x, two) },
                    else_branch = b () => (float e) { e = Identity(x) }>
    y = REST
}"""
W = {"w": normal(3, 3) * 0.5}


def test_if_captures_outer_values_and_weights_at_any_depth():
    calls = [[normal(n, 3), np.array(c)] for n, c in ((2, True), (4, False))]
    module = check_model(parse(IF, **W, w0=normal(3)), *calls)
    assert sorted(dict(module.named_parameters())) == ["w", "w0"]


def test_a_known_condition_drops_the_other_branch_whatever_it_holds():
    text = IF.replace("float[n, 3] x, bool c", "float[n, 3] x").replace("Neg(x)", "acme.Frob(x)")
    module = bridge.to_torch(parse(text, **W, w0=normal(3), c=True))
    assert_same(outputs_of(module, normal(2, 3)), [2 * normal(2, 3) @ W["w"]])


def test_counted_loop():
    check_model(parse(COUNTED, **W), [normal(2, 3), np.array(4)], [normal(1, 3), np.array(1)])


def test_a_loop_of_no_steps_returns_its_input_and_an_empty_stack():
    module = bridge.to_torch(parse(COUNTED, **W))
    assert_same(outputs_of(module, normal(2, 3), 0), [normal(2, 3), np.zeros((0, 2, 3), np.float32)])


def test_a_loop_stops_at_its_condition_or_its_count():
    check_model(parse(UNTIL), *([normal(3), np.array(most)] for most in (100, 2, 0)))


def test_a_carried_value_may_change_its_shape():
    check_model(parse(GROWING), [normal(1), np.array(3)], [normal(1), np.array(0)])


def test_scan_with_axes_and_directions():
    check_model(parse(SCAN, **W), [normal(2, 4, 3), normal(2, 3)], [normal(1, 7, 3), normal(1, 3)])


def test_scan_of_opset_8_has_a_batch_axis():
    text = """g (float[n, 2] h0, float[n, t, 2] x) => (float[n, 2] last, float[n, t, 2] all) {
        last, all = Scan<num_scan_inputs = 1, directions = [1],
            body = b (float[2] h, float[2] row) => (float[2] next, float[2] out) {
                next = Add(h, row)
                out = Neg(next) }>("", h0, x) }"""
    check_model(parse(text, opset=8), [normal(3, 2), normal(3, 4, 2)])


def test_branches_of_different_rank_each_take_the_rest_of_the_graph():
    model = parse(SQUEEZE.replace("REST", "Flatten<axis = -1>(s)").replace("float[n, 3] y", "float[a, b] y"))
    check_model(model, [normal(2, 3, 1)], [normal(2, 3, 4)])


def test_a_branch_that_cannot_run_becomes_an_assertion_which_survives_export():
    model = parse(
        SQUEEZE.replace("REST", "Transpose<perm = [1, 0]>(s)").replace("float[n, 3] y", "float[3, n] y")
    )
    module = bridge.to_torch(model)
    exported = exported_onnx(module)
    x = normal(2, 3, 1)
    assert_same([*outputs_of(module, x), *run_onnx(exported, x)], [x[..., 0].T] * 2)
    for converted in (module, bridge.to_torch(exported)):
        with pytest.raises(RuntimeError, match="a branch that cannot run: Transpose at 'y'"):
            converted(normal(2, 3, 4))
    with pytest.raises(Exception, match="out of data bounds"):
        run_onnx(exported, normal(2, 3, 4))


def test_gradients_reach_the_weights_inside_a_loop():
    module = bridge.to_torch(parse(COUNTED, **W)).double()
    x = torch.randn(2, 3, dtype=torch.float64, requires_grad=True)
    weight = module.w.detach().requires_grad_()
    assert torch.autograd.gradcheck(
        lambda x, w: torch.func.functional_call(module, {"w": w}, (x, 3)), (x, weight)
    )


def test_an_output_of_unknown_rank_exports_to_a_valid_file():
    body = "b (int64 i, bool go, v) => (bool on, next) { on = Identity(go) next = Reshape(v, flat) }"
    nodes = f"last = Loop(count, yes, x) <body = {body}> y = Tanh(last)"
    exported = bridge.to_onnx(
        bridge.to_torch(parse(f"g (float[2, 3] x, int64 count) => (y) {{ {nodes} }}", yes=True, flat=[-1]))
    )
    onnx.checker.check_model(exported, full_check=True)
    x = normal(2, 3)
    assert_same(run_onnx(exported, x, np.array(0)), [np.tanh(x)])
    assert_same(run_onnx(exported, x, np.array(1)), [np.tanh(x.ravel())])
