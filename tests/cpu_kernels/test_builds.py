"""The kernel as other processors and installations build it. Each build runs in its own process."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from llvmlite.binding import get_host_cpu_features

import bridge
from tests.helpers import sweep

ROOT = Path(__file__).parents[2]
CHECKS = """
from bridge._cpu_kernels import target
from tests.cpu_kernels import test_activations, test_variants
from tests.cpu_kernels.cases import check_random
from tests.cpu_kernels.gradients import check_random_gradients
import torch

torch.set_num_threads(1)
for seed in range(100):
    check_random("lstm", seed)
    check_random("gru", seed)
for steps in (1, 40):
    test_variants.test_integer_sums_are_exact_at_the_extremes(steps, 127)
test_activations.test_error_bound("sigmoid", torch.sigmoid)
test_activations.test_error_bound("tanh", torch.tanh)
print(target.LANES, target.HAS_VNNI)
"""
GRADIENT_CHECKS = """
for seed in range(20):
    check_random_gradients("lstm", seed)
    check_random_gradients("gru", seed)
check_random_gradients("lstm", 0, steps=9, batch=31, inputs=101, hidden=67, compute="float")
"""


def python(code, folder=ROOT, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_CPU")}
    environment |= {"PYTHONPATH": str(ROOT), **variables}
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@pytest.fixture
def installation(tmp_path):
    shutil.copytree(
        Path(bridge.__file__).parent, tmp_path / "bridge", ignore=shutil.ignore_patterns("__pycache__")
    )
    return tmp_path


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not get_host_cpu_features()["avx2"], reason="needs AVX2"
)
def test_avx2():
    assert (
        python(CHECKS + GRADIENT_CHECKS, NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES="+avx,+avx2,+fma")
        == "8 False"
    )


@sweep
def test_generic_processor_with_nowhere_to_cache(installation):
    # A file where each cache folder belongs stops even root from writing.
    blocked = installation / "bridge" / "_cpu_kernels" / "__pycache__"
    blocked.touch()
    folders = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(blocked))
    assert python(CHECKS, installation, NUMBA_CPU_NAME="generic", **folders) == "4 False"


def test_a_second_process_compiles_nothing():
    code = "from tests.cpu_kernels.cases import *; run(plain_lstm(1, 1, 1, 1))"
    python(code)
    log = python(code, NUMBA_DEBUG_CACHE="1")
    assert "data loaded" in log and "data saved" not in log


def test_editing_any_file_renames_the_cache_entry(installation):
    code = "from bridge._cpu_kernels import compiler; print(compiler._SOURCE_DIGEST)"
    before = python(code, installation)
    with open(installation / "bridge" / "_cpu_kernels" / "tiles.py", "a") as file:
        file.write("# edited\n")
    assert python(code, installation) != before
