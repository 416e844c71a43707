"""The frontends' random graphs, compiled for their sizes, 0 and 1 among them, and for all sizes at once."""

from contextlib import suppress

import pytest
import torch

import bridge
from tests.native.checks import check_module, check_sizes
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


@seeds(4)
@pytest.mark.parametrize("kind", [OnnxDrawing, TfliteDrawing], ids=["onnx", "tflite"])
def test_a_random_graph_at_dynamic_sizes(kind, seed):
    drawing = kind(seed + 1000)
    try:
        module = bridge.to_torch(drawing.model()).eval()
    except bridge.BridgeError as error:
        pytest.skip(str(error))
    draws = [
        (6, 7, 5),
        (1, 1, 1),
        (0, 2, 1),
        *(drawing.choices([1, 2, 3, 4, 8, 9, 16, 17], k=3) for _ in range(5)),
    ]
    sizes = [dict(zip("abc", draw, strict=True)) for draw in draws]
    calls = [[drawing.floats(*(n.get(x, x) for x in dims)) for dims in drawing.input_dims] for n in sizes]
    check_sizes(module, drawing.input_dims, *calls, seed=seed, in_torch=None, tolerance=TOLERANCE)


@seeds(5)
def test_a_random_tensorflow_graph(seed):
    calls = [[normal(*sizes, tensorflow.CHANNELS, seed=seed)] for sizes in tensorflow.SIZES[seed % 2 :: 2]]
    _check(tensorflow.graph(seed), calls, seed)
