"""The ops' derivatives: the derivation in float64, and how it meets autograd, autocast and the compiler."""

import threading
from unittest import mock

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import bridge
from bridge import _cpu_kernels
from bridge._runtime import backward_reference
from tests.cpu_kernels.cases import FUNCTIONS, TOLERANCE, distance, map_tensors, plain_lstm, random_call, run
from tests.cpu_kernels.gradients import (
    expected_gradients,
    floats_of,
    gradients,
    through_the_reference,
    widened,
)

OPS = pytest.mark.parametrize("op", ["lstm", "gru"])
BACKENDS = pytest.mark.parametrize("backend", ["cpu", "reference"])
SMALL = {"steps": 3, "batch": 2, "inputs": 3, "hidden": 3}


def auto(call):
    return run(call, "auto")


def trainable(call):
    return map_tensors(lambda t: t.detach().requires_grad_(t.is_floating_point()), call)


def spy(package, name):
    return mock.patch.object(package, name, wraps=getattr(package, name))


def passes_gradcheck(call):
    def forward(*floats):
        remaining = iter(floats)
        return auto(map_tensors(lambda t: next(remaining) if t.is_floating_point() else t, call))

    return torch.autograd.gradcheck(forward, floats_of(trainable(widened(call))), fast_mode=True)


def features_of(call):
    """What is given or switched on, with the value of each option that picks a different formula."""
    fields = call._asdict()
    found = {name for name, value in fields.items() if isinstance(value, torch.Tensor) or value}
    found |= {f"{name}={fields[name]}" for name in ("gates", "reset_after") if name in fields}
    return found | {function.name for functions in call.functions for function in functions}


@OPS
def test_gradcheck_of_the_derivation(op):
    seen = set()
    for seed in range(60):
        call = random_call(op, seed, compute="float", **SMALL)
        if seed < len(FUNCTIONS):
            call = call._replace(activations=f"{FUNCTIONS[seed]} " * len(call.functions[0]))
        if getattr(call, "norm_gain", None):  # with a tiny one, differences cannot follow the curvature
            call = call._replace(norm_eps=1e-2)
        with spy(backward_reference, f"unwind_{op}") as unwind:
            assert passes_gradcheck(call)
        assert unwind.called
        seen |= features_of(call)
    formulas = {
        "lstm": {"gates=ifgo", "gates=igo", "gates=fgo"},
        "gru": {"reset_after=True", "reset_after=False"},
    }
    functions = {function.split("(")[0] for function in FUNCTIONS}
    assert seen >= set(call._fields) - {"x_noise", "h_noise", "integers"} | formulas[op] | functions


@OPS
def test_the_derivation_agrees_with_autograd_in_float64(op):
    for seed in range(80):
        call = widened(random_call(op, seed))
        assert distance(gradients(auto, call), expected_gradients(call)) < 1e-9, seed


