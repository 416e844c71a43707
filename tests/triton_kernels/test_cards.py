"""Whatever is chosen for a card compiles for it, and fits its shared and tensor memory."""

import os
from dataclasses import replace
from itertools import product
from unittest import mock

import pytest

from bridge.triton_kernels import tiling
from bridge.triton_kernels.cells import cell_of
from tests.triton_kernels.cases import GPUS, PRODUCTS, Case
from tests.triton_kernels.offline import assert_fits_memory, launches
from tests.triton_kernels.workers import compiled_offline

EVERYTHING = bool(os.environ.get("BRIDGE_COMPILE_EVERY_CARD"))
KINDS = {
    "lstm": Case,
    "stepwise": Case,  # on too few multiprocessors for its slices, so a launch per step
    "gru": lambda hidden: Case(hidden, gru=True, options={"reset_after": False}),
    "norm": lambda hidden: Case(hidden, norm=True),
    "projection": lambda hidden: Case(hidden, projection=hidden - 2),
}


def largest_tilings(capability, kind, precision):
    """Those that no other of their form covers. Some count of multiprocessors would pick each."""
    cell = cell_of(KINDS[kind](4).call())
    fitting = [
        found
        for size in (16, 32, 64, 128, 256, 512, 1024)
        for found in tiling.fitting_one_multiprocessor(
            cell._replace(hidden=size, outputs=size), PRODUCTS[precision], GPUS[capability]
        )
    ]

    def covers(a, b):
        same_form = (a.slices > 1) == (b.slices > 1)
        return a != b and same_form and a.width >= b.width and a.units >= b.units and a.tile >= b.tile

    return [b for b in fitting if not any(covers(a, b) for a in fitting)]


def loops():
    """A capability, kind, precision and kernel, and a tiling to force on them."""
    if EVERYTHING:
        chosen = [*product(GPUS, KINDS, ["fp16", "tf32", "fp32"], ["time_loop"])]
        # Half precision unwinds in TF32.
        chosen += product(GPUS, ["lstm", "gru", "norm", "projection"], ["tf32", "fp32"], ["reverse_loop"])
        return [(*loop, found) for loop in chosen for found in largest_tilings(*loop[:3])]
    sample = [
        (86, "stepwise", "fp32", "time_loop"),
        (89, "gru", "tf32", "reverse_loop"),
        (100, "lstm", "fp32", "reverse_loop"),
        (120, "norm", "tf32", "reverse_loop"),
    ]
    return [(*loop, largest_tilings(*loop[:3])[-1]) for loop in sample]


@pytest.mark.parametrize(("capability", "kind", "precision", "name", "forced"), loops(), ids=str)
@compiled_offline
def test_the_largest_tilings_fit(capability, kind, precision, name, forced):
    case = replace(KINDS[kind](forced.slices * forced.units), precision=precision, steps=1)
    trains = kind != "stepwise"
    with (
        mock.patch.object(tiling, "choose_tiling", return_value=forced),
        mock.patch.dict(
            GPUS, {capability: GPUS[capability]._replace(processors=forced.slices if trains else 1)}
        ),
    ):
        launch, *_ = launches(case.with_everything(int8=""), capability, name, training=trains)
    assert_fits_memory(launch.kernel, capability)


OTHER_KERNELS = [("input_gemm", Case(64, "fp16", inputs=4096), 100)]
if EVERYTHING:
    OTHER_KERNELS = [
        ("input_gemm", Case(64, precision, inputs=inputs).with_everything(int8), capability)
        for precision, inputs, int8, capability in product(PRODUCTS, [4096, 511], ["", "row"], GPUS)
    ]
    KEEPING_INT8 = [Case(2048, precision, steps=1, int8="row") for precision in ("fp16", "tf32")]
    OTHER_KERNELS += product(["time_loop"], KEEPING_INT8, [80, 90, 100])


@pytest.mark.parametrize(("name", "case", "capability"), OTHER_KERNELS, ids=str)
@compiled_offline
def test_the_other_kernels_fit(name, case, capability):
    assert_fits_memory(launches(case, capability, name)[0].kernel, capability)
