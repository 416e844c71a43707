"""A fine-tuned `state_dict` from the first release gives that release's numbers in a new conversion."""

import copy
import pickle
from functools import cache

import pytest
import torch

import bridge
from tests.helpers import assert_same, exported_onnx, outputs_of, run_onnx
from tests.recognition.checks import census
from tests.saving import respelled
from tests.saving.respelled import FORMS, MODELS, X
from tests.saving.test_saving import FORMATS

pytestmark = pytest.mark.filterwarnings("ignore:this state_dict holds weights as the first release")
every_model = pytest.mark.parametrize("model", MODELS, ids=lambda model: model.__name__)
converted = cache(lambda model: pickle.dumps(model()))


@pytest.fixture(autouse=True)
def _no_kernel_to_compile():
    with bridge.use_backend("reference"):
        yield


def fresh(model):
    return pickle.loads(converted(model))


def released(model, form="float"):
    """The `state_dict`, the outputs, and the parameters' names in order."""
    folder = f"{model.__name__}/{form}/"
    file = respelled.released(FORMATS[0])[folder]
    keys = [key for key in file.keys() if key.startswith(folder)]  # noqa: SIM118, as it is no dict
    weights = {key.removeprefix(folder): file.get_tensor(key) for key in keys}
    return weights, [weights.pop("outputs").numpy()], file.metadata()[folder].split()


@every_model
@pytest.mark.parametrize("form", FORMS)
def test_it_loads_whole(model, form):
    module, (weights, expected, order) = FORMS[form](fresh(model)), released(model, form)
    torch.nn.Sequential(module).load_state_dict({f"0.{key}": x for key, x in weights.items()})
    assert_same(outputs_of(copy.deepcopy(module), X), expected, 1e-5)
    if model is respelled.pair_with_two_zero_points:
        assert weights.pop("z").equal(weights["z2"])
    flat = ({key: x.flatten() for key, x in each.items()} for each in (module.state_dict(), weights))
    torch.testing.assert_close(*flat, rtol=0, atol=0)
    assert [name for name, _ in module.named_parameters()] == order


@every_model
@pytest.mark.filterwarnings("error::UserWarning")
def test_a_new_state_dict_is_not_taken_for_one(model):
    trained, module = fresh(model), fresh(model)
    for weight in trained.parameters():
        weight.data *= 1.1
    module.load_state_dict(trained.state_dict())
    assert module.code == trained.code
    assert_same(outputs_of(module, X), outputs_of(trained, X), 0)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("model", [respelled.blended_loop, respelled.block_cells])
def test_float_weights_that_only_moved_into_one_call_stay_there(model):
    (module := fresh(model)).load_state_dict(released(model)[0])
    assert census(module) == {"lstm": 1, "gru": model is respelled.block_cells, "loops": 0}


def test_an_earlier_optimiser_keeps_each_weight_that_is_still_there():
    module = fresh(respelled.rounded_weight)
    before = list(module.parameters())
    module.load_state_dict(released(respelled.rounded_weight)[0])
    assert all(a is b for a, b in zip(before, module.parameters(), strict=True))


def test_the_module_keeps_its_dtype_and_its_mode_and_exports():
    module = fresh(respelled.thresholded_cell).double().requires_grad_(False).train()
    weights, expected, _ = released(respelled.thresholded_cell)
    with pytest.warns(UserWarning, match="make its optimiser after loading"):
        module.load_state_dict(weights)
    assert {(x.dtype, x.requires_grad) for x in module.parameters()} == {(torch.float64, False)}
    assert all(part.training for part in module.modules())
    assert_same(run_onnx(exported_onnx(module.float()), X), expected, 1e-5)


def test_the_former_graph_still_stops_a_gradient():
    module = fresh(model := respelled.rounded_weight_after_a_stopped_gradient)
    module.load_state_dict(weights := released(model)[0])
    module(x := torch.tensor(X, requires_grad=True)).sum().backward()
    (rows,) = weights.values()
    torch.testing.assert_close(x.grad, rows.sum(0).expand_as(x))


def test_a_former_graph_that_cannot_stop_it_refuses_to_train():
    module = fresh(model := respelled.cell_with_a_stopped_state)
    module.load_state_dict(released(model)[0])
    with pytest.raises(bridge.BridgeError, match="train a new conversion"):
        module(X).sum().backward()
