"""Each recurrent model in a folder beside its own runtime, eager and compiled, on one thread.

Each subfolder holds a model, `io.npz` with inputs `in0`, `in1`... and `case.json` with `model`, `format`,
`recurrent`, `inputs`, `outputs` and `atol`.
"""

import argparse
import fnmatch
import json
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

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

    import tensorflow as tf

    from bridge._verify import tf_runner
    from bridge.frontends import formats
    from bridge.frontends.request import Request

    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    request = Request(**cut(case))
    model = tf_runner.opened(path, request)
    runner = tf_runner.as_source(model, request, formats.read(model, request).signature)
    runner.reset()
    return "TensorFlow", lambda: runner(arrays)


def cut(case: dict[str, Any]) -> dict[str, Any]:
    return {key: case[key] for key in ("inputs", "outputs") if case["format"] == "graphdef"}


def fastest(contenders: list[Callable[[], Any]], seconds: float) -> list[float]:
    best, end = [np.inf] * len(contenders), time.perf_counter() + seconds
    while time.perf_counter() < end:
        for i, run in enumerate(contenders):
            for _ in range(3):
                start = time.perf_counter()
                run()
                best[i] = min(best[i], time.perf_counter() - start)
    return best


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
        source, *ours = fastest([theirs, lambda: eager(*tensors), lambda: compiled(*tensors)], seconds)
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
