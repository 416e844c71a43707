"""Fine-tuned weights, copied back into Keras."""

import keras
import numpy as np
import pytest
import tf_keras
import torch

import bridge
from tests.helpers import ALL_CASES, assert_same, outputs_of
from tests.tf.models import normal, randomised


def tuned(module):
    with torch.no_grad():
        for tensor in module.state_dict().values():
            tensor += torch.rand_like(tensor) * 0.1
    return module


def layered(library):
    layers, x = library.layers, library.Input([None, 4])
    y = layers.BatchNormalization()(layers.SeparableConv1D(5, 2)(layers.Conv1D(3, 2, padding="same")(x)))
    y = layers.Bidirectional(layers.GRU(3, return_sequences=True))(y)
    shared = layers.Dense(2)
    return randomised(library.Model(x, shared(shared(layers.LSTM(2)(y)))))


@pytest.mark.parametrize(("library", "fuse"), [(keras, True), *[(tf_keras, False)] * ALL_CASES])
def test_every_weight_goes_back(library, fuse):
    model, x = layered(library), normal(2, 5, 4)
    before, module = model.get_weights(), tuned(bridge.to_torch(model, fuse=fuse))
    assert bridge.update_keras(model, module).ok
    assert_same([np.array(model(x))], outputs_of(module, x))
    assert all((old != new).all() for old, new in zip(before, model.get_weights(), strict=True))
    for key, tensor in bridge.to_torch(model, fuse=fuse).state_dict().items():
        assert torch.equal(tensor, module.state_dict()[key]), key


def dense():
    x, offset = keras.Input([4]), np.float32([1, 2, 3])
    return randomised(keras.Model(x, keras.layers.Dense(3, name="head")(x) * offset))


def hooked(module):
    module.register_forward_hook(lambda _, inputs, y: y + 1)
    with torch.no_grad():
        module.head_kernel += 1
    return module


@pytest.mark.parametrize(
    ("change", "message"),
    [(bridge.quantize, "cannot map 'head_"), (tuned, "cannot map .* no values"), (hooked, "model differs")],
)
def test_what_cannot_go_back_changes_nothing(change, message):
    before = (model := dense()).get_weights()
    with pytest.raises(bridge.BridgeError, match=message):
        bridge.update_keras(model, change(bridge.to_torch(model)))
    assert_same(model.get_weights(), before, atol=0, rtol=0)
