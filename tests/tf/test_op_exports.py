"""Each op's cases as TFLite files and as native code. `BRIDGE_ALL_CASES=1` runs more than a sample."""

import numpy as np
import pytest
import torch

import bridge
from tests.helpers import ALL_CASES, assert_same, outputs_of
from tests.tf import argument_cases, image_cases, sparse_cases  # noqa: F401  (they add to CASES)
from tests.tf.models import arrays, tf, traced
from tests.tf.op_cases import CASES
from tests.tflite.models import LiteRT

SAMPLE = "Mfcc MatrixInverse SparseFillEmptyRows Unique NonMaxSuppressionV5 CropAndResize"
BEYOND_TFLITE = {("Cast", 3): "float64", ("Cast", 4): "float16", ("IdentityN", 1): "float64"}
BEYOND_TFLITE |= {("Pad", 2): "Fourier transform must be fixed", ("RightShift", 1): "uint64"}
ALL = [(name, i) for name in CASES for i in range(len(CASES[name]))]
CHOSEN = ALL if ALL_CASES else [(name, i) for name, i in ALL if name in SAMPLE.split()]


def finite(x):
    """LiteRT's arithmetic gives the largest float for an infinity."""
    return np.nan_to_num(x, nan=np.nan)


@pytest.mark.parametrize(("name", "number"), CHOSEN)
def test_op_keeps_tensorflows_values(name, number):
    case = CASES[name][number]
    expected = arrays(case.function(*map(tf.constant, case.inputs)))
    module = bridge.to_torch(traced(case.function, *case.inputs))
    assert_same(outputs_of(bridge.compile(module), *map(torch.tensor, case.inputs)), expected, case.atol)
    if (name, number) in BEYOND_TFLITE:
        with pytest.raises(bridge.BridgeError, match=BEYOND_TFLITE[name, number]):
            bridge.to_tflite(module)
    else:
        results = LiteRT(bridge.to_tflite(module))(*case.inputs)
        assert_same(list(map(finite, results)), list(map(finite, expected)), case.atol)
