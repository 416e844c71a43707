"""Hooks, pruning and parametrisations reach what the exporters and `quantize` make."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn.utils import parametrizations, parametrize, prune

import bridge
from tests.helpers import assert_same, exported_onnx, onnxruntime_session, outputs_of, run_onnx
from tests.onnx_models import normal, parse
from tests.programs import running_sum
from tests.tflite.models import LiteRT

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")

X = torch.from_numpy(normal(2, 5, 4))


@pytest.fixture(autouse=True)
def _no_kernel_to_compile():
    with bridge.use_backend("reference"):
        yield


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


def normed_and_pruned(layer, name):
    prune.l1_unstructured(nn.utils.weight_norm(layer, name), f"{name}_v", 0.2)


REPARAMETRISATIONS = {
    "pruning": lambda layer, name: prune.l1_unstructured(
        prune.random_unstructured(layer, name, 2), name, 0.3
    ),
    "old_weight_norm": nn.utils.weight_norm,
    "weight_norm": parametrizations.weight_norm,
    "old_spectral_norm": nn.utils.spectral_norm,
    "spectral_norm": parametrizations.spectral_norm,
    "parametrisation": lambda layer, name: parametrize.register_parametrization(layer, name, Doubled()),
    "stacked": normed_and_pruned,
}


def converted():
    text = 'g (float[batch, time, 4] "in:0") => (float[batch, time, 3] y) { y = MatMul("in:0", w) }'
    return bridge.to_torch(parse(text, w=normal(4, 3)))


def after_a_step(module):
    """Training mode, with weights that the module's last call did not see."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    return module.train()


def steady_outputs(module):
    module.eval()(X)  # a norm of a pruned weight lags by one call
    return [x.detach().numpy() for x in torch.utils._pytree.tree_leaves(module(X))]


def weight_dtypes(module):
    return {x.dtype for name, x in module.state_dict().items() if x.ndim == 2 and "scale" not in name}


@pytest.mark.parametrize("name", REPARAMETRISATIONS)
def test_a_converted_modules_computed_weight(name):
    REPARAMETRISATIONS[name](module := converted(), "w")
    before = copy.deepcopy(after_a_step(module).state_dict())
    model, content, quantised = exported_onnx(module), bridge.to_tflite(module), bridge.quantize(module)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert module.training
    expected = steady_outputs(module)
    assert_same([*run_onnx(model, X), *LiteRT(content)(X)], expected * 2)
    quantised.load_state_dict(quantised.state_dict())
    assert_same(outputs_of(quantised, X), expected, atol=0.02 * abs(expected[0]).max())
    assert weight_dtypes(quantised) == {torch.int8}


@pytest.mark.parametrize("name", ["spectral_norm", "parametrisation"])
def test_a_deep_copy_of_a_parametrised_module_is_its_own(name):
    REPARAMETRISATIONS[name](module := converted().eval(), "w")
    expected, replica = steady_outputs(module), copy.deepcopy(copy.deepcopy(module))
    after_a_step(module)
    assert_same(steady_outputs(replica), expected)
    replica.load_state_dict(module.state_dict())
    parametrize.remove_parametrizations(replica, "w")
    assert_same(steady_outputs(pickle.loads(pickle.dumps(replica))), steady_outputs(module))
    expected, replica = steady_outputs(module), copy.deepcopy(module)
    parametrize.remove_parametrizations(module, "w")
    assert_same(steady_outputs(replica), expected)


def test_a_deep_copy_of_a_pruned_module_is_pruned():
    prune.l1_unstructured(module := converted(), "w", 0.5)
    replica = copy.deepcopy(module)
    assert repr(replica) == repr(module)
    assert_same(steady_outputs(replica), steady_outputs(module))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_torch_layers_computed_weights(kind):
    module = kind(4, 4, num_layers=2, bidirectional=True)
    names = [name for name, _ in module.named_parameters() if name.startswith("weight")]
    for apply, name in zip(REPARAMETRISATIONS.values(), names, strict=False):
        apply(module, name)
    before = copy.deepcopy(after_a_step(module).state_dict())
    quantised = bridge.quantize(module)
    export = exported_onnx if kind is nn.LSTM else bridge.to_tflite
    written = export(module, X[:, :2], dynamic_shapes=[{0: Dim.DYNAMIC, 1: Dim.DYNAMIC}])
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    expected = steady_outputs(module)
    assert_same(run_onnx(written, X) if kind is nn.LSTM else LiteRT(written)(X), expected)
    assert_same(steady_outputs(quantised), expected, atol=0.03)
    assert weight_dtypes(quantised) == {torch.int8}


