"""The processor to compile for, as plain data."""

import os
from functools import cache
from typing import NamedTuple

import torch
from llvmlite import binding

from bridge._errors import BridgeError


class IntegerDot(NamedTuple):
    """An instruction that adds `depth` neighbouring products to each int32 lane."""

    intrinsic: str | None  # None is portable IR
    depth: int
    activations: torch.dtype


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str
    lanes: int  # of float32
    registers: int
    dot: IntegerDot


def described(triple: str, cpu: str, features: str) -> Target:
    """`features` is LLVM's list, such as "+avx2,+fma"."""
    has = {feature[1:] for feature in features.split(",") if feature.startswith("+")}
    if not triple.startswith("x86_64"):
        bytewise = IntegerDot("llvm.aarch64.neon.sdot.v4i32.v16i8", 4, torch.int8)
        dot = bytewise if "dotprod" in has else IntegerDot(None, 2, torch.int16)
        return Target(triple, cpu, features, 4, 32, dot)
    lanes = 16 if {"avx512f", "avx512bw"} <= has else 8 if "avx2" in has else 4
    if {16: "avx512vnni", 8: "avxvnni"}.get(lanes) in has:
        dot = IntegerDot(f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", 4, torch.uint8)
    else:
        name = {16: "avx512.pmaddw.d.512", 8: "avx2.pmadd.wd", 4: "sse2.pmadd.wd"}[lanes]
        dot = IntegerDot(f"llvm.x86.{name}", 2, torch.int16)
    return Target(triple, cpu, features, lanes, 32 if lanes == 16 else 16, dot)


def host() -> Target:
    """BRIDGE_CPU holds this machine back to an older instruction set."""
    return _host(os.environ.get("BRIDGE_CPU", "").lower())


_OLDER = {
    "avx512": ("skylake-avx512", "avx2 fma avx512f avx512bw avx512dq avx512vl"),
    "avx2": ("haswell", "avx2 fma"),
    "sse4": ("nehalem", "sse4.2"),
}


@cache
def _host(limit: str) -> Target:
    triple, features = binding.get_process_triple(), binding.get_host_cpu_features()
    if not limit:
        return described(triple, binding.get_host_cpu_name(), features.flatten())
    possible = [name for name, (_, needs) in _OLDER.items() if all(map(features.get, needs.split()))]
    if limit not in possible:
        raise BridgeError(f"BRIDGE_CPU is {limit!r}, and on this processor it can be one of {possible}")
    cpu, needs = _OLDER[limit]
    return described(triple, cpu, ",".join(f"+{feature}" for feature in needs.split()))