@OPS
def test_dropout_masks(op):
    call = random_call(op, 1, weights="float", **SMALL)
    directions, (rows, out) = len(call.w_hh), call.w_hh[0].shape
    call = call._replace(
        x_noise=torch.rand(directions, rows // 3, 1, 2, 3), h_noise=torch.rand(directions, 1, 2, out)
    )
    assert passes_gradcheck(call)


@OPS
@pytest.mark.parametrize(("backend", "dropout"), [("cpu", False), ("reference", False), ("auto", True)])
def test_nan_in_skipped_steps_does_not_leak(op, backend, dropout):
    lengths, mask = torch.tensor([6, 0, 3, 5]), torch.arange(24).view(6, 4) % 5 != 1
    skipped = (~mask | (torch.arange(6)[:, None] >= lengths))[:, :, None]

    def spoil(tensor):
        return tensor.masked_fill(skipped, torch.nan) if len(tensor) == 6 else tensor

    for seed in range(8):
        call = random_call(op, seed, steps=6, batch=4, lengths=lengths, mask=mask, repeat_output=False)
        if dropout:
            call = call._replace(x_noise=torch.rand(len(call.w_hh), 1, *call.x.shape))
        clean = gradients(lambda call: run(call, backend), call)
        spoiled = gradients(lambda call: run(call, backend), call._replace(x=spoil(call.x)), spoil)
        torch.testing.assert_close(spoiled, clean, rtol=0, atol=0)


@OPS
def test_each_gradient_alone(op):
    for seed in range(6):
        call = random_call(op, seed)
        everything = trainable(call)
        together = torch.autograd.grad(run(everything)[1].sum(), floats_of(everything))
        for tensor, expected in zip(floats_of(call), together, strict=True):
            tensor.requires_grad_()
            assert torch.equal(torch.autograd.grad(run(call)[1].sum(), tensor)[0], expected)
            tensor.requires_grad_(False)


def test_only_the_wanted_gradients_are_computed():
    counts = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            results = op(*args, **kwargs)
            if op is torch.ops.bridge.lstm_backward.default:
                counts.append(len(results))
            return results

    call = plain_lstm(3, 2, 4, 5)
    call.x.requires_grad_()
    with Recorder():
        run(call)[0].sum().backward()
    assert counts == [1]


@pytest.mark.parametrize("sizes", [(0, 2, 4, 5), (3, 0, 4, 5), (3, 2, 0, 5)])
def test_a_size_of_zero(sizes):
    call = widened(plain_lstm(*sizes)._replace(h0=torch.rand(1, sizes[1], 5), c0=torch.rand(1, sizes[1], 5)))

    def final_state(forward):
        return gradients(lambda call: forward(call)[1:], call)

    torch.testing.assert_close(final_state(auto), final_state(through_the_reference))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_gradients_are_rounded_once(dtype):
    call = map_tensors(lambda tensor: tensor.to(dtype), plain_lstm(30, 2, 9, 21))
    found = gradients(run, call)
    assert {gradient.dtype for gradient in found} == {dtype}
    assert distance(found, expected_gradients(call)) < torch.finfo(dtype).eps / 2 + TOLERANCE


@OPS
def test_results_are_the_same_with_and_without_a_tape(op):
    for seed in range(20):
        call = random_call(op, seed)
        torch.testing.assert_close(run(trainable(call)), run(call), rtol=0, atol=0, equal_nan=True)


def test_results_may_be_changed_in_place_and_differentiated_twice():
    call = trainable(plain_lstm(3, 2, 4, 5))
    loss = run(call)[0].mul_(2).sum()
    expected = torch.autograd.grad(2 * through_the_reference(widened(call))[0].sum(), floats_of(call))
    for _ in range(2):
        assert distance(torch.autograd.grad(loss, floats_of(call), retain_graph=True), expected) < TOLERANCE


def test_a_weight_changed_before_the_backward_is_refused():
    call = trainable(plain_lstm(3, 2, 4, 5))
    loss = run(call)[0].sum()
    call.w_hh[0].detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_checkpointing_and_traced_graphs():
    call = plain_lstm(3, 2, 4, 5)
    expected, op = expected_gradients(call), torch.ops.bridge.lstm.default
    traced = make_fx(lambda *tensors: op(*tensors))(*trainable(call)[:4])
    for forward in (lambda call: checkpoint(run, call, use_reentrant=False), lambda call: traced(*call[:4])):
        assert distance(gradients(forward, call), expected) < TOLERANCE


@BACKENDS
@pytest.mark.parametrize("compiled", [False, True])
def test_the_backward_runs_on_the_backend_of_its_forward(backend, compiled):
    def forward(*tensors):
        return torch.ops.bridge.lstm(*tensors)[0].sum()

    def differentiate():
        with bridge.use_backend("reference" if backend == "cpu" else "cpu"):
            loss.backward()

    with bridge.use_backend(backend):
        loss = torch.compile(forward, backend="aot_eager", disable=not compiled)(
            *trainable(plain_lstm(3, 2, 4, 5))[:4]
        )
    with spy(_cpu_kernels, "unwind_lstm") as kernel, spy(backward_reference, "unwind_lstm") as plain:
        thread = threading.Thread(target=differentiate)
        thread.start()
        thread.join()
    assert (kernel.called, plain.called) == (backend == "cpu", backend == "reference")


@OPS
def test_opcheck(op):
    arguments = trainable(random_call(op, 3, **SMALL))._asdict()
    outcomes = torch.library.opcheck(getattr(torch.ops.bridge, op).default, (), arguments)
    assert set(outcomes.values()) == {"SUCCESS"}


def test_training_compiles_once_for_every_length():
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(
        lambda *t: torch.ops.bridge.lstm(*t), backend=counter, dynamic=True, fullgraph=True
    )
    for steps, batch in ((3, 2), (9, 7)):
        call = plain_lstm(steps, batch, 4, 5)
        assert (
            distance(gradients(lambda call: compiled(*call[:4]), call), expected_gradients(call)) < TOLERANCE
        )
    assert counter.frame_count == 1


def test_an_exported_graph_calls_the_public_op():
    program = torch.export.export(bridge.nn.LSTM(4, 5), (torch.randn(3, 2, 4),)).run_decompositions()
    ours = [node.target for node in program.graph.nodes if str(node.target).startswith("bridge")]
    assert ours == [torch.ops.bridge.lstm.default]


def test_the_backward_op_checks_its_tape():
    tensors = plain_lstm(3, 2, 4, 5)[:4]
    *results, tape, backend = torch.ops.bridge.lstm_with_tape(*tensors)
    for grads, given in (
        (results, tape[:, 1:]),
        (results, tape.half()),
        ([results[0][1:], *results[1:]], tape),
    ):
        with pytest.raises(bridge.BridgeError, match="this call's forward"):
            torch.ops.bridge.lstm_backward(grads, given, backend, "x", *tensors)


def test_a_second_derivative_is_refused():
    call = trainable(plain_lstm(3, 2, 4, 5))
    (dx,) = torch.autograd.grad(run(call)[0].sum(), call.x, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        dx.sum().backward()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_forward_mode_is_refused(dtype, requires_grad):
    call = map_tensors(lambda t: t.to(dtype).requires_grad_(requires_grad), plain_lstm(3, 2, 4, 5))
    (weight,), refusal = call.w_hh, pytest.raises(NotImplementedError, match="forward-mode")
    with refusal:
        torch.func.jvp(lambda x: auto(call._replace(x=x)), (call.x,), (call.x,))
    with forward_ad.dual_level():
        auto(call)  # which has no tangent
        with refusal:
            auto(call._replace(w_hh=[forward_ad.make_dual(weight, weight)]))


@OPS
@BACKENDS
@pytest.mark.parametrize("weights", ["float", "int8"])
def test_autocast_on_a_cpu_rounds_only_the_results(op, backend, weights):
    call = random_call(op, 3, weights=weights, compute="float")
    mixed = call._replace(x=call.x.bfloat16())  # as an earlier layer leaves it
    call = call._replace(x=mixed.x.float())
    with torch.autocast("cpu"):
        results, (dx, *others) = run(mixed, backend), gradients(lambda call: run(call, backend), mixed)
        assert auto(widened(call))[0].dtype == torch.float64
    assert {tensor.dtype for tensor in (*results, dx)} == {torch.bfloat16}
    expected_dx, *expected = expected_gradients(call)
    assert distance([*results, dx], [*through_the_reference(widened(call)), expected_dx]) < 2**-8 + TOLERANCE
    assert distance(others, expected) < TOLERANCE


@OPS
def test_autocast_on_cuda_narrows_everything_but_int8_weights_and_scales(op):
    seen = {}

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function.namespace == "bridge":
                seen["call"] = type(call)(*args, **kwargs)
            return function(*args, **kwargs)

    call = random_call(op, 3, weights="int8")
    with FakeTensorMode(), mock.patch("torch.cuda.amp.common.amp_definitely_not_available", lambda: False):
        on_gpu = map_tensors(lambda t: torch.empty(t.shape, dtype=t.dtype, device="cuda"), call)
        with torch.autocast("cuda"), Recorder():
            assert {result.dtype for result in auto(on_gpu)} == {torch.float16}
    seen["call"].check()
    assert (seen["call"].x.dtype, seen["call"].w_hh_scale[0].dtype) == (torch.float16, torch.float32)


@BACKENDS
def test_half_precision_takes_scales_too_small_for_it(backend):
    call = plain_lstm(3, 2, 4, 5)
    call = map_tensors(torch.Tensor.half, call._replace(x=call.x * 1e4))
    call = call._replace(w_ih=[torch.full((20, 4), 127, dtype=torch.int8)], w_ih_scale=[torch.tensor([8e-8])])
    assert distance(run(call, backend), through_the_reference(widened(call))) < 2**-11 + TOLERANCE
