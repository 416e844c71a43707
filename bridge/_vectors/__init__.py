"""Vector arithmetic that writes LLVM IR, for the CPU kernels and the compiler alike."""
