"""Times recurrent TensorFlow and Keras models, fused, beside TensorFlow, and prints a Markdown table.

    python benchmarks/recognition_models.py FOLDER [--seconds 1]

FOLDER has a folder for each model, with an io.npz that holds its inputs as in0, in1 and so on, and a
case.json that gives "model" (the file), "format", "recurrent", and a GraphDef's "inputs" and "outputs".
Both runtimes get one thread. Above 1, the ratio means that bridge is faster.
"""

import argparse
import json
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
import torch

import bridge
from bridge.frontends.request import Request
from bridge.frontends.tf.sources import open_file

Call = Callable[[], Any]
ROUNDS = 5


def graph_call(path: Path, case: dict[str, Any], inputs: Sequence[np.ndarray]) -> Call:
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(tf.compat.v1.GraphDef.FromString(path.read_bytes()), name="")
    config = tf.compat.v1.ConfigProto(intra_op_parallelism_threads=1, inter_op_parallelism_threads=1)
    call = tf.compat.v1.Session(graph=graph, config=config).make_callable(case["outputs"], case["inputs"])
    return lambda: call(*inputs)


def saved_model_call(path: Path, case: dict[str, Any], inputs: Sequence[np.ndarray]) -> Call:
    model, feeds = (
        tf.saved_model.load(str(path)),
        dict(zip(case["inputs"], map(tf.constant, inputs), strict=True)),
    )
    return lambda: model.signatures["serving_default"](**feeds)


def keras_call(path: Path, case: dict[str, Any], inputs: Sequence[np.ndarray]) -> Call:
    """As a traced function, which is Keras at its fastest without XLA. Keras alone refuses most old files."""
    model, tensors = open_file(path, Request()), list(map(tf.constant, inputs))
    function = tf.function(lambda *x: model(list(x) if x[1:] else x[0])).get_concrete_function(*tensors)
    return lambda: function(*tensors)


SOURCES = {"graphdef": graph_call, "saved_model": saved_model_call, "keras": keras_call}


def milliseconds(calls: Sequence[Call], seconds: float) -> list[float]:
    """Each call's best time, which other work on the machine disturbs least. They take turns."""
    samples: list[list[float]] = [[] for _ in calls]
    for _ in range(ROUNDS):
        for call, times in zip(calls, samples, strict=True):
            call()
            end = time.perf_counter() + seconds / ROUNDS
            while (start := time.perf_counter()) < end:
                call()
                times.append(time.perf_counter() - start)
    return [min(times) * 1e3 for times in samples]


def row(folder: Path, case: dict[str, Any], seconds: float) -> str:
    path, arrays = folder / case["model"], np.load(folder / "io.npz")
    inputs = [arrays[f"in{i}"] for i in range(len(case["inputs"]))]
    tensors = list(map(torch.from_numpy, inputs))
    cut = {key: case[key] for key in ("inputs", "outputs") if case["format"] == "graphdef"}
    fused, unfused = (bridge.to_torch(path, fuse=fuse, **cut) for fuse in (True, False))
    calls = [SOURCES[case["format"]](path, case, inputs), lambda: fused(*tensors), lambda: unfused(*tensors)]
    with torch.no_grad():
        theirs, ours, plain = milliseconds(calls, seconds)
    shape = " x ".join(map(str, inputs[0].shape))
    return f"| {folder.name} | {shape} | {theirs:.2f} | {ours:.2f} | {theirs / ours:.1f} | {plain:.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seconds", type=float, default=1.0, help="spent on each measurement")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    tf.config.set_visible_devices([], "GPU")
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    print("| Model | Input | TensorFlow, ms | Fused, ms | Ratio | Unfused, ms |")
    print("|---|---|--:|--:|--:|--:|")
    for path in sorted(arguments.folder.glob("*/case.json")):
        case = json.loads(path.read_text())
        if case["format"] in SOURCES and case["recurrent"] != "none":
            print(row(path.parent, case, arguments.seconds), flush=True)


if __name__ == "__main__":
    main()
