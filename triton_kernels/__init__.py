"""Persistent Triton kernels for the recurrent ops. docs/gpu-kernels.md explains them."""

from bridge.triton_kernels.coverage import why_not, why_not_unwind_lstm
from bridge.triton_kernels.dispatch import cudnn_if_better
from bridge.triton_kernels.launch import gru, lstm, unwind_lstm

why_not_lstm = why_not_gru = why_not
instead_of_lstm = instead_of_gru = cudnn_if_better

__all__ = [
    "gru",
    "instead_of_gru",
    "instead_of_lstm",
    "lstm",
    "unwind_lstm",
    "why_not_gru",
    "why_not_lstm",
    "why_not_unwind_lstm",
]
