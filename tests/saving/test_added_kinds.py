"""Stored modules and programs of the kinds that the first release could not make."""

import pytest
import torch

from tests.saving import added_kinds, respelled
from tests.saving.test_respelled import released
from tests.saving.test_saving import FORMATS
from tests.saving.test_stored_names import unstable_names


@pytest.mark.parametrize("folder", FORMATS[1:], ids=lambda folder: folder.name)
@pytest.mark.parametrize("kind", added_kinds.KINDS, ids=lambda kind: kind.__name__)
def test_a_stored_module_and_its_weights_give_their_numbers(folder, kind):
    stored = torch.load(folder / "added_kinds" / f"{kind.__name__}.pt", weights_only=False)
    fresh, _ = kind()
    assert not unstable_names(fresh)
    for weight in fresh.parameters():
        weight.data.zero_()
    fresh.load_state_dict(stored["weights"])
    for module in (stored["module"], fresh):
        torch.testing.assert_close(module(stored["x"]), stored["y"])


@pytest.mark.parametrize("folder", FORMATS[1:], ids=lambda folder: folder.name)
@pytest.mark.parametrize("kind", added_kinds.EXPORTED, ids=lambda kind: kind.__name__)
def test_a_stored_program_gives_the_stored_modules_numbers(folder, kind):
    beside = "added_kinds" if kind in added_kinds.KINDS else "kinds"
    stored = torch.load(folder / beside / f"{kind.__name__}.pt", weights_only=False)
    program = torch.export.load(folder / "added_kinds" / f"{kind.__name__}.pt2")
    assert "torch.ops.bridge." in program.graph_module.code
    torch.testing.assert_close(program.module()(stored["x"]), stored["y"])


def test_a_stored_module_still_takes_the_first_releases_weights():
    module = torch.load(FORMATS[1] / "added_kinds" / "with_former_graph.pt", weights_only=False)["module"]
    weights, (expected,), _ = released(respelled.rounded_weight)
    with pytest.warns(UserWarning, match="first release"):
        module.load_state_dict(weights)
    torch.testing.assert_close(module(respelled.X), torch.from_numpy(expected))
