"""`bridge::lstm` and `bridge::gru` on the CPU, in Numba. docs/cpu-kernels.md is the guide."""

from bridge._cpu_kernels.gemm import matmul
from bridge._cpu_kernels.launch import Launch, gru, lstm, why_not
from bridge._cpu_kernels.reverse_launch import unwind_gru, unwind_lstm

__all__ = ["Launch", "gru", "lstm", "matmul", "unwind_gru", "unwind_lstm", "why_not"]