def test_a_converted_modules_hooks_need_no_example_and_keep_its_names_and_sizes():
    module = converted()
    prune.l1_unstructured(module, "w", 0.5)
    module.register_forward_pre_hook(lambda _, inputs: (inputs[0].tanh(),))
    module.register_forward_hook(lambda _, inputs, y: y.softmax(1) + inputs[0][..., :3])
    model, runtime, quantised = (
        exported_onnx(module),
        LiteRT(bridge.to_tflite(module)),
        bridge.quantize(module),
    )
    assert_same([*run_onnx(model, X), *runtime(X)], outputs_of(module, X) * 2)
    assert_same(outputs_of(quantised, X), outputs_of(module, X), atol=0.01)
    assert weight_dtypes(quantised) == {torch.int8}
    assert [info.name for info in (*model.graph.input, *model.graph.output)] == ["in:0", "y"]
    assert [d.dim_param for d in model.graph.input[0].type.tensor_type.shape.dim] == ["batch", "time", ""]


def test_hooks_on_the_parts_of_a_users_module():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.front, self.rnn = converted(), nn.LSTM(3, 2)
            self.front.register_forward_hook(self.shifted)
            self.rnn.register_forward_hook(lambda _, inputs, results: (-results[0], results[1]))

        def shifted(self, part, inputs, y):
            self.seen = y
            return y + 1

        def forward(self, x):
            return self.rnn(self.front(x))[0]

    expected = [(module := Model())(X).detach()]
    seen = module.seen
    assert_same(run_onnx(exported_onnx(module, X), X), expected)
    assert_same(outputs_of(bridge.quantize(module), X), expected, atol=0.02)
    assert module.seen is seen


def test_weights_that_a_hook_uses_stay_in_float():
    module = converted()
    module.gain = 2.0
    module.register_forward_hook(lambda part, inputs, y: y * part.w.sum() * part.gain)
    with pytest.warns(UserWarning, match="stays in float"):
        assert_same(outputs_of(bridge.quantize(module), X), outputs_of(module, X))


class Streaming(nn.Module):
    def __init__(self, dims):
        super().__init__()
        self.first, self.second = running_sum(dims), running_sum(dims)

    def forward(self, x):
        return self.second(self.first(x) - self.first(x.tanh()) * 0.5)


def test_a_wrapper_round_stateful_modules_streams():
    module, frames = Streaming([None, 4]), X.unbind(1)
    module(X[:, 0] + 5)
    example, sizes = torch.zeros(3, 4), [{0: Dim("batch")}]
    session = onnxruntime_session(exported_onnx(module, example, dynamic_shapes=sizes))
    runtime, state = LiteRT(bridge.to_tflite(module, example, dynamic_shapes=sizes)), {}
    bridge.reset_state(module)
    for x in frames:
        y, *following = session.run(None, {"x": x.numpy(), **state})
        state = dict(zip(["total", "total_1"], following, strict=True))
        assert_same([y, *runtime(x)], outputs_of(module, x) * 2)
    assert [output.name for output in session.get_outputs()[1:]] == ["total_next", "total_1_next"]


@pytest.mark.parametrize(("mode", "batch"), [("keep", 5), ("explicit", None)])
def test_a_hooked_module_has_its_state_as_a_bare_one_does(mode, batch):
    module, x = running_sum([batch, 4], mode), X[0].numpy()
    module.register_forward_pre_hook(lambda _, inputs: (inputs[0] * 3, *inputs[1:]))
    session = onnxruntime_session(exported_onnx(module))
    first, state = session.run(["y", "total_next"], {"x": x})
    assert_same([first, *session.run(["y"], {"x": x, "total": state})], [3 * x, 6 * x])
    runtime = LiteRT(bridge.to_tflite(module))
    runtime(x, x) if mode == "explicit" else runtime(x)
    assert_same((runtime(x, state) if mode == "explicit" else runtime(x))[:1], [6 * x])
