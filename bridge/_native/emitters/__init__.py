"""Write one kernel each, as a function of LLVM IR. Vectors are explicit, so no IR pass has to run."""
