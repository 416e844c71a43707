"""Converted modules under torch.compile and torch.export, against onnxruntime or a recurrence by hand."""

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.export import Dim

import bridge
from bridge._builder import Constant, F, Kind, T
from bridge._builder.programs.emit import to_module
from tests.helpers import ALL_CASES, assert_same, outputs_of, run_onnx
from tests.onnx_models import normal, parse
from tests.programs import program_of, running_sum

WEIGHTS = {"w": normal(2, 20, 3) * 0.4, "r": normal(2, 20, 5) * 0.4, "m": normal(3, 3) * 0.5}
MODELS = {
    "lstm": """all, h = LSTM<direction = "bidirectional", hidden_size = 5>(x, w, r)
        t = Transpose<perm = [0, 2, 1, 3]>(all) y = Reshape(t, merged)""",
    "if": """total = ReduceSum<keepdims = 0>(x) c = Greater(total, zero)
        y = If(c) <then_branch = a () => (t) { t = MatMul(x, m) },
                   else_branch = b () => (e) { e = Identity(x) }>""",
    "scan": """start = ReduceMean<keepdims = 0>(x, first)
        last, y = Scan<num_scan_inputs = 1, body = b (h, row) => (next, out) {
            mixed = MatMul(h, m) sum = Add(mixed, row) next = Tanh(sum) out = Identity(next) }>(start, x)""",
    "scan from a constant, with integers": """shape = Shape<start = 1>(x) start = ConstantOfShape(shape)
        n, last, all, signs = Scan<num_scan_inputs = 1, body = b (k, h, row) => (more, next, out, sign) {
            more = Sub(k, step) times = CastLike(more, row) mixed = MatMul(h, m) scaled = Mul(row, times)
            sum = Add(mixed, scaled) next = Tanh(sum) out = Identity(next) sign = Less(next, zero)
        }>(index, start, x)
        y = Where(signs, all, last)""",
    "counted loop": """shape = Shape(x) count = Gather(shape, index)
        y = Loop(count, "", x) <body = b (int64 i, bool go, h) => (bool on, next) {
            on = Identity(go) row = Gather(x, i) mixed = MatMul(h, m) next = Add(mixed, row) }>""",
    "while": """y = Loop("", yes, x) <body = b (int64 i, bool go, h) => (bool on, next) {
            mixed = MatMul(h, m) small = Tanh(mixed) next = Mul(small, half)
            size = ReduceL1<keepdims = 0>(next) on = Greater(size, half) }>""",
}
STORED = {
    "merged": [0, 0, -1],
    "zero": np.float32(0),
    "half": np.float32(0.5),
    "first": [0],
    "index": 0,
    "step": 1,
    "yes": True,
}
INPUTS = [normal(4, 2, 3), -normal(4, 2, 3), normal(7, 5, 3), normal(6, 9, 3)]


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


def model_of(name):
    return parse(f"g (float[t, n, 3] x) => (y) {{ {MODELS[name]} }}", **WEIGHTS, **STORED)


@pytest.mark.parametrize("name", MODELS)
def test_one_full_graph_serves_every_batch_and_length(name):
    model, counter = model_of(name), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(bridge.to_torch(model), backend=counter, fullgraph=True, dynamic=True)
    for x in INPUTS:
        assert_same(outputs_of(compiled, torch.from_numpy(x)), run_onnx(model, x))
    assert counter.frame_count == 1


@pytest.mark.parametrize("name", MODELS)
def test_torch_export_keeps_sizes_dynamic(name):
    model = model_of(name)
    shapes = [{0: Dim.DYNAMIC, 1: Dim.DYNAMIC}]
    with torch.no_grad():
        exported = torch.export.export(
            bridge.to_torch(model), (torch.from_numpy(INPUTS[0]),), dynamic_shapes=shapes
        )
    for x in INPUTS:
        assert_same(outputs_of(exported.module(), torch.from_numpy(x)), run_onnx(model, x))


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.sampled
def test_compiled_gradients_match_finite_differences(name):
    module = bridge.to_torch(model_of(name)).double()
    compiled = torch.compile(module, backend="aot_eager", fullgraph=name != "while")
    x = torch.from_numpy(INPUTS[0]).double().abs().requires_grad_()
    tensors = [x, *module.parameters()]
    gradients = torch.autograd.grad(compiled(x).square().sum(), tensors)
    for tensor, gradient in zip(tensors, gradients, strict=True):
        step, losses = torch.randn_like(tensor) * 1e-6, []
        for sign in (1, -2):
            tensor.data.add_(step, alpha=sign)
            losses.append(module(x).square().sum().item())
        tensor.data.add_(step)
        assert (gradient * step).sum().item() == pytest.approx((losses[0] - losses[1]) / 2, rel=1e-4)


