"""The launcher's own configurations, compiled for real GPUs."""

import os
import re
from dataclasses import replace
from itertools import product

import pytest

from bridge.triton_kernels.cells import cell_of
from bridge.triton_kernels.tiling import choose_tiling
from tests.triton_kernels.cases import GPUS, PRODUCTS, Case
from tests.triton_kernels.offline import assert_fits_memory, launches, spills_in_loops
from tests.triton_kernels.workers import compiled_offline

# For each precision: the largest single program, the largest slice, and the largest tile of the batch.
LARGEST = [
    Case(128, "fp16", batch=600).with_everything(int8=""),
    Case(1024, "fp16", batch=1),
    Case(1023, "bf16", batch=64).with_everything(),
    Case(512, "fp16", batch=256).with_everything(),
    Case(63, "tf32", batch=600).with_everything(),
    Case(1024, "tf32", batch=8).with_everything(int8=""),
    Case(255, "tf32", batch=256).with_everything(int8=""),
    Case(64, "fp32", batch=600).with_everything(int8=""),
    Case(511, "fp32", batch=16).with_everything(),
    Case(1024, "fp32", batch=1),
    Case(
        1, "bf16", batch=1, tensors="", options={"gates": "igo", "activations": "hard_sigmoid(1,0) tanh tanh"}
    ),
]
OTHER_CELLS = [
    Case(128, "fp16", batch=600, gru=True).with_everything(),
    Case(1024, "tf32", batch=8, gru=True, options={"reset_after": False}).with_everything(int8=""),
    Case(1024, "fp16", batch=8, projection=512).with_everything(int8=""),
    Case(1024, "fp16", batch=64, norm=True).with_everything(),
    Case(64, "tf32", batch=600, projection=32, norm=True).with_everything(),
]


