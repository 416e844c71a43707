"""Each model in a folder beside its own runtime, under `bridge.compile` and eager, on one thread.

Each subfolder holds a model, `io.npz` with inputs `in0`, `in1`... and `case.json` with `model`, `format`,
`inputs`, `outputs` and `atol`.
"""

import argparse
import copy
import fnmatch
import gc
import json
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from timing import best_seconds

import bridge


def own_runtime(path: Path, case: dict[str, Any], arrays: list[np.ndarray]) -> tuple[str, Callable[[], Any]]:
    if case["format"] == "onnx":
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        session = onnxruntime.InferenceSession(path, options)
        feeds = dict(zip(case["inputs"], arrays, strict=True))
        return "onnxruntime", lambda: session.run(None, feeds)
    if case["format"] == "tflite":
        from ai_edge_litert.interpreter import Interpreter

        interpreter = Interpreter(str(path), num_threads=1)
        for spec, array in zip(interpreter.get_input_details(), arrays, strict=True):
            if tuple(spec["shape"]) != array.shape:
                interpreter.resize_tensor_input(spec["index"], array.shape)
        interpreter.allocate_tensors()
        inputs = [spec["index"] for spec in interpreter.get_input_details()]
        outputs = [spec["index"] for spec in interpreter.get_output_details()]

        def run() -> list[np.ndarray]:
            for index, array in zip(inputs, arrays, strict=True):
                interpreter.set_tensor(index, array)
            interpreter.invoke()
            return [interpreter.get_tensor(index) for index in outputs]

        return "LiteRT", run

    return "TensorFlow", in_tensorflow(path, case, arrays)


def in_tensorflow(path: Path, case: dict[str, Any], arrays: list[np.ndarray]) -> Callable[[], Any]:
    """A session's callable, a signature, or a traced function, which is Keras at its fastest without XLA."""
    import tensorflow as tf

    from bridge.frontends.request import Request
    from bridge.frontends.tf.sources import open_file

    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    if case["format"] == "graphdef":
        with tf.Graph().as_default() as graph:
            tf.import_graph_def(tf.compat.v1.GraphDef.FromString(path.read_bytes()), name="")
        config = tf.compat.v1.ConfigProto(intra_op_parallelism_threads=1, inter_op_parallelism_threads=1)
        call = tf.compat.v1.Session(graph=graph, config=config).make_callable(case["outputs"], case["inputs"])
        return lambda: call(*arrays)
    tensors = list(map(tf.constant, arrays))
    if case["format"] == "saved_model":
        saved, feeds = tf.saved_model.load(str(path)), dict(zip(case["inputs"], tensors, strict=True))
        return lambda: saved.signatures["serving_default"](**feeds)
    model = open_file(path, Request())  # Keras alone refuses most old files
    function = tf.function(lambda *x: model(list(x) if x[1:] else x[0])).get_concrete_function(*tensors)
    return lambda: function(*tensors)


def cut(case: dict[str, Any]) -> dict[str, Any]:
    return {key: case[key] for key in ("inputs", "outputs") if case["format"] == "graphdef"}


class Row(NamedTuple):
    runtime: str
    ratios: dict[str, float]
    text: str


def row(folder: Path, case: dict[str, Any], options: argparse.Namespace) -> Row:
    stored = np.load(folder / "io.npz")
    arrays = [stored[f"in{i}"] for i in range(len(case["inputs"]))]
    tensors = [torch.from_numpy(array) for array in arrays]
    runtime, theirs = own_runtime(folder / case["model"], case, arrays)
    eager = bridge.to_torch(folder / case["model"], **cut(case))
    compile_seconds = []
    with tempfile.TemporaryDirectory() as empty, mock.patch.dict(os.environ, XDG_CACHE_HOME=empty):
        for _ in ("at first", "from the cache"):
            gc.collect()  # or a collection of every earlier model's objects may fall inside
            start = time.perf_counter()
            native = bridge.compile(eager, tensors)
            compile_seconds.append(time.perf_counter() - start)
    modules = {"native": native, "eager": eager}
    if options.inductor:
        torch.compiler.reset()
        modules["inductor"] = torch.compile(copy.deepcopy(eager), fullgraph=True)
    for module in modules.values():
        results = module(*tensors)
        for i, result in enumerate([results] if isinstance(results, torch.Tensor) else results):
            np.testing.assert_allclose(result.double(), stored[f"out{i}"], atol=case["atol"][i], rtol=0)
    runs = {"source": theirs} | {name: partial(module, *tensors) for name, module in modules.items()}
    times = best_seconds(runs, options.seconds)
    ratios = {name: times["source"] / times[name] for name in modules}
    (version,) = native._functions.kept.values()
    plan = version.function.plan
    cells = [
        f"{times['source'] * 1e6:,.1f}",
        *(f"{ratio:.2f}" for ratio in ratios.values()),
        " / ".join(f"{took * 1e6:,.1f}" for took in percentiles(runs["native"], options.seconds / 2)),
        " / ".join(f"{took:.2f}" for took in compile_seconds),
        f"{plan.listing.arena / 1024:,.0f} ({plan.listing.arena / max(plan.listing.peak, 1):.2f})",
    ]
    return Row(runtime, ratios, f"| {folder.name} | {runtime} | {' | '.join(cells)} |")


def percentiles(run: Callable[[], Any], seconds: float) -> list[float]:
    """The median and the 99th percentile of consecutive calls."""
    ticks = [time.perf_counter()]
    while ticks[-1] < ticks[0] + seconds or len(ticks) <= 100:
        run()
        ticks.append(time.perf_counter())
    return np.percentile(np.diff(ticks), [50, 99]).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument("--seconds", type=float, default=1.5)
    parser.add_argument("--inductor", action="store_true", help="time torch.compile too, which takes minutes")
    options = parser.parse_args()
    torch.set_num_threads(1)
    bridge.compile(torch.nn.Identity())  # imports the compiler
    titles = ["µs there", "Compiled", "Eager", *["`torch.compile`"] * options.inductor]
    titles += ["Median / p99, µs", "Compile / cached, s", "Arena, KiB (of peak)"]
    print(f"| Model | Its runtime | {' | '.join(titles)} |\n|---|---|{'--:|' * len(titles)}")
    rows = []
    for path in sorted(options.folder.glob("*/case.json")):
        if any(fnmatch.fnmatch(path.parent.name, pattern) for pattern in options.patterns):
            with torch.no_grad():
                rows.append(row(path.parent, json.loads(path.read_text()), options))
            print(rows[-1].text, flush=True)
    for title, wanted in (("onnxruntime and LiteRT", False), ("TensorFlow", True)):
        group = [row.ratios for row in rows if (row.runtime == "TensorFlow") == wanted]
        for name in group[0] if group else ():
            ratios = [ratios[name] for ratios in group]
            print(f"{name} against {title}: mean {geometric_mean(ratios):.2f}, worst {min(ratios):.2f}")


if __name__ == "__main__":
    main()