def test_a_while_that_needs_gradients_is_refused_as_a_full_graph():
    compiled = torch.compile(bridge.to_torch(model_of("while")), backend="aot_eager", fullgraph=True)
    with pytest.raises(Exception, match="cannot be differentiated in a full graph"):
        compiled(torch.from_numpy(INPUTS[0]))


def test_a_loop_that_slices_at_its_counter_runs_as_python():
    text = """g (float[n, 3] x) => (y) {
        y = Loop(count, "", start) <body = b (int64 i, bool go, h) => (bool on, next) {
        on = Identity(go) first = Unsqueeze(i, axes) end = Add(first, two) window = Slice(x, first, end)
        sum = ReduceSum<keepdims = 0>(window, axes) next = Add(h, sum) }> }"""
    model, x = parse(text, count=3, start=normal(3), axes=[0], two=[2]), normal(6, 3)
    module, tensor = bridge.to_torch(model), torch.from_numpy(x)
    with pytest.raises(Exception, match="takes sizes from the values"):
        torch.compile(module, backend="aot_eager", fullgraph=True)(tensor)
    assert_same(outputs_of(torch.compile(module, backend="aot_eager"), x), run_onnx(model, x))


def test_inductor_with_an_lstm_control_flow_and_kept_state():
    models = [model_of(name) for name in ("if", "scan", "lstm")]
    whole = torch.nn.Sequential(*map(bridge.to_torch, models), torch.nn.Flatten(0, 1), running_sum([8, 10]))
    compiled, total = torch.compile(whole, fullgraph=True), 0
    for x in INPUTS[:2]:
        y = x
        for model in models:
            (y,) = run_onnx(model, y)
        total += y.reshape(8, 10)
        assert_same(outputs_of(compiled, torch.from_numpy(x)), [total])


def test_kept_state_compiles_exports_and_resets():
    x = torch.randn(2, 3)
    exported = torch.export.export(running_sum([2, 3]), (x,)).module()
    compiled = torch.compile(running_sum([None, 3]), backend="aot_eager", fullgraph=True)
    for module in (exported, compiled):
        torch.testing.assert_close([module(x) for _ in range(3)], [x, 2 * x, 3 * x])
    bridge.reset_state(compiled)
    torch.testing.assert_close(compiled(x[:1]), x[:1])


def test_kept_state_streams_under_inductors_freezing():
    backend = "inductor" if ALL_CASES else "aot_eager"
    compiled = torch.compile(running_sum([None, 3]), backend=backend, fullgraph=True)
    with torch.no_grad(), torch._inductor.config.patch(freezing=True):
        for stream in range(3):
            bridge.reset_state(compiled)
            frames = torch.randn(3, 2, 3)
            with torch.compiler.set_stance("fail_on_recompile" if stream else "default"):
                totals = [compiled(x) for x in frames]
            torch.testing.assert_close(torch.stack(totals), frames.cumsum(0))


def test_bridges_lstm_layer_compiles_whole_for_any_length():
    theirs = torch.nn.LSTM(3, 5, num_layers=2)
    ours = bridge.nn.LSTM(3, 5, num_layers=2)
    ours.load_state_dict(theirs.state_dict())
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True, dynamic=True)
    for i, x in enumerate(map(torch.from_numpy, INPUTS)):
        with torch.compiler.set_stance("fail_on_recompile" if i else "default"):
            results = [layer(x)[0] for layer in (compiled, theirs)]
        gradients = [
            torch.autograd.grad(y.sum(), list(m.parameters()))
            for y, m in zip(results, (ours, theirs), strict=True)
        ]
        torch.testing.assert_close(
            (results[0], gradients[0]), (results[1], gradients[1]), atol=1e-4, rtol=1e-4
        )


def test_a_batch_norm_between_transposes_compiles():
    def model(x):
        ones = [Constant(torch.ones(3), name, Kind.STORED) for name in "abcd"]
        normed = F.batch_norm(T.permute(x, [0, 2, 1]), *ones, eps=3.0)
        return T.reshape(T.permute(normed, [0, 2, 1]), [-1, 3])

    compiled = torch.compile(to_module(program_of(model, x=[4, 2, 3])), backend="aot_eager", fullgraph=True)
    assert_same(outputs_of(compiled, torch.from_numpy(INPUTS[0])), [(INPUTS[0].reshape(8, 3) + 1) / 2])
