"""Runs a SavedModel that `to_tensorflow` has just written."""

from pathlib import Path

import numpy as np

from bridge._runtime.module import ConvertedModule
from bridge._verify.runner import Arrays, Runner
from bridge._verify.torch_runner import Torch
from bridge.frontends.tf.tensorflow import quietly, tf


class Exported(Runner):
    runtime = "TensorFlow"

    def __init__(self, folder: Path, module: ConvertedModule) -> None:
        """`module` is what it was made from. A signature would not tell the order of the tensors."""
        with quietly():
            self._model = tf.saved_model.load(str(folder))
        inputs, outputs = module.current_signature()
        self.names, self.dims = ([port.name for port in inputs], outputs), [port.dims for port in inputs]
        with Torch(module) as eager:
            self.rounds = eager.rounds

    def reset(self) -> None:
        self._model.reset_state()

    def __call__(self, inputs: Arrays) -> Arrays:
        with tf.device("CPU"):  # a GPU may multiply in TF32
            return [np.array(y) for y in tf.nest.flatten(self._model(*inputs))]
