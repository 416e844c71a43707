"""Persistent Triton kernels for the recurrent ops. docs/gpu-kernels.md explains them."""

from bridge.triton_kernels.coverage import why_not_lstm
from bridge.triton_kernels.launch import lstm

__all__ = ["lstm", "why_not_lstm"]
