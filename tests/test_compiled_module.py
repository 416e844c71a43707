"""What `bridge.compile` returns, as a module. `tests/native` holds the compiler's numbers."""

import copy
import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import prune

import bridge
from bridge._builder import T, Value
from bridge._builder.graph import scope
from bridge._builder.graph.constants import literal
from bridge._builder.graph.nodes import Block, Constant, Type
from bridge._builder.operations.indexing import gather
from bridge._builder.programs.emit import to_module
from bridge._builder.programs.program import Program, State, placeholder
from bridge._native import families
from bridge._processor import machine
from bridge._runtime.signature import Port, Signature
from tests.helpers import assert_same, run_onnx
from tests.onnx_models import normal, parse

DENSE = "g (float[batch, 4] x) => (y, z) { s = MatMul(x, w) y = Tanh(s) z = Identity(x) }"
LOOKUP = "g (int64[n] ids) => (y) { y = Gather(table, ids) }"
ENDLESS = """g (float[1] x, bool go) => (y) {
    y = Loop<body = step (int64 i, bool more, float[1] a) => (bool again, float[1] b) {
        b = Neg(a) size = Abs(a) each = GreaterOrEqual(size, zero) again = Squeeze(each) }>("", go, x) }"""


def dense():
    return parse(DENSE, w=normal(4, 3))


def running_total(state="keep"):
    """Each call adds the rows of a table that its ids name, and gives the total so far."""
    with scope.program_scope():
        ids = placeholder(port := Port("ids", torch.int64, (None,)))
        total = Value(Type(torch.float32, ids.shape))
        following = total + gather(literal([1.0, 10.0, 100.0], torch.float32), 0, ids)
        body = Block([ids, total], [T.neg(following), following])
        slot = State("total", Constant(torch.zeros(())), ids.shape)
    return to_module(Program(Signature((port,), ("y",)), body, (slot,), keeps_state=state == "keep"))


def ids(*values):
    return torch.tensor(values)


@contextmanager
def natively(fast):
    with mock.patch.object(type(fast.model), "forward", side_effect=AssertionError("it ran in torch")):
        yield


def test_it_is_called_as_the_module_is():
    model, x = dense(), normal(2, 4)
    expected, tensor = run_onnx(model, x), torch.from_numpy(x)
    fast = bridge.compile(bridge.to_torch(model), tensor)
    spaced = torch.stack([tensor, tensor], -1)[..., 0]
    with natively(fast):
        for _ in range(2):
            for results in (fast(tensor), fast(x), fast(x=tensor), fast(x.tolist()), fast(spaced)):
                assert_same([y.numpy() for y in results], expected)
        with torch.inference_mode():
            assert_same([y.numpy() for y in fast(tensor)], expected)
        assert_same([y.numpy() for y in fast(torch._neg_view(-tensor))], expected)


@pytest.mark.parametrize(
    "call", [(), (torch.zeros(2, 5),), (torch.zeros(2, 4).double(),), (1, 2), ("x",)], ids=str
)
def test_a_wrong_call_gets_the_modules_error(call):
    module = bridge.to_torch(dense())
    fast = bridge.compile(module)
    fast(torch.zeros(2, 4))
    with pytest.raises(bridge.BridgeError) as theirs:
        module(*call)
    with pytest.raises(bridge.BridgeError) as ours:
        fast(*call)
    assert str(ours.value) == str(theirs.value)


def test_outputs_are_fresh_and_weights_are_its_own():
    module, x = bridge.to_torch(dense()), torch.ones(2, 4)
    fast = bridge.compile(module)
    nn.init.zeros_(next(module.parameters()))
    results = [y for _ in range(3) for y in fast(x)]
    assert len({y.data_ptr() for y in (x, *results)}) == 7
    assert_same([y.numpy() for y in results[-2:]], run_onnx(dense(), x.numpy()))


def test_it_refuses_to_train():
    fast = bridge.compile(bridge.to_torch(dense()))
    fast(x := torch.zeros(2, 4))
    for ask in (fast.train, fast.requires_grad_, lambda: fast(x.requires_grad_())):
        with pytest.raises(bridge.BridgeError, match="for inference"):
            ask()
    with torch.no_grad():
        assert not fast.eval()(x)[0].requires_grad


def test_a_bad_index_raises_as_in_eager_mode_and_spares_the_state():
    fast = bridge.compile(running_total())
    assert [fast(ids(0)).item(), fast(ids(1)).item()] == [-1, -11]
    with pytest.raises(IndexError):
        fast(ids(3))
    assert fast(ids(-1)).item() == -111


