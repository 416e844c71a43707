"""Move models into PyTorch and out again, with every LSTM on one fast op."""

from bridge import nn
from bridge._api import accelerate, quantize, to_onnx, to_tflite, to_torch
from bridge._errors import BridgeError
from bridge._runtime import recurrent_ops as _recurrent_ops  # noqa: F401  (registers the ops)
from bridge._runtime.backends import use_backend
from bridge._runtime.state import reset_state

__all__ = [
    "BridgeError",
    "accelerate",
    "nn",
    "quantize",
    "reset_state",
    "to_onnx",
    "to_tflite",
    "to_torch",
    "use_backend",
]
