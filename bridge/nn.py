"""Layers that take the place of torch's own."""

from bridge._runtime.recurrent_layers import LSTM

__all__ = ["LSTM"]
