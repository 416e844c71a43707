"""A weight behind a stopped or a custom gradient trains as it is, and the first release's form of it loads.

released_rerouted.safetensors was written by the first release, and is never regenerated. For each model it
has the `state_dict` after random changes to every tensor, and the outputs, and the same after `quantize`.
"""

import pickle
from pathlib import Path

import pytest
import safetensors.torch
import torch

import bridge
from tests.helpers import assert_same, outputs_of
from tests.tf.models import tensorflow_gradients, torch_gradients
from tests.tf.rerouted import USES, X, model_of

RELEASED = Path(__file__).with_name("released_rerouted.safetensors")


@pytest.fixture(autouse=True)
def _no_kernel_to_compile():
    with bridge.use_backend("reference"):
        yield


@pytest.mark.parametrize("name", USES)
@pytest.mark.filterwarnings("ignore:this state_dict holds weights as the first release")
def test_the_first_releases_state_dict_gives_its_outputs(name):
    source, _variables = model_of(name)
    module, stored = bridge.to_torch(source), safetensors.torch.load_file(RELEASED)
    for part, new in ("float", pickle.loads(pickle.dumps(module))), ("int8", bridge.quantize(module)):
        prefix = f"{name}/{part}/"
        weights = {key.removeprefix(prefix): x for key, x in stored.items() if key.startswith(prefix)}
        expected = weights.pop("outputs").numpy()
        new.load_state_dict(weights)
        assert_same(outputs_of(new, X), [expected], atol=1e-5)


@pytest.mark.parametrize("name", [name for name in USES if name != "refused"])
def test_a_new_state_dict_keeps_the_sources_weights_and_gradients(name):
    source, variables = model_of(name)
    module = bridge.to_torch(source)
    keys = list(module.state_dict())
    for variable in variables:
        variable.assign(0.3 - variable)
    module.load_state_dict(bridge.to_torch(source).state_dict())
    assert list(module.state_dict()) == keys
    assert_same(outputs_of(module, X), [source(X).numpy()], atol=1e-5)
    weights = sorted(module.parameters(), key=torch.numel, reverse=True)
    ours, theirs = torch_gradients(module, [X], weights), tensorflow_gradients(source, [X], variables)
    for gradient, expected in zip(ours, theirs, strict=False):  # a weight may be held transposed
        assert sorted(gradient.flat) == pytest.approx(sorted(expected.flat), abs=1e-4)
