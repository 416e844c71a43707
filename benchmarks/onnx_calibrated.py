"""A convolutional model from onnxruntime's `quantize_static`, and its export from bridge, on one thread.

python -m benchmarks.onnx_calibrated
"""

from functools import partial

import numpy as np
import onnxruntime

import bridge
from benchmarks.timing import best_seconds
from tests.onnx_models import normal
from tests.quantization.calibration import FORMS, calibrated

SIZE, WIDTH = 96, 64


def main() -> None:
    options, inputs = onnxruntime.SessionOptions(), {"x": normal(1, 3, SIZE, SIZE, seed=9)}
    options.intra_op_num_threads = 1
    print("| Form | Source, ms | Round trip, ms | Ratio | Largest difference |\n|---|---:|---:|---:|---:|")
    for form in FORMS:
        source = calibrated(form, SIZE, WIDTH)
        models = {"source": source, "again": bridge.to_onnx(bridge.to_torch(source))}
        runs = {
            name: partial(onnxruntime.InferenceSession(model.SerializeToString(), options).run, None, inputs)
            for name, model in models.items()
        }
        error = np.abs(runs["source"]()[0] - runs["again"]()[0]).max()
        before, after = best_seconds(runs, seconds=2).values()
        print(f"| {form} | {before * 1e3:.3f} | {after * 1e3:.3f} | {after / before:.2f} | {error:.1g} |")


if __name__ == "__main__":
    main()
