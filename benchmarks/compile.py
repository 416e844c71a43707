"""`bridge.compile` on one thread: single layers beside onnxruntime, and how compile time grows."""

import os
import tempfile
import time
from functools import partial

import numpy as np
import onnx.parser
import onnxruntime
import torch
from onnx import ModelProto, helper, numpy_helper
from timing import best_seconds

import bridge

RANDOM = np.random.default_rng(0)


def model_of(text: str, **shapes: tuple[int, ...]) -> ModelProto:
    graph = onnx.parser.parse_graph(text)
    for name, shape in shapes.items():
        values = RANDOM.standard_normal(shape, np.float32) * shape[-1] ** -0.5
        graph.initializer.append(numpy_helper.from_array(values.astype(np.float32), name))
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)


def lstm(hidden: int, batch: int, steps: int) -> ModelProto:
    state = f"float[1, {batch}, {hidden}]"
    text = f"""g (float[{steps}, {batch}, {hidden}] x, {state} h, {state} c) => (y, h2, c2) {{
        y, h2, c2 = LSTM<hidden_size = {hidden}>(x, w, r, b, "", h, c) }}"""
    return model_of(text, w=(1, 4 * hidden, hidden), r=(1, 4 * hidden, hidden), b=(1, 8 * hidden))


def custom_cell(hidden: int, steps: int) -> ModelProto:
    """A minimal gated unit, which no runtime has an op for."""
    row = f"float[1, {hidden}]"
    text = f"""g ({row} h, float[{steps}, 1, {hidden}] x) => (last, y) {{
        count = Constant<value = int64 {{{steps}}}>() go = Constant<value = bool {{1}}>()
        last, y = Loop<body = step (int64 i, bool more, {row} old) => (bool again, {row} new, {row} out) {{
            now = Gather(x, i) both = Concat<axis = 1>(now, old) sum = MatMul(both, w) gate = Sigmoid(sum)
            kept = Mul(gate, old) mixed = Concat<axis = 1>(now, kept) total = MatMul(mixed, r)
            candidate = Tanh(total) change = Sub(candidate, old) part = Mul(gate, change)
            new = Add(old, part) out = Identity(new) again = Identity(more) }}>(count, go, h) }}"""
    return model_of(text, w=(2 * hidden, hidden), r=(2 * hidden, hidden))


def chain(layers: int) -> ModelProto:
    """Widths vary, so that few kernels are alike."""
    widths = [8 + layer * 7 % 101 for layer in range(layers + 1)]
    nodes = " ".join(f"s{i} = MatMul(x{i}, w{i}) x{i + 1} = Tanh(s{i})" for i in range(layers))
    shapes = {f"w{i}": (widths[i], widths[i + 1]) for i in range(layers)}
    return model_of(f"g (float[1, {widths[0]}] x0) => (x{layers}) {{ {nodes} }}", **shapes)


def compare(title: str, model: ModelProto) -> None:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    feeds = {port.name: RANDOM.standard_normal(port.shape, np.float32) for port in session.get_inputs()}
    ours = partial(bridge.compile(bridge.to_torch(model)), *map(torch.from_numpy, feeds.values()))
    for found, expected in zip(ours(), session.run(None, feeds), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4)
    theirs, took = best_seconds({"theirs": partial(session.run, None, feeds), "ours": ours}, 1).values()
    print(f"| {title} | {took * 1e6:,.1f} | {theirs / took:.2f} |", flush=True)


def main() -> None:
    torch.set_num_threads(1)
    print("| Layer | µs | vs onnxruntime |\n|---|--:|--:|")
    for shape in ((128, 1, 1), (64, 1, 100), (128, 1, 100), (512, 1, 100), (128, 16, 100), (512, 16, 100)):
        compare("LSTM: hidden {}, batch {}, steps {}".format(*shape), lstm(*shape))
    compare("A custom cell in a Loop: hidden 128, steps 100", custom_cell(128, 100))
    print("\n| Nodes | First compile, s |\n|--:|--:|")
    for layers in (10, 100, 1000):
        module, start = bridge.to_torch(chain(layers)), time.perf_counter()
        bridge.compile(module, torch.zeros(1, 8))
        print(f"| {2 * layers:,} | {time.perf_counter() - start:.2f} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["XDG_CACHE_HOME"]:
        main()
