"""`torch.compile(backend="bridge")` on a CPU without gradients, against eager mode."""

import copy
import functools
import logging

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._higher_order_ops import scan
from torch.testing import assert_close

import bridge
from bridge._compile import inference
from tests.helpers import assert_same, outputs_of, run_onnx
from tests.programs import running_sum
from tests.test_compile import INPUTS, model_of
from tests.test_compile_backend import Layers, Peephole
from tests.tflite import lstms
from tests.tflite.integer_ops import built
from tests.tflite.models import LiteRT


@pytest.fixture(autouse=True)
def plans(monkeypatch, caplog):
    """Those of the native functions. No graph may reach Inductor."""
    made, function = [], inference.NativeFunction
    monkeypatch.setattr(
        inference, "NativeFunction", lambda plan, cpu: made.append(plan) or function(plan, cpu)
    )
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", lambda *_, **__: pytest.fail(caplog.text))
    caplog.set_level(logging.INFO, "bridge")
    with torch.no_grad():
        yield made


def compiled(model, **options):
    return torch.compile(model, backend="bridge", fullgraph=True, **options)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("model", [Layers, Peephole])
def test_a_changed_weight_shows_at_the_next_call(plans, model):
    model, x = model(), torch.randn(3, 5, 4)
    fast = compiled(model)
    for change in (
        lambda weight: None,
        lambda weight: weight.mul_(-1),
        lambda weight: weight.data.mul_(0.5),
        lambda weight: weight.detach().numpy().fill(0.25),
        lambda weight: setattr(weight, "data", torch.randn_like(weight)),
    ):
        for weight in model.parameters():
            change(weight)
        assert_close(fast(x), model(x), atol=1e-4, rtol=1e-4)
    assert [plan.torch_calls for plan in plans] == [{}]


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_a_torch_layer_does_not_compile_for_each_length(plans, layer):
    model = layer(4, 6, batch_first=True)
    fast = compiled(model)
    for steps in (3, 4, 5, 17, 2, 100):
        x = torch.randn(2, steps, 4)
        with torch.compiler.set_stance("default" if steps in (3, 4) else "fail_on_recompile"):
            assert_close(fast(x), model(x), check_stride=False)
    assert [plan.torch_calls for plan in plans] == [{}, {}]


@pytest.mark.parametrize("name", ["lstm", "if", "scan from a constant, with integers", "while"])
def test_converted_modules_with_control_flow_and_dynamic_sizes(plans, name):
    model = model_of(name)
    fast = compiled(bridge.to_torch(model), dynamic=name == "lstm")
    for x in INPUTS if name == "lstm" else INPUTS[:2]:
        assert_same(outputs_of(fast, torch.from_numpy(x)), run_onnx(model, x))
    assert [plan.torch_calls for plan in plans] == [{}]


def test_a_long_int8_layer_runs_on_the_cpu_kernel(plans):
    model = bridge.quantize(nn.GRU(8, 64))
    for steps in (2, 100):
        assert_close(compiled(model, dynamic=False)(x := torch.randn(steps, 1, 8)), model(x))
    assert [[name for name, _ in plan.torch_calls] for plan in plans] == [[], ["gru"]]


@pytest.mark.parametrize("name", ["CONV_2D", "LSTM"])
def test_a_full_integer_model_is_native_and_follows_its_weights(plans, name):
    if name == "LSTM":
        content, inputs = (
            lstms.integer_lstm(lstms.Variant()),
            [torch.randint(-99, 99, (2, 3, lstms.INPUTS)).char().numpy()],
        )
    else:
        content, inputs = built(name, "int8", 0)
    module, inputs = bridge.to_torch(content, state="reset"), list(map(torch.from_numpy, inputs))
    fast, first = compiled(module), LiteRT(content, reference=True)(*(x.numpy() for x in inputs))
    assert_same(outputs_of(fast, *inputs), first, atol=0, rtol=0)
    for kind in (torch.int8, torch.float32):
        before = module(*inputs)
        for weight in (x for x in module.state_dict().values() if x.dtype == kind):
            weight.numpy()[...] = weight.numpy() / 2
        assert not (expected := module(*inputs)).equal(before)
        assert fast(*inputs).equal(expected) and fast(*inputs).equal(expected)
    assert [plan.torch_calls for plan in plans] == [{}] * 3


def test_kept_state_is_the_modules_own(plans):
    module, frames = running_sum([2, 3]), torch.randn(5, 2, 3)
    fast = compiled(module)
    totals = [(module if i == 2 else fast)(x) for i, x in enumerate(frames)]
    assert_close(torch.stack(totals), frames.cumsum(0))
    bridge.reset_state(fast)
    fast(frames[0]).zero_()
    assert_close(fast(frames[1]), frames[:2].sum(0))
    assert len(plans) == 1


def test_each_converted_module_has_its_own_limit_on_recompiles(plans):
    with torch._dynamo.config.patch(recompile_limit=1):
        for size in (2, 3, 4):
            assert_close(compiled(running_sum([size]))(x := torch.randn(size)), x)
    assert len(plans) == 3


def layers(x, w):
    y = F.batch_norm(F.conv1d(x, w, w[:, 0, 0], padding=1), w[:, 0, 1], w[:, 1, 1].abs())
    y = F.max_pool1d(F.group_norm(F.conv_transpose1d(y.relu_(), w, stride=2), 2), 2)
    z = F.layer_norm(F.avg_pool1d(F.pad(F.selu(y), (1, 2), "reflect"), 3), (3,), w[0, 0], w[0, 1])
    z = F.scaled_dot_product_attention(*[F.gelu(z)[None]] * 3)
    return F.linear(z, w[0], w[:, 0, 0]).log_softmax(-1), F.normalize(y, dim=1), torch.var_mean(y, (0, 2))


