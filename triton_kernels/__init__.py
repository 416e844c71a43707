"""Persistent Triton kernels for the recurrent ops. docs/gpu-kernels.md explains them."""

from bridge.triton_kernels.coverage import why_not, why_not_unwind
from bridge.triton_kernels.launch import gru, lstm, unwind_gru, unwind_lstm

__all__ = ["gru", "lstm", "unwind_gru", "unwind_lstm", "why_not", "why_not_unwind"]
