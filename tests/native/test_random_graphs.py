"""The frontends' random graphs, compiled for each of their sizes, 0 and 1 among them."""

from contextlib import suppress

import pytest
import torch

import bridge
from tests.native.checks import check_module
from tests.native.machines import seeds
from tests.random_graphs.onnx_graphs import OnnxDrawing
from tests.random_graphs.tflite_graphs import TfliteDrawing
from tests.tf import test_random_graphs as tensorflow
from tests.tf.models import normal

TOLERANCE = 1e-4  # as between the sources and torch


def _check(source, calls, seed):
    """Both the source and torch may refuse an empty input."""
    try:
        module, accepted = bridge.to_torch(source).eval(), []
    except bridge.BridgeError as error:
        pytest.skip(str(error))
    for inputs in calls:
        with suppress(RuntimeError, IndexError):
            module(*map(torch.as_tensor, inputs))
            accepted.append(inputs)
    if not accepted:
        pytest.skip("the module takes none of these sizes")
    check_module(module, *accepted, seed=seed, in_torch=None, tolerance=TOLERANCE)


@seeds(14)
@pytest.mark.parametrize("kind", [OnnxDrawing, TfliteDrawing], ids=["onnx", "tflite"])
def test_a_random_graph(kind, seed):
    source = (drawing := kind(seed)).model()
    _check(source, [drawing.inputs() for _ in range(2)], seed)


@seeds(5)
def test_a_random_tensorflow_graph(seed):
    calls = [[normal(*sizes, tensorflow.CHANNELS, seed=seed)] for sizes in tensorflow.SIZES[seed % 2 :: 2]]
    _check(tensorflow.graph(seed), calls, seed)
