"""An LSTM from onnxruntime's `quantize_dynamic`: imported, exported again, and timed on one thread.

python -m benchmarks.onnx_int8_lstm
"""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnxruntime.quantization import quantize_dynamic

import bridge
from benchmarks.timing import best_seconds
from tests.helpers import onnxruntime_session, outputs_of
from tests.onnx_models import Stored, normal, one_node

STEPS, SIZE = 200, 256


def in_onnxruntime(model: onnx.ModelProto, x: np.ndarray) -> Callable[[], Any]:
    session = onnxruntime_session(model)
    return lambda: session.run(None, {"x0": x})


def main() -> None:
    torch.set_num_threads(1)
    x = normal(STEPS, 1, SIZE)
    weights = [Stored(normal(1, 4 * SIZE, SIZE, seed=seed) / (3 * SIZE) ** 0.5) for seed in (0, 1)]
    source = onnx.shape_inference.infer_shapes(one_node("LSTM", [x, *weights], outputs=3, hidden_size=SIZE))
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(source, Path(folder, "float.onnx"))
        quantize_dynamic(Path(folder, "float.onnx"), Path(folder, "int8.onnx"))
        quantized = onnx.load(Path(folder, "int8.onnx"))
    floats, rounding = bridge.to_torch(quantized), bridge.to_torch(quantized, compute="int8")
    runs = {
        "onnxruntime, the quantised file": in_onnxruntime(quantized, x),
        'onnxruntime, exported again with `compute="int8"`': in_onnxruntime(bridge.to_onnx(rounding), x),
        'bridge, `compute="int8"`': lambda: outputs_of(rounding, x),
        'bridge, `compute="float"`': lambda: outputs_of(floats, x),
        "onnxruntime, the float file": in_onnxruntime(source, x),
    }
    results = {name: run()[0] for name, run in runs.items()}
    times = best_seconds(runs, seconds=2)
    print("| Run | ms | Largest difference from the first row |\n|---|---:|---:|")
    for name, result in results.items():
        error = np.abs(result - next(iter(results.values()))).max()
        print(f"| {name} | {times[name] * 1e3:.2f} | {error:.1g} |")


if __name__ == "__main__":
    main()