def every_tiling():
    """A case for each tiling that the launcher can pick for each kind of cell, at even and odd sizes."""
    found = {}
    sizes = [2**power - odd for power in range(4, 11) for odd in (0, 1)] + [767, 768]
    for hidden in sizes:
        kinds = {
            "lstm": Case(hidden),
            "gru": Case(hidden, gru=True, options={"reset_after": False}),
            "norm": Case(hidden, norm=True),
            "projection": Case(hidden, projection=hidden // 2, norm=True),
        }
        for kind, case in kinds.items():
            cell = cell_of(case.call())
            for capability, precision, batch in product((90, 80), PRODUCTS, [2**n for n in range(11)]):
                if tiling := choose_tiling(cell, batch, 2, PRODUCTS[precision], GPUS[capability]):
                    sized = replace(case, precision=precision, batch=batch)
                    full = sized.with_everything("row" if hidden % 2 else "")
                    found.setdefault((kind, capability, hidden, tiling), (full, capability))
    return list(found.values())


SPILL_FREE = [(LARGEST[n], 90) for n in (0, 1, 5, 8, 10)] + [(LARGEST[1], 80)]
SPILL_FREE += [(case, 90) for case in OTHER_CELLS[1:3]]
# Layer norm, or int8 weights widened to float32, on top of a full load of weights.
OVERFULL = [(Case(1023, "tf32", norm=True).with_everything(), 90)]
if EVERYTHING := os.environ.get("BRIDGE_COMPILE_EVERY_TILING"):
    SPILL_FREE = [*product(LARGEST, (90, 80)), (LARGEST[0], 86), (LARGEST[5], 86)]
    SPILL_FREE += [*product(OTHER_CELLS, [90]), (OTHER_CELLS[0], 80), (OTHER_CELLS[4], 80)]
    OVERFULL += [(Case(1023).with_everything(), 90), *every_tiling()]


def assert_fits(launch, capability, most_spills=0):
    assert_fits_memory(launch.kernel, capability)
    spills = spills_in_loops(launch.kernel)
    assert len(spills) <= most_spills, f"{len(spills)} spills"


@pytest.mark.parametrize(("case", "capability"), SPILL_FREE, ids=str)
@compiled_offline
def test_time_loop_fits(case, capability):
    assert_fits(launches(replace(case, steps=1), capability)[0], capability)


@pytest.mark.parametrize(("case", "capability"), OVERFULL, ids=str)
@compiled_offline
def test_time_loop_spills_little(case, capability):
    assert_fits(launches(replace(case, steps=1), capability)[0], capability, most_spills=32)


@pytest.mark.parametrize("precision", ["fp16", "tf32"] if EVERYTHING else ["fp16"])
@compiled_offline
def test_int8_weights_stay_in_registers_at_hidden_2048(precision):
    (launch,) = launches(Case(2048, precision, batch=8, int8="row"), 90)
    assert launch.grid == (128, 1, 1)
    assert launch.kernel.metadata.launch_cooperative_grid
    assert_fits(launch, 90, most_spills=16)
    assert set(re.findall(r"mma\.sync\S+", launch.kernel.asm["ptx"])) == {
        "mma.sync.aligned.m16n8k32.row.col.satfinite.s32.s8.s8.s32"
    }


@pytest.mark.parametrize(
    ("case", "capability"),
    [
        (Case(64, "fp16", inputs=4096), 90),
        (Case(63, "bf16", inputs=511).with_everything(), 80),
        (Case(64, "tf32", inputs=4096), 86),
        (Case(63, "fp32", inputs=511).with_everything(), 120),
    ],
    ids=str,
)
@compiled_offline
def test_input_gemm_fits(case, capability):
    (launch,) = launches(case, capability, "input_gemm")
    assert_fits(launch, capability)
    assert (".tf32" in launch.kernel.asm["ptx"]) == (case.precision == "tf32")


@pytest.mark.parametrize(
    ("name", "case", "capability", "most_spills"),
    [
        ("time_loop", LARGEST[1], 90, 0),
        ("reverse_loop", LARGEST[1], 90, 16),
        ("reverse_loop", Case(64, "fp16"), 90, 0),
        ("reverse_loop", Case(511, "tf32", projection=256).with_everything(), 90, 128),
        ("reverse_loop", Case(512, "bf16", batch=64).with_everything(), 80, 64),
    ],
    ids=str,
)
@compiled_offline
def test_training_fits(name, case, capability, most_spills):
    assert_fits(launches(replace(case, steps=1), capability, name, training=True)[0], capability, most_spills)


@pytest.mark.parametrize(("name", "capability"), [("time_loop", 90), ("time_loop", 80), ("reverse_loop", 90)])
@compiled_offline
def test_ptx_orders_the_swap(name, capability):
    (launch,) = launches(LARGEST[1], capability, name, training=name == "reverse_loop")
    assert launch.kernel.metadata.launch_cooperative_grid
    letters = {
        r"st\.global": "S",
        r"bar\.sync": "|",
        r"(?:atom|red)\.global\.gpu\.release\.add": "R",
        r"ld\.global\.gpu\.acquire|atom\.global\.gpu\.acquire": "A",
        r"ld\.global\.cg": "L",
        r"atom\.|red\.|\.relaxed|\.volatile": "?",
        r"^\$L__BB\w+:": "\n",
    }
    pattern = "|".join(f"({instruction})" for instruction in letters)
    ptx = re.sub(r"//.*|\.file.*|\.section[\s\S]*|shared", "", launch.kernel.asm["ptx"])
    blocks = "".join([*letters.values()][match.lastindex - 1] for match in re.finditer(pattern, ptx, re.M))
    assert "?" not in blocks, blocks
    assert blocks.count("R") == 1, blocks
    assert re.search(r"S\|+R\|*A", blocks), blocks
    assert blocks.count("A") == 2, blocks  # the first poll, and the loop of them
    (reads,) = [block for block in blocks.split() if "L" in block]
    assert re.match(r"\|+L+[^LA]*$", reads), blocks


@compiled_offline
def test_length_and_batch_do_not_recompile():
    cases = [replace(LARGEST[1], steps=steps, batch=batch) for steps, batch in [(1, 1), (16, 3), (33, 8)]]
    for name in ("time_loop", "input_gemm", "reverse_loop"):
        training = name == "reverse_loop"
        assert len({launches(case, 90, name, training=training)[0].kernel.hash for case in cases}) == 1


@compiled_offline
def test_sizes_are_64_bit():
    ttir = (
        launches(LARGEST[1], 90)[0].kernel.asm["ttir"]
        + launches(LARGEST[1], 90, "input_gemm")[0].kernel.asm["ttir"]
    )
    for size in ("steps", "batch", "start", "stop", "tokens"):
        assert f"%{size}: i64" in ttir


@pytest.mark.parametrize("capability", [80, 86, 90, 120])
@compiled_offline
def test_programs_that_wait_for_each_other_all_fit_on_the_device(capability):
    for hidden, precision, batch in product([65, 300, 1024], ["fp32", "tf32", "fp16"], [1, 50, 700]):
        case = Case(hidden, precision, batch, steps=2, directions=2)
        if (precision, hidden) == ("fp32", 1024) and GPUS[capability].shared_bytes < 128 * 1024:
            continue  # refused: even the smallest slice overflows shared memory
        steps_run = 0
        for (slices, tiles, directions), given, _ in launches(case, capability, compile=False):
            steps = given["stop"] - given["start"]
            steps_run += directions * steps
            if slices > 1 and steps > 1:
                assert given["launch_cooperative_grid"]
                assert slices * tiles * directions <= GPUS[capability].processors
            if capability == 90 and (precision != "fp32" or hidden <= 528):
                assert steps == 2, f"{case} is not persistent"
        assert steps_run == 2 * 2
