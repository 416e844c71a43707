"""The processor that Numba compiles for, which NUMBA_CPU_NAME and NUMBA_CPU_FEATURES can override."""

from numba.core.registry import cpu_target

# Numba keys its disk cache by this same tuple, so cached code always matches the constants below.
_triple, _, _features = cpu_target.target_context.codegen().magic_tuple()
_enabled = {feature[1:] for feature in _features.split(",") if feature.startswith("+")}

IS_X86 = _triple.startswith("x86_64")
HAS_AVX2 = "avx2" in _enabled
HAS_AVX512 = {"avx512f", "avx512bw"} <= _enabled
HAS_VNNI = "avx512vnni" in _enabled if HAS_AVX512 else HAS_AVX2 and "avxvnni" in _enabled
HAS_ARM_DOT = not IS_X86 and "dotprod" in _enabled

LANES = 16 if HAS_AVX512 else 8 if HAS_AVX2 else 4  # floats in a vector
VECTOR_BYTES = 4 * LANES
REGISTERS = 16 if IS_X86 and not HAS_AVX512 else 32
