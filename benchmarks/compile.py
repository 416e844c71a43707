"""`bridge.compile` on one thread: layers beside onnxruntime, how compile time grows, and dynamic sizes."""

import argparse
import os
import tempfile
import time
from functools import partial
from statistics import geometric_mean

import numpy as np
import onnx.parser
import onnxruntime
import torch
from onnx import ModelProto, helper, numpy_helper
from timing import best_seconds

import bridge

RANDOM = np.random.default_rng(0)
SAMPLED_SIZES = ((1, 10), (1, 100), (2, 33), (3, 64), (5, 17), (8, 200))  # batch and steps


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


def tagger() -> ModelProto:
    text = """g (float[batch, steps, 64] x) => (y) {
        rows = Transpose<perm = [1, 0, 2]>(x)
        both = LSTM<hidden_size = 128, direction = "bidirectional">(rows, w, r)
        joined = Transpose<perm = [2, 0, 1, 3]>(both) shape = Constant<value = int64[3] {0, 0, -1}>()
        flat = Reshape(joined, shape) scores = MatMul(flat, out) y = Softmax(scores) }"""
    return model_of(text, w=(2, 512, 64), r=(2, 512, 128), out=(256, 20))


def convolutions() -> ModelProto:
    text = """g (float[batch, steps, 64] x) => (y) {
        a = Transpose<perm = [0, 2, 1]>(x) b = Conv<pads = [2, 2]>(a, w) c = Relu(b)
        d = MaxPool<kernel_shape = [3], strides = [2], pads = [1, 1]>(c)
        e = Conv<auto_pad = "SAME_UPPER", strides = [2]>(d, v) f = Relu(e) y = GlobalAveragePool(f) }"""
    return model_of(text, w=(128, 64, 5), v=(128, 128, 3))


def attention() -> ModelProto:
    """A transformer's layer, with four heads."""
    text = """g (float[batch, steps, 64] x) => (y) {
        heads = Constant<value = int64[4] {0, 0, 4, -1}>() rows = Constant<value = int64[3] {0, 0, -1}>()
        q0 = MatMul(x, wq) q1 = Reshape(q0, heads) q = Transpose<perm = [0, 2, 1, 3]>(q1)
        k0 = MatMul(x, wk) k1 = Reshape(k0, heads) k = Transpose<perm = [0, 2, 3, 1]>(k1)
        v0 = MatMul(x, wv) v1 = Reshape(v0, heads) v = Transpose<perm = [0, 2, 1, 3]>(v1)
        scores = MatMul(q, k) shares = Softmax(scores) mixed = MatMul(shares, v)
        back = Transpose<perm = [0, 2, 1, 3]>(mixed) flat = Reshape(back, rows) out = MatMul(flat, wo)
        sum = Add(x, out) normal = LayerNormalization(sum, gain) wide = MatMul(normal, up) kept = Relu(wide)
        narrow = MatMul(kept, down) y = Add(normal, narrow) }"""
    shapes = dict.fromkeys(("wq", "wk", "wv"), (64, 128))
    return model_of(text, **shapes, wo=(128, 64), gain=(64,), up=(64, 256), down=(256, 64))


def dynamic_sizes(title: str, model: ModelProto, batches: range) -> None:
    """100 lengths, and then some of them beside a function that is compiled for those sizes alone."""
    fast, start = bridge.compile(module := bridge.to_torch(model)), time.perf_counter()
    for steps in RANDOM.permutation(200)[:100] + 1:
        fast(torch.randn(RANDOM.choice(batches), steps, 64))
    took, ratios = time.perf_counter() - start, {}
    for batch, steps in SAMPLED_SIZES:
        x = torch.randn(min(batch, batches[-1]), steps, 64)
        runs = {"dynamic": partial(fast, x), "fixed": partial(bridge.compile(module, x), x)}
        torch.testing.assert_close(runs["dynamic"](), runs["fixed"]())
        dynamic, fixed = best_seconds(runs, 0.05).values()
        ratios[x.shape[:2]] = dynamic / fixed
    worst = max(ratios, key=ratios.__getitem__)
    cells = f"{len(fast._functions.kept)} | {took:.1f} | {geometric_mean(ratios.values()):.2f}"
    print(f"| {title} | {batches[-1]} | {cells} | {ratios[worst]:.2f} at {list(worst)} |", flush=True)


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


def layers() -> None:
    print("| Layer | µs | vs onnxruntime |\n|---|--:|--:|")
    for shape in ((128, 1, 1), (64, 1, 100), (128, 1, 100), (512, 1, 100), (128, 16, 100), (512, 16, 100)):
        compare("LSTM: hidden {}, batch {}, steps {}".format(*shape), lstm(*shape))
    compare("A custom cell in a Loop: hidden 128, steps 100", custom_cell(128, 100))


def compile_times() -> None:
    print("| Nodes | First compile, s |\n|--:|--:|")
    for layers in (10, 100, 1000):
        module, start = bridge.to_torch(chain(layers)), time.perf_counter()
        bridge.compile(module, torch.zeros(1, 8))
        print(f"| {2 * layers:,} | {time.perf_counter() - start:.2f} |", flush=True)


def sizes() -> None:
    print("| Model | Largest batch | Functions | 100 calls, s | Time vs fixed sizes | At worst |")
    print("|---|--:|--:|--:|--:|--:|")
    for title, model in {
        "BiLSTM": tagger(),
        "Convolutions": convolutions(),
        "Attention": attention(),
    }.items():
        for batches in (range(1, 2), range(1, 9)):
            dynamic_sizes(title, model, batches)


def main() -> None:
    tables = {table.__name__: table for table in (layers, compile_times, sizes)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=tables)
    only = parser.parse_args().only
    torch.set_num_threads(1)
    for name in [only] if only else tables:
        tables[name]()
        print()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["XDG_CACHE_HOME"]:
        main()
