"""Builds Keras models for tests."""

from tests.onnx_models import normal


def built(keras, inputs, outputs, scale=0.5):
    """A model in which no weight, bias or not, is zero."""
    model = keras.Model(inputs, outputs)
    model.set_weights([normal(*w.shape, seed=i) * scale for i, w in enumerate(model.get_weights())])
    return model
