"""Each processor gets its own instructions."""

import pytest
import torch
from llvmlite import binding

from bridge._builder import call
from bridge._native.plan import planned
from bridge._processor import machine, target
from bridge._runtime.integer import integer_matmul
from tests.calls import program_for
from tests.native.checks import stored, whole

X86, ARM, AVX512 = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu", "+avx2,+fma,+avx512f,+avx512bw"


@pytest.mark.parametrize(
    ("triple", "cpu", "features", "words"),
    [
        (X86, "icelake-server", f"{AVX512},+avx512vnni", ["vpdpbusd", "zmm"]),
        (X86, "skylake-avx512", AVX512, ["vpmaddwd", "zmm"]),
        (X86, "alderlake", "+avx2,+fma,+avxvnni", ["{vex}\tvpdpbusd", "ymm"]),
        (X86, "znver3", "+avx2,+fma", ["vpmaddwd", "ymm"]),
        (X86, "nehalem", "+sse4.2", ["\tpmaddwd", "xmm"]),
        (ARM, "neoverse-n1", "+neon,+dotprod", ["sdot"]),
        (ARM, "cortex-a53", "+neon", ["smull"]),
    ],
)
def test_an_int8_product_uses_the_widest_instruction(triple, cpu, features, words):
    def product(x):
        zero = stored(torch.zeros((), dtype=torch.int8))
        return call(integer_matmul, x, stored(whole(32, 32, dtype=torch.int8)), zero, zero)

    chosen, program = (
        target.described(triple, cpu, features),
        program_for(product, [whole(4, 32, dtype=torch.int8)]),
    )
    module = binding.parse_assembly(planned(program, chosen).listing.ir)
    assembly = machine._machine(chosen).emit_assembly(module)
    assert all(word in assembly for word in words)
