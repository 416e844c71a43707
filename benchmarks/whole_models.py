"""Each recurrent model in a folder beside its own runtime, eager and compiled, on one thread.

Each subfolder holds a model, `io.npz` with inputs `in0`, `in1`... and `case.json` with `model`, `format`,
`recurrent`, `inputs`, `outputs` and `atol`.
"""

import argparse
import fnmatch
import json
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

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


def busiest_ops(module: Any, tensors: list[torch.Tensor]) -> str:
    with torch.profiler.profile() as trace:
        for _ in range(10):
            module(*tensors)
    times, calls = Counter[str](), 0
    for event in trace.events():
        if event.cpu_parent is None:
            times[event.name.removeprefix("aten::")] += event.cpu_time_total
            calls += 1
    shares = ", ".join(f"{name} {100 * took / times.total():.0f}%" for name, took in times.most_common(3))
    return f"{calls // 10} calls: {shares}"


def row(folder: Path, case: dict[str, Any], seconds: float) -> str:
    stored = np.load(folder / "io.npz")
    arrays = [stored[f"in{i}"] for i in range(len(case["inputs"]))]
    tensors = [torch.from_numpy(array) for array in arrays]
    runtime, theirs = own_runtime(folder / case["model"], case, arrays)
    torch.compiler.reset()
    eager = bridge.to_torch(folder / case["model"], **cut(case))
    compiled = torch.compile(bridge.to_torch(folder / case["model"], **cut(case)), fullgraph=True)
    with torch.no_grad():
        for module in (eager, compiled):
            results = module(*tensors)
            for i, result in enumerate([results] if isinstance(results, torch.Tensor) else results):
                np.testing.assert_allclose(result.double(), stored[f"out{i}"], atol=case["atol"][i], rtol=0)
            module(*tensors)
        runs = {"source": theirs, "eager": lambda: eager(*tensors), "compiled": lambda: compiled(*tensors)}
        source, *ours = best_seconds(runs, seconds).values()
        ratios = " | ".join(f"{source / took:.2f}" for took in ours)
        return (
            f"| {folder.name} | {runtime} | {source * 1e6:,.0f} | {ratios} | {busiest_ops(eager, tensors)} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument("--seconds", type=float, default=1.5)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print("| Model | Its runtime | µs there | Eager | Compiled | Where eager time goes |")
    print("|---|---|--:|--:|--:|---|")
    for path in sorted(arguments.folder.glob("*/case.json")):
        case = json.loads(path.read_text())
        if case["recurrent"] != "none" and any(
            fnmatch.fnmatch(path.parent.name, p) for p in arguments.patterns
        ):
            print(row(path.parent, case, arguments.seconds), flush=True)


if __name__ == "__main__":
    main()
