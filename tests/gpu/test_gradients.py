"""The backward on a GPU against float64."""

from dataclasses import replace

import pytest
import torch

from bridge.triton_kernels.coverage import why_not_unwind_lstm
from tests.gpu.grid import DEVICE, MODE, training_layers
from tests.triton_kernels.cases import SWAPPING_VARIANTS, TOLERANCES, VARIANTS, Case, allow_tf32, run
from tests.triton_kernels.gradients import expected_gradients, gradients, relative_error, through_the_kernels

pytestmark = pytest.mark.skipif(DEVICE == "cuda" and not torch.cuda.is_available(), reason="needs a GPU")

AWKWARD = [
    Case(300, "fp16", batch=50),
    Case(23, "fp32", batch=700),
    Case(1023, "tf32", batch=9),
    Case(63, "bf16", batch=100),
    Case(511, "fp32", batch=17),
    Case(255, "tf32", batch=300, projection=100),
]
# Among this many values, rounding would put some on the other side of a clip, where the gradient jumps.
_NO_CLIPS = {"gate_clip": 0.0, "cell_clip": 0.0}
AWKWARD = [replace(case, steps=20, options=_NO_CLIPS).with_everything(int8="") for case in AWKWARD]
OPTIONS = [
    Case(hidden, steps=5, **keywords)
    for keywords in (VARIANTS | SWAPPING_VARIANTS).values()
    for hidden in (40, 200)
    if not (keywords.get("gru") or keywords.get("norm") or keywords.get("int8") == "tensor")
]
EXTRA = {"full": AWKWARD + OPTIONS, "quick": AWKWARD[:2] + OPTIONS[::13], "rehearsal": []}[MODE]


@pytest.mark.parametrize("case", training_layers() + EXTRA, ids=str)
def test_gradients(case):
    call = case.call(DEVICE)
    with allow_tf32(torch.backends.cudnn.rnn, case.precision == "tf32"):
        if reason := why_not_unwind_lstm(call):
            pytest.skip(reason)
    found = through_the_kernels(call, case.precision)
    assert relative_error(found, expected_gradients(call)) <= TOLERANCES[case.precision]


def test_torch_unwinds_the_tape_of_layer_norm():
    call = Case(40, norm=True).call(DEVICE)
    assert relative_error(gradients(run, call), expected_gradients(call)) <= TOLERANCES["fp32"]
