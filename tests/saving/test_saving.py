import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import bridge
from bridge._runtime import storage
from tests.helpers import assert_same, exported_onnx, outputs_of, run_onnx
from tests.saving import models

HERE = Path(__file__).parent
FORMATS = [HERE / f"format_{version}" for version in range(1, storage.FORMAT + 1)]


def test_what_this_and_every_earlier_release_stored_opens_without_the_source_frameworks(tmp_path):
    (fresh := tmp_path / "fresh").mkdir()
    models.write(fresh)
    command = [sys.executable, "-B", HERE / "load.py", fresh, *FORMATS]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stdout.split()[1::2] == ["fresh", *(folder.name for folder in FORMATS)], result.stderr


@pytest.mark.parametrize("folder", FORMATS, ids=lambda folder: folder.name)
def test_stored_weights_fit_a_new_conversion_and_a_stored_module_exports(folder):
    module, expected = models.converted(), [np.load(folder / "expected.npz")["converted"]]
    for tensor in module.state_dict().values():
        tensor.zero_()
    module.load_state_dict(safetensors.torch.load_file(folder / "weights.safetensors"))
    assert_same(outputs_of(module, models.X), expected)
    assert_same(
        run_onnx(exported_onnx(torch.load(folder / "module.pt", weights_only=False)), models.X), expected
    )


def test_a_module_from_a_newer_release_says_so():
    with pytest.raises(bridge.BridgeError, match="upgrade bridge"):
        storage.decode({"format": storage.FORMAT + 1}, torch.nn.Module())