def movement(x, w):
    first, second = x.transpose(1, 2).chunk(2, -1)
    y = torch.cat([first.flip(1), second[:, 1::2].repeat(1, 2, 1)], 1)
    y[:, 2:5] = w[1, :3, :2]
    y[0, -1] += 1
    order = x[0].argmax(0)
    y[torch.arange(2), order[:2]] = -x[0, :2, :2]
    picked = (
        F.embedding(order, w[0]),
        x.index_select(1, order),
        x[:, order],
        x.gather(1, order.expand(2, 1, -1)),
    )
    return (
        y,
        *picked,
        F.pad(x, (1, 2), "circular"),
        F.pad(x, (2, -1), value=3),
        x.max(1),
        torch.stack(x.unbind(1)),
    )


def promotions(x, w):
    whole, small, flags = (x * 9).long(), (x.abs() * 50).to(torch.uint8), x > 0
    mixed = whole / 4, whole * 0.5, whole // 4, whole % 3, torch.add(x, whole, alpha=2), 2 - small, flags * x
    tests = whole > 0.5, small > 3, small == whole, torch.logical_or(small, x), flags.any(1), ~flags * (x < 1)
    return *mixed, *tests, flags.sum(), small.cumsum(1), whole.clamp(-0.5, 3), x * w[0, 0, 0].double()


@pytest.mark.parametrize("function", [layers, movement, promotions])
def test_common_calls_run_natively(plans, function):
    x, w = torch.randn(2, 4, 6), torch.randn(4, 4, 3)
    assert_close(compiled(function)(x, w), function(x, w), atol=1e-4, rtol=1e-4)
    assert [plan.torch_calls for plan in plans] == [{}]


def test_other_calls_run_in_torch_between_native_parts(plans):
    def function(x):
        spectrum = torch.stft(x.tanh(), 8, window=torch.hann_window(8), return_complex=True)
        return spectrum.abs().sort().values + torch.rand(()), spectrum.mT

    fast = compiled(function, dynamic=True)
    for x in (torch.randn(3, 40), torch.randn(2, 53)):
        results = [(torch.manual_seed(0), run(x))[1] for run in (fast, function)]
        assert_close(*results, atol=1e-4, rtol=1e-4)
    assert plans[0].native_calls and plans[0].torch_calls


@pytest.mark.parametrize("dynamic", [False, True])
def test_strides_shared_memory_and_writes_are_as_in_eager_mode(dynamic):
    def function(x, total):
        y = x.permute(2, 0, 1).exp()
        total[1:] += y.sum()
        return y, y[1:].transpose(0, 1), x[0], total, y.sin().mT, x.shape[0] * 2

    found = []
    for run in (compiled(function, dynamic=dynamic), function):
        x, total = torch.arange(48.0).view(2, 4, 6)[..., ::2].div(48).mT, torch.zeros(5)
        results = run(x, total)
        for i, y in enumerate(results[:-1]):
            y += i
        found.append((results, x, total))
    assert_close(*found, check_stride=True)


def test_loops_in_two_branches_share_a_weight():
    w, x = torch.randn(32, 32) / 6, torch.randn(20, 8, 32)

    def loop(x):
        return scan(lambda h, row: (y := (F.linear(h, w) + row).tanh(), y.clone()), x[0].clone(), x)[0]

    fast = compiled(lambda flag, x: torch.cond(flag, lambda: loop(x), lambda: loop(-x)))
    for flag, given in ((False, -x), (True, x)):
        expected = functools.reduce(lambda h, row: (F.linear(h, w) + row).tanh(), given, given[0])
        assert_close(fast(torch.tensor(flag), x), expected, atol=1e-4, rtol=1e-4)


@torch.enable_grad()
def test_a_detached_input_passes_no_gradient():
    w = torch.ones(2, 2, requires_grad=True)
    results = compiled(lambda w: (w.detach(), w.detach()[0], w.data.T, w.detach() * 2))(w)
    assert not any(y.requires_grad for y in results)


def test_a_bad_index_raises_torchs_error():
    fast = compiled(table := nn.Embedding(4, 3))
    for index in (4, -1):
        with pytest.raises(IndexError, match="out of range"):
            fast(torch.tensor([0, index]))
    assert_close(fast(torch.tensor([0, 3])), table.weight[[0, 3]])


def test_buffers_that_a_call_updates():
    norm, x = nn.BatchNorm1d(3), torch.randn(5, 3)
    fast = compiled(twin := copy.deepcopy(norm))
    with torch.inference_mode():
        assert_close([fast(x), fast(x), twin.state_dict()], [norm(x), norm(x), norm.state_dict()])


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (torch.enable_grad()(lambda x: x.tanh()), "it needs gradients"),
        (lambda x: x.bfloat16() * 2, "bfloat16"),
        (lambda x: x[x > 0] * 2, "does not follow"),
        (lambda x: x.tanh()[1:].as_strided([2], [2], 0), "where its input is in memory"),
    ],
)
def test_inductor_gets_the_other_graphs(plans, monkeypatch, caplog, function, reason):
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", lambda graph, inputs, **_: graph.forward)
    x = torch.randn(5, requires_grad=True)
    assert_close(compiled(function)(x), function(x))
    assert reason in caplog.text and not plans
