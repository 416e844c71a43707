"""Stored modules with exact integer ops, calibrated grids or a tokenizer."""

import pytest
import torch

from tests.saving import added_kinds
from tests.saving.test_saving import FORMATS


@pytest.mark.parametrize("folder", FORMATS[1:], ids=lambda folder: folder.name)
@pytest.mark.parametrize("kind", added_kinds.KINDS, ids=lambda kind: kind.__name__)
def test_a_stored_module_and_its_weights_give_their_numbers(folder, kind):
    stored = torch.load(folder / "added_kinds" / f"{kind.__name__}.pt", weights_only=False)
    fresh, _ = kind()
    for weight in fresh.parameters():
        weight.data.zero_()
    fresh.load_state_dict(stored["weights"])
    for module in (stored["module"], fresh):
        torch.testing.assert_close(module(stored["x"]), stored["y"])
