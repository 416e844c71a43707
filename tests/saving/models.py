"""What the saving tests store. `python -m tests.saving.models FOLDER` writes it as fixtures.

Each `format_N` folder was written by the release that introduced that format, and is never written again.
"""

import sys
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import nn
from torch.export import Dim

import bridge
from tests.helpers import run_onnx
from tests.onnx_models import normal, parse
from tests.programs import running_sum

GRAPH = """g (float[t, n, 3] x) => (y) {
    dropped = Dropout(x, rate)
    [encoder] all = LSTM<direction = "bidirectional", hidden_size = 2>(dropped, w, r)
    swapped = Transpose<perm = [0, 2, 1, 3]>(all)
    merged = Reshape(swapped, shape)
    [decoder] steps, h = GRU<hidden_size = 2>(merged, gru_w, gru_r)
    start = Gather(h, index)
    normed = BatchNormalization(start, scale, shift, mean, var)
    tail = Slice(merged, two, end, two)
    last = Scan<num_scan_inputs = 1, body = b (s, row) => (next) {
        m = MatMul(s, mix) next = Add(m, row) }>(normed, tail)
    total = ReduceSum<keepdims = 0>(last)
    positive = Greater(total, rate)
    chosen = If(positive) <then_branch = a () => (t) { t = Tanh(last) },
                           else_branch = b () => (e) { e = Neg(last) }>
    y = MatMul(chosen, head) }"""
SHAPES = {
    "w": (2, 8, 3),
    "r": (2, 8, 2),
    "gru_w": (1, 6, 4),
    "gru_r": (1, 6, 2),
    "mix": (2, 2),
    "head": (2, 3),
}
STORED = {name: normal(*shape) / 2 for name, shape in SHAPES.items()}
STORED |= {name: np.abs(normal(2, seed=i)) for i, name in enumerate(["scale", "shift", "mean", "var"])}
STORED |= {"rate": np.float32(0.25), "shape": [0, 0, -1], "index": 0, "two": [2], "end": [99]}
X = normal(5, 4, 3)


def converted():
    return bridge.to_torch(parse(GRAPH, **STORED))


def save_program(exported, path):
    for graph in (part for part in exported.graph_module.modules() if isinstance(part, torch.fx.GraphModule)):
        for node in graph.graph.nodes:
            node.meta.pop("stack_trace", None)  # it names this computer's folders
    torch.export.save(exported, path)


def write(folder):
    """Writes each kind of stored thing, and in expected.npz what each must compute from x."""
    torch.manual_seed(0)
    module, x = converted(), torch.from_numpy(X)
    safetensors.torch.save_file(module.state_dict(), folder / "weights.safetensors")
    torch.save(module, folder / "module.pt")
    module.to_folder(folder / "source", "Model")
    with torch.no_grad():
        exported = torch.export.export(
            module, (x[:3, :2].clone(),), dynamic_shapes=[{0: Dim.DYNAMIC, 1: Dim.DYNAMIC}]
        )
    save_program(exported, folder / "program.pt2")

    layers = nn.Sequential(nn.Conv1d(4, 4, 1), nn.Linear(3, 3), nn.LSTM(3, 2))
    expected = {"x": X, "converted": run_onnx(parse(GRAPH, **STORED), X)[0], "layers": layers(x)[0].detach()}
    torch.save(bridge.quantize(module, compute="int8"), folder / "quantized.pt")
    torch.save(bridge.quantize(layers), folder / "quantized_layers.pt")
    torch.save(bridge.accelerate(layers), folder / "layers.pt")
    stateful = running_sum([None, 4, 3])
    stateful(x)
    torch.save(stateful, folder / "stateful.pt")
    np.savez(folder / "expected.npz", **expected)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
