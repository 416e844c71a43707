"""What the kernels need to know about the device they run on."""

import ctypes
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
import triton
from triton.backends.nvidia.driver import libcuda_dirs

from bridge.triton_kernels.arithmetic import INTERPRETED


class Limits(NamedTuple):
    processors: int  # how many programs are sure to run at the same time
    shared_bytes: int  # per program


@cache
def limits(device: torch.device) -> Limits:
    if INTERPRETED:
        return Limits(processors=1, shared_bytes=227 * 1024)  # an H100 that runs one program at a time
    properties = triton.runtime.driver.active.utils.get_device_properties(device.index)
    return Limits(properties["multiprocessor_count"], properties["max_shared_mem"])


@cache
def name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "interpreter"


def describe(device: torch.device) -> dict[str, object]:
    """What a kernel's behaviour can depend on. `why_not_on(device)` must be None."""
    facts = {"name": name(device), **limits(device)._asdict(), "triton": triton.__version__}
    if INTERPRETED:
        return facts | {"name": "interpreter"}
    # The driver reports only the CUDA version that it supports. Its own is in its library's real name.
    drivers = sorted({Path(folder, "libcuda.so.1").resolve().name for folder in libcuda_dirs()})
    cuda = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(cuda))
    return facts | {"driver": f"{' '.join(drivers)}, for CUDA {cuda.value // 1000}.{cuda.value % 1000 // 10}"}


@cache
def why_not_on(device: torch.device) -> str | None:
    if INTERPRETED and device.type in ("cpu", "cuda"):
        return None
    if device.type != "cuda":
        return f"the tensors are on {device}; it needs CUDA tensors, or TRITON_INTERPRET=1 set at start-up"
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip or properties.major < 8:
        return f"it needs an NVIDIA GPU of compute capability 8.0 or later, not {properties.name}"
    try:
        triton.runtime.driver.active.get_current_target()
    except Exception as error:  # no C compiler, no libcuda and no Python headers each raise their own
        return f"Triton cannot start its driver ({error})"
    return None
