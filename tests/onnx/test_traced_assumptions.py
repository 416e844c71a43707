"""What torch takes from the example is written for every size, checked by the file, or refused."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import bridge
from tests.helpers import assert_same, exported_onnx, outputs_of, run_onnx
from tests.tflite.models import LiteRT


class Applying(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def exported(function):
    sizes = [{0: Dim.DYNAMIC, 2: Dim.DYNAMIC}]
    return exported_onnx(Applying(function), torch.randn(2, 4, 16), dynamic_shapes=sizes)


def test_calls_that_torch_writes_wrongly():
    def function(x):
        pools = F.adaptive_avg_pool1d(x, 5), F.adaptive_max_pool2d(x, (None, 4)), F.adaptive_avg_pool2d(x, 2)
        return *pools, F.logsigmoid(x * 50), x.chunk(2, 2)[1], x.squeeze(1), x[:, None].squeeze((1, 2))

    model = exported(function)
    for x in (torch.randn(3, 4, 24), torch.randn(1, 4, 3)):
        assert_same(run_onnx(model, x), function(x), atol=1e-5)


def test_an_op_that_holds_only_at_the_examples_size_is_refused():
    with pytest.raises(bridge.BridgeError, match="only for sizes where"):
        exported(lambda x: F.interpolate(x, size=4, mode="area"))


def test_guards_that_do_not_change_the_result_are_not_checked():
    weight = torch.randn(2, 4)

    def function(x):
        assert x.shape[2] < 100
        padded = F.pad(x, (0, -x.shape[2] % 4)).unflatten(2, (-1, 4)).sum(3)
        return F.linear(x.mT, weight), F.max_pool1d(x, 2), padded

    model = exported_onnx(
        Applying(function), torch.randn(1, 4, 6), dynamic_shapes=[{0: Dim("n"), 2: Dim("t")}]
    )
    for x in (torch.randn(3, 4, 13), torch.randn(1, 4, 2)):
        assert_same(run_onnx(model, x), function(x))


def test_a_file_fails_at_the_sizes_that_would_take_another_branch():
    weight = torch.randn(3, 16)

    def function(x):
        y = F.linear(x[..., :16].transpose(0, 1), weight)  # torch assumes here that the batch is not 1
        y = y * 2 if x.shape[0] == 1 else y
        return y + 1 if math.ceil(x.shape[2] / 4) % 2 else y

    arguments = Applying(function), torch.randn(2, 4, 16)
    sizes = [{0: Dim("batch"), 2: Dim("time", min=16)}]
    model = exported_onnx(*arguments, dynamic_shapes=sizes)
    runners = partial(run_onnx, model), LiteRT(bridge.to_tflite(*arguments, dynamic_shapes=sizes))
    for run in (*runners, partial(outputs_of, bridge.to_torch(model))):
        assert_same(run(x := torch.randn(3, 4, 22)), [function(x)])
        for shape in (1, 4, 16), (2, 4, 17):
            with pytest.raises(Exception, match=r"out of (data )?bounds|was exported only for"):
                run(torch.randn(shape))


@pytest.mark.parametrize(
    ("function", "other"),
    [
        (lambda x: sum(part.sum(2) for part in x.split(6, 2)), (2, 4, 19)),
        (lambda x: x.squeeze(0), (1, 4, 16)),
        (lambda x: x[:, :1].squeeze(), (1, 4, 16)),
        (lambda x: x.sum() + (1 if x.shape[2] == 0 else 2), (2, 4, 0)),
    ],
    ids=["split", "squeeze", "bare squeeze", "empty"],
)
def test_branches_that_torch_leaves_unguarded_or_takes_inside_an_op(function, other):
    model = exported(function)
    assert_same(run_onnx(model, x := torch.randn(3, 4, 14)), [function(x)])
    with pytest.raises(Exception, match=r"test_traced_assumptions.py:\d+ was exported"):
        run_onnx(model, torch.randn(other))


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: sum(x[..., t] for t in range(x.shape[2])), "fixes a dynamic size"),
        (lambda x: sum(x.unbind(2)), "fixes a dynamic size"),
        (lambda x: x if x.sum() > 0 else -x, "takes a decision from a tensor's values"),
        (lambda x: torch.cond(x.sum() > 0, lambda: -x, lambda: x + (1 if len(x) > 2 else 2)), "tests a dyn"),
    ],
)
def test_what_cannot_be_traced_is_refused_at_the_users_line(function, cause):
    line = function.__code__.co_firstlineno
    with pytest.raises(bridge.BridgeError, match=f"^test_traced_assumptions.py:{line} {cause}"):
        exported(function)


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
def test_torchscript_is_refused():
    with pytest.raises(bridge.BridgeError, match="the module is TorchScript"):
        bridge.to_onnx(scripted := torch.jit.script(torch.nn.Linear(3, 2)), torch.ones(3))
    with pytest.raises(bridge.BridgeError, match="part '0' is TorchScript"):
        bridge.to_onnx(torch.nn.Sequential(scripted), torch.ones(3))


def test_state_in_an_attribute_is_refused_and_a_cache_is_not():
    class Keeping(torch.nn.Module):
        kept = None

        def forward(self, x):
            if self.kept is None:
                self.kept = torch.arange(3.0)
            y = x + self.kept
            self.kept = y if self.remembers else self.kept
            return y

    module, x = Keeping(), torch.ones(3)
    module.remembers = False
    assert_same(run_onnx(exported_onnx(module, x), x), [torch.tensor([1.0, 2.0, 3.0])])
    module.remembers = True
    with pytest.raises(bridge.BridgeError, match="changes its attribute 'kept'"):
        bridge.to_onnx(module, x)


def test_a_counter_is_refused_if_it_changes_the_result():
    class Counting(torch.nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return x * (self.calls if self.matters else 2)

    module, x = Counting(), torch.ones(3)
    module.matters = False
    assert_same(run_onnx(exported_onnx(module, x), x), [2 * x])
    module.matters = True
    with pytest.raises(bridge.BridgeError, match="changes its attribute 'calls'"):
        bridge.to_onnx(module, x)


def test_a_changing_buffer_is_refused():
    class Counting(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3))

        def forward(self, x):
            return x + self.total.add_(x)

    with pytest.raises(bridge.BridgeError, match="changes its buffer 'total'"):
        bridge.to_onnx(Counting(), torch.ones(3))


def test_an_opset_that_is_too_old():
    with pytest.raises(bridge.BridgeError, match="opset must be from 13"):
        bridge.to_onnx(torch.nn.ReLU(), torch.ones(3), opset=5)
