"""Layers that take the place of torch's own."""

from bridge._runtime.recurrent_layers import GRU, LSTM

__all__ = ["GRU", "LSTM"]
