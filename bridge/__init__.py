"""Move models into PyTorch and out again, with every LSTM on one fast op."""

from bridge._errors import BridgeError
from bridge._runtime import recurrent_ops as _recurrent_ops  # noqa: F401  (registers the ops)
from bridge._runtime.backends import use_backend

__all__ = ["BridgeError", "use_backend"]
