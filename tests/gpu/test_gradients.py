"""The backward on a GPU against float64."""

from dataclasses import replace

import pytest
import torch

from bridge.triton_kernels.coverage import why_not_unwind
from tests.gpu.grid import DEVICE, MODE, training_layers
from tests.triton_kernels.cases import SWAPPING_VARIANTS, TOLERANCES, VARIANTS, Case, allow_tf32
from tests.triton_kernels.gradients import expected_gradients, relative_error, through_the_kernels

pytestmark = pytest.mark.skipif(DEVICE == "cuda" and not torch.cuda.is_available(), reason="needs a GPU")

AWKWARD = [
    Case(300, "fp16", batch=50),
    Case(23, "fp32", batch=700),
    Case(301, "tf32", batch=50, gru=True, options={"reset_after": False}),
    Case(299, "fp32", batch=50, norm=True, projection=100),
    Case(61, "bf16", batch=700, gru=True),
    Case(1023, "tf32", batch=9, norm=True),
    Case(1023, "tf32", batch=9),
    Case(63, "bf16", batch=100),
    Case(511, "fp32", batch=17),
    Case(255, "tf32", batch=300, projection=100),
]
# Among this many values, rounding would put some on the other side of a clip, where the gradient jumps.
AWKWARD = [replace(case, steps=20).with_everything(int8="", clips=False) for case in AWKWARD]
OPTIONS = [
    Case(hidden, steps=5, **keywords)
    for keywords in (VARIANTS | SWAPPING_VARIANTS).values()
    for hidden in (40, 200)
    if keywords.get("int8") != "tensor"
]
EXTRA = {"full": AWKWARD + OPTIONS, "quick": AWKWARD[:4] + OPTIONS[::13], "rehearsal": []}[MODE]


@pytest.mark.parametrize("case", training_layers() + EXTRA, ids=str)
def test_gradients(case):
    call = case.call(DEVICE)
    with allow_tf32(torch.backends.cudnn.rnn, case.precision == "tf32"):
        if reason := why_not_unwind(call):
            pytest.skip(reason)
    found = through_the_kernels(call, case.precision)
    assert relative_error(found, expected_gradients(call)) <= TOLERANCES[case.precision]
