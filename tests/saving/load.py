"""Opens a folder of stored things in a process that cannot import any source framework."""

import importlib
import sys
from pathlib import Path

import numpy as np
import torch

sys.modules.update(dict.fromkeys(["onnx", "onnxruntime", "tensorflow", "keras", "ai_edge_litert"]))
import bridge  # noqa: E402

for folder in map(Path, sys.argv[1:]):
    expected = {name: torch.from_numpy(array) for name, array in np.load(folder / "expected.npz").items()}
    x = expected["x"]
    sys.path.insert(0, str(folder.parent))
    modules = {path.stem: torch.load(path, weights_only=False) for path in folder.glob("*.pt")}
    source = importlib.import_module(f"{folder.name}.source").Model()
    for module in (modules["module"], source, torch.export.load(folder / "program.pt2").module()):
        torch.testing.assert_close(module(x), expected["converted"])
    assert sorted(source.state_dict()) == sorted(modules["module"].state_dict())
    torch.testing.assert_close(modules["layers"](x)[0], expected["layers"])
    torch.testing.assert_close(modules["quantized"](x), expected["converted"], atol=2e-2, rtol=0)
    torch.testing.assert_close(modules["quantized_layers"](x)[0], expected["layers"], atol=2e-2, rtol=0)
    torch.testing.assert_close(modules["stateful"](x), 2 * x)
    bridge.reset_state(modules["stateful"])
    torch.testing.assert_close(modules["stateful"](x), x)
    print("opened", folder.name)
