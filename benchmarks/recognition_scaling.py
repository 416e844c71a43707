"""Converts an LSTM unrolled in TensorFlow at several lengths, and prints a Markdown table of the cost.

    python benchmarks/recognition_scaling.py [STEPS ...]

Times are CPU time. Memory is the peak of Python's allocations, from a second conversion.
"""

import argparse
import gc
import time
import tracemalloc
from typing import Any

import numpy as np
import tensorflow as tf

import bridge

INPUTS, CELLS = 32, 128


def unrolled_lstm(steps: int) -> Any:
    """A frozen GraphDef, as `static_rnn` spells a `BasicLSTMCell`."""
    random = np.random.default_rng(0)
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, [None, steps, INPUTS], "x")
        kernel = tf.constant(
            random.normal(0, 0.1, (INPUTS + CELLS, 4 * CELLS)), tf.float32, name="cell/kernel"
        )
        bias = tf.constant(random.normal(0, 0.1, 4 * CELLS), tf.float32, name="cell/bias")
        h = c = tf.zeros([tf.shape(x)[0], CELLS])
        outputs = []
        for step in tf.unstack(x, axis=1):
            i, g, f, o = tf.split(tf.nn.bias_add(tf.concat([step, h], 1) @ kernel, bias), 4, 1)
            c = c * tf.sigmoid(f + 1.0) + tf.sigmoid(i) * tf.tanh(g)
            h = tf.tanh(c) * tf.sigmoid(o)
            outputs.append(h)
        tf.stack(outputs, 1, "y")
    return graph.as_graph_def()


def seconds_to_convert(model: Any, fuse: bool) -> float:
    gc.collect()
    start = time.process_time()
    bridge.to_torch(model, outputs=["y:0"], fuse=fuse)
    return time.process_time() - start


def row(steps: int) -> str:
    model = unrolled_lstm(steps)
    fused, unfused = (min(seconds_to_convert(model, fuse) for _ in range(2)) for fuse in (True, False))
    tracemalloc.start()
    module = bridge.to_torch(model, outputs=["y:0"])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    calls = sum(node.op.startswith("call") for node in module.graph.nodes)
    return (
        f"| {steps:,} | {len(model.node):,} | {calls} | {fused:.2f} | {fused / steps * 1e3:.1f} "
        f"| {peak / 1e6:.1f} | {peak / steps / 1e3:.0f} | {unfused:.2f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("steps", nargs="*", type=int, default=[100, 300, 1000])
    lengths = parser.parse_args().steps
    seconds_to_convert(unrolled_lstm(2), fuse=True)  # imports the frontend
    print(
        "| Steps | Source nodes | Calls | Seconds | ms per step | Peak MB | kB per step | Seconds unfused |"
    )
    print("|--:|--:|--:|--:|--:|--:|--:|--:|")
    for steps in lengths:
        print(row(steps), flush=True)


if __name__ == "__main__":
    main()
