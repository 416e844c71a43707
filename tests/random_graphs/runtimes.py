"""Runs models in another process, because a runtime may abort on an empty tensor."""

import faulthandler
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from tests.helpers import run_onnx
from tests.tflite.models import LiteRT


class RejectedError(Exception):
    """The runtime raised an error, or died."""


def _run(model, inputs):
    try:
        return LiteRT(model)(*inputs) if isinstance(model, bytes) else run_onnx(model, *inputs)
    except Exception as error:  # onnxruntime's errors have no common base
        raise RejectedError(str(error)) from None


class Runtimes:
    def __init__(self):
        self._start()

    def _start(self):
        self.worker = ProcessPoolExecutor(1, multiprocessing.get_context("fork"), faulthandler.disable)

    def __call__(self, model, inputs):
        try:
            return self.worker.submit(_run, model, inputs).result()
        except BrokenProcessPool:
            self._start()
            raise RejectedError("the runtime died") from None
