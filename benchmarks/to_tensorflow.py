"""Times recurrent TensorFlow models beside their round trips through torch, and prints a Markdown table.

    python benchmarks/to_tensorflow.py [--seconds S]

Both sides are SavedModels, loaded again and run on one thread. Times are the least CPU time of one call.
"""

import argparse
import math
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf
from tf_keras import Input, Model, layers

import bridge

STEPS, INPUTS, CELLS = 100, 64, 128
LAYERS: dict[str, Callable[[], Any]] = {
    "LSTM": lambda: layers.LSTM(CELLS, return_sequences=True),
    "LSTM, last step only": lambda: layers.LSTM(CELLS),
    "GRU": lambda: layers.GRU(CELLS, return_sequences=True),
    "GRU, `reset_after=False`": lambda: layers.GRU(CELLS, return_sequences=True, reset_after=False),
    "bidirectional LSTM": lambda: layers.Bidirectional(layers.LSTM(CELLS, return_sequences=True)),
}


def saved_pair(layer: Any, folder: str) -> tuple[Any, Any]:
    x = Input([None, INPUTS])
    model, source = Model(x, layer(x)), tf.Module()
    source.weights = model.weights
    source.__call__ = tf.function(lambda x: model(x), input_signature=[tf.TensorSpec(x.shape)])
    tf.saved_model.save(source, f"{folder}/source")
    bridge.to_tensorflow(bridge.to_torch(model), path=f"{folder}/export")
    return tf.saved_model.load(f"{folder}/source"), tf.saved_model.load(f"{folder}/export")


def least_times(runs: list[Callable[[], Any]], seconds: float) -> list[float]:
    best, deadline = [math.inf] * len(runs), time.process_time() + seconds
    while time.process_time() < deadline:
        for i, run in enumerate(runs):
            start = time.process_time()
            run()
            best[i] = min(best[i], time.process_time() - start)
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=1.5, help="of timing for each row")
    seconds = parser.parse_args().seconds
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    print("| Layer | Batch | Source, ms | Export, ms | Export / source |\n|---|--:|--:|--:|--:|")
    for name, layer in LAYERS.items():
        with tempfile.TemporaryDirectory() as folder:
            models = saved_pair(layer(), folder)
        for batch in (1, 32):
            x = tf.random.stateless_normal([batch, STEPS, INPUTS], [0, 0])
            np.testing.assert_allclose(*(model(x) for model in models), atol=1e-5)
            source, export = least_times([partial(model, x) for model in models], seconds)
            print(
                f"| {name} | {batch} | {source * 1e3:.2f} | {export * 1e3:.2f} | {export / source:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