def test_kept_state_lasts_until_a_reset():
    module = running_total()
    module(ids(2))
    fast = bridge.compile(module, ids(0))
    with natively(fast):
        assert [fast(ids(0)).item() for _ in range(3)] == [-101, -102, -103]
        with pytest.raises(bridge.BridgeError, match="reset_state"):
            fast(ids(0, 1))
        bridge.reset_state(fast)
        assert fast(ids(1)).item() == -10
    assert module(ids(0)).item() == -101
    bridge.reset_state(nn.Sequential(fast))
    assert fast(ids(0, 1)).tolist() == [-1, -10]


def test_explicit_state_defaults_and_is_never_written():
    fast = bridge.compile(running_total("explicit"), ids(0))
    with natively(fast):
        _, state = fast(ids(1))
        for _ in range(3):
            assert [y.item() for y in fast(ids(0), state)] == [-11, 11]
        assert [y.item() for y in fast(ids(2))] == [-100, 100]


def test_each_copy_is_a_stream_on_the_same_code():
    first = bridge.compile(running_total())
    first(ids(1))
    with mock.patch.object(machine, "load", side_effect=AssertionError("it compiled again")):
        streams = [first, copy.deepcopy(first), copy.copy(first)]
        totals = [[stream(ids(i)).item() for i, stream in enumerate(streams)] for _ in range(2)]
    assert totals == [[-11, -20, -110], [-12, -30, -210]]


def test_a_pickle_holds_the_state_and_only_stored_names():
    fast = bridge.compile(running_total())
    fast(ids(1))
    stored = pickle.dumps(fast)
    assert b"_native" not in stored
    assert pickle.loads(stored)(ids(0)).item() == -11


def test_threads_share_a_stateless_model():
    weight, xs = normal(256, 256), [normal(64, 256, seed=seed) for seed in range(4)]
    model = parse("g (float[64, 256] x) => (y) { s = MatMul(x, w) t = Tanh(s) y = MatMul(t, w) }", w=weight)
    fast = bridge.compile(bridge.to_torch(model))
    alone = [fast(x) for x in xs]
    assert_same([alone[0].numpy()], run_onnx(model, xs[0]), 1e-3)
    with ThreadPoolExecutor(4) as pool:
        repeats = pool.map(lambda x: [fast(torch.from_numpy(x)) for _ in range(50)], xs)
    assert all(torch.equal(y, first) for ys, first in zip(repeats, alone, strict=True) for y in ys)


def test_a_loop_that_never_ends_lets_other_threads_run_and_can_be_interrupted():
    call = torch.ones(1), torch.tensor(True)
    fast = bridge.compile(bridge.to_torch(parse(ENDLESS, zero=np.float32(0))), call)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
        with natively(fast), pytest.raises(KeyboardInterrupt):
            fast(*call)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert "in torch" not in str(fast)
    assert fast(call[0], torch.tensor(False)).item() == 1


def test_it_says_what_runs_in_torch_and_why():
    text = (
        "g (float[6] x) => (y) { a = Relu(x) b = NonZero(a) c = Cast<to = 1>(b) d = ReduceSum(c) y = Exp(d) }"
    )
    model, x = parse(text), normal(6)
    fast = bridge.compile(bridge.to_torch(model))
    assert "at the first call" in str(fast)
    assert_same([fast(x).numpy()], run_onnx(model, x), 1e-2)
    for part in ("float32[6]", "native: ", "1 x nonzero, because its sizes depend on values", "arena: "):
        assert part in str(fast)


def test_a_registered_op_runs_in_torch_between_native_parts(own_op_tables):
    @bridge.register_op("onnx", "Gamma", domain="mine")
    def gamma(x):
        return torch.lgamma(x)

    model = parse("g (float[3] x) => (y) { a = Abs(x) b = mine.Gamma(a) y = Neg(b) }")
    fast = bridge.compile(bridge.to_torch(model))
    torch.testing.assert_close(fast([-1.0, 3.0, 4.0]), -torch.tensor([1.0, 2.0, 6.0]).log())
    assert "1 x lgamma" in str(fast)


