"""What the CPU kernels and the compiler share at run time: loading code, entering it, and helper threads."""
