"""Compiles the launcher's own launches for a GPU that is not there."""

import re
import subprocess
import tempfile
from typing import NamedTuple
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from tests.triton_kernels.cases import GPUS, on_device, run
from tests.triton_kernels.gradients import through_the_kernels


class _Driver:
    """Just enough of a driver for Triton to specialise and compile."""

    capability = None

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


def install():
    triton.runtime.driver.set_active(_Driver())


class Launch(NamedTuple):
    grid: tuple
    arguments: dict
    kernel: object


def launches(case, capability, name="time_loop", compile=True, training=False):
    """What the public op would launch of the kernel called `name`."""
    _Driver.capability, found, build = capability, [], JITFunction.run

    def record(function, *, grid, warmup, **arguments):
        if function.__name__ == name:
            kernel = build(function, grid=grid, warmup=True, **arguments) if compile else None
            found.append(Launch(grid, arguments, kernel))

    with mock.patch.object(JITFunction, "run", record), on_device(GPUS[capability]):
        (through_the_kernels if training else run)(case.call(), case.precision)
    return found


def assert_fits_memory(kernel, capability):
    """Triton compiles any size, and objects only at the launch."""
    assert kernel.metadata.shared <= GPUS[capability].shared_bytes
    assert (kernel.metadata.tmem_size or 0) <= 512  # columns of tensor memory, which only sm_100 has


def spills_in_loops(kernel):
    """The instructions that move a register to or from local memory at every time step."""
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.nvdisasm.path, "-c", cubin.name]
        sass = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    jumps = re.finditer(r"BRA.*`\((\.L\w+)\)", sass)
    loops = [sass[sass.index(f"{jump[1]}:") : jump.start()] for jump in jumps]
    working = [loop for loop in loops if "MMA" in loop or "FFMA" in loop]
    innermost = [loop for loop in working if not any(other in loop for other in working if other != loop)]
    assert innermost, "the main loop was not found"
    return {line for loop in innermost for line in re.findall(r".*\b(?:LDL|STL)\b.*", loop)}