def test_the_machine_code_is_cached_and_damage_costs_only_time(tmp_path, monkeypatch):
    machine.entry_point()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    module, x = bridge.to_torch(dense()), normal(2, 4)

    def compiles():
        with mock.patch.object(machine, "object_code", wraps=machine.object_code) as spy:
            assert_same([y.numpy() for y in bridge.compile(module)(x)], run_onnx(dense(), x))
        return spy.called

    assert [compiles(), compiles()] == [True, False]
    (file,) = tmp_path.glob("bridge/native/*")
    file.write_bytes(file.read_bytes()[:-20] + bytes(20) + b"!")
    assert [compiles(), compiles()] == [True, False]
    monkeypatch.setenv("XDG_CACHE_HOME", str(file))  # nothing can be written below a file
    assert compiles()


def test_it_keeps_a_bounded_number_of_signatures_which_share_their_weights(monkeypatch):
    monkeypatch.setattr(families, "MOST_FUNCTIONS", 2)
    table = normal(100, 32)
    fast = bridge.compile(bridge.to_torch(parse(LOOKUP, table=table)))
    for count in (1, 2, 3, 1):
        assert_same([fast.compile_for(torch.arange(count))(torch.arange(count)).numpy()], [table[:count]])
    first, second = (x.function.plan.listing.constants[0] for x in fast._functions.kept.values())
    assert first is second
    assert first.numel() == table.nbytes


def test_an_unknown_instruction_set_is_named(monkeypatch):
    monkeypatch.setenv("BRIDGE_CPU", "z80")
    with pytest.raises(bridge.BridgeError, match="z80"):
        bridge.compile(bridge.to_torch(dense()), normal(2, 4))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(4, 6), nn.Linear(6, 3)

    def forward(self, x, state=None, *, scale=1.0):
        y, state = self.lstm(x, state)
        return {"tags": self.head(y) * scale, "state": state, "attention": None}


def test_an_ordinary_module_keeps_its_arguments_and_the_shape_of_its_results():
    model, x = Tagger().eval(), torch.randn(5, 2, 4)
    with torch.no_grad():
        prune.l1_unstructured(model.head, "weight", 0.5)
        expected = model(x)
        again = model(x, expected["state"], scale=2.0)
    fast = bridge.compile(model)
    for _ in range(2):
        torch.testing.assert_close(fast(x), expected)
        torch.testing.assert_close(fast(x, expected["state"], scale=2.0), again)
    assert "in torch" not in str(fast)


def test_a_module_that_writes_to_its_input_runs_in_torch():
    fast, x = bridge.compile(torch.nn.LeakyReLU(0.5, inplace=True)), torch.tensor([-8.0, 1.0])
    assert [fast(x).tolist() for _ in range(2)] == [[-4, 1], [-2, 1]] and x.tolist() == [-2, 1]
    assert "it writes to an input" in str(fast)


def test_a_wrapper_round_a_stateful_module_streams():
    fast = bridge.compile(nn.Sequential(running_total(), nn.Hardtanh(-25, 0)))
    assert [fast(ids(1)).item() for _ in range(3)] == [-10, -20, -25]
    bridge.reset_state(fast)
    assert fast(ids(0)).item() == -1


def test_its_hooks_run_and_a_tracer_sees_the_modules_calls():
    model, x = dense(), normal(2, 4)
    fast = bridge.compile(bridge.to_torch(model))
    fast(zeros := torch.zeros(2, 4))
    assert_same(
        [y.numpy() for y in make_fx(lambda x: fast(x))(zeros)(torch.from_numpy(x))], run_onnx(model, x)
    )
    fast.register_forward_hook(lambda module, args, results: results[1] + 1)
    assert torch.equal(copy.deepcopy(fast)(zeros), zeros + 1)


def test_a_tangent_passes_through_the_module():
    fast, x, direction = bridge.compile(bridge.to_torch(dense())), torch.zeros(2, 4), torch.randn(2, 4)
    fast(x)
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(fast(forward_ad.make_dual(x, direction))[0]).tangent
    torch.testing.assert_close(tangent, direction @ torch.from_numpy(normal(4, 3)))


def test_quantize_says_that_it_comes_first():
    with pytest.raises(bridge.BridgeError, match="quantize first"):
        bridge.quantize(bridge.compile(bridge.to_torch(dense())))


def test_another_device_runs_the_module_and_says_so():
    fast = bridge.compile(bridge.to_torch(dense()))
    stream = copy.deepcopy(fast)
    assert fast(torch.zeros(2, 4, device="meta"))[0].is_meta
    assert "on meta the module runs in torch" in str(fast)
    assert stream.double()(torch.zeros(2, 4).double())[0].dtype == torch.float64
