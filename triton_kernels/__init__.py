"""Persistent Triton kernels for the recurrent ops. docs/gpu-kernels.md explains them."""

from bridge.triton_kernels.coverage import why_not
from bridge.triton_kernels.launch import gru, lstm

why_not_lstm = why_not_gru = why_not

__all__ = ["gru", "lstm", "why_not_gru", "why_not_lstm"]
