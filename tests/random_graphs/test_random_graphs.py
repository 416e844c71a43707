"""Random graphs at dynamic sizes, 0 and 1 among them. The module and both exports must give what the
source's runtime gives.

`BRIDGE_TEST_GRAPHS=1000` tries that many of each format.
"""

import os
from contextlib import nullcontext, suppress

import pytest

import bridge
from tests.helpers import assert_same, exported_onnx, outputs_of
from tests.random_graphs.onnx_graphs import OnnxDrawing
from tests.random_graphs.runtimes import RejectedError, Runtimes
from tests.random_graphs.tflite_graphs import TfliteDrawing

SEEDS = range(int(os.environ.get("BRIDGE_TEST_GRAPHS", "50")))
# Torch, onnxruntime or LiteRT has no kernel for some empty inputs of these. It may fail, but not be wrong.
PARTIAL = {"conv", "pool", "resize", "recurrent", "pick", "softmax"}


@pytest.fixture(scope="module")
def run():
    runtimes = Runtimes()
    yield runtimes
    runtimes.worker.shutdown()


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", [OnnxDrawing, TfliteDrawing], ids=["onnx", "tflite"])
def test_a_random_graph(kind, seed, run):
    drawing, calls = kind(seed), []
    source = drawing.model()
    for inputs in (drawing.inputs() for _ in range(3)):
        with suppress(RejectedError):
            calls.append((inputs, run(source, inputs)))
    if not calls:
        pytest.skip("the source's runtime takes none of these sizes")
    module = bridge.to_torch(source)
    exports = exported_onnx(module), bridge.to_tflite(module)
    for inputs, wanted in calls:
        may_fail = PARTIAL.intersection(drawing.steps) and not all(x.size for x in (*inputs, *wanted))
        for export in (None, *exports):
            with suppress(RejectedError, RuntimeError, IndexError) if may_fail else nullcontext():
                got = outputs_of(module, *inputs) if export is None else run(export, inputs)
                assert_same(got, wanted, atol=1e-4)
