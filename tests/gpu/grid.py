"""The shapes that the GPU suite tests and times, and cuDNN's result for each."""

import os
from dataclasses import replace
from itertools import product

import torch

from bridge._calls import GruCall
from bridge._runtime.int8 import dequantize
from tests.triton_kernels.cases import TOLERANCES, Case, allow_tf32, error

# "full", "quick", or "rehearsal", which tries the suite itself on a CPU with Triton's interpreter.
MODE = os.environ.get("BRIDGE_GPU_SUITE", "quick")
DEVICE = "cpu" if MODE == "rehearsal" else "cuda"

HIDDEN, BATCH, STEPS = {
    "full": ([64, 128, 256, 512, 768, 1024, 2048], [1, 4, 8, 16, 64], [1, 128, 1024]),
    "quick": ([64, 128, 256, 768, 1024, 2048], [1, 16], [1, 1024]),
    "rehearsal": ([8], [2], [2]),
}[MODE]


def layers(precision, int8=""):
    """Plain layers with as many inputs as hidden units."""
    return [
        Case(hidden, precision, batch, steps, inputs=hidden, int8=int8)
        for hidden, batch, steps in product(HIDDEN, BATCH, STEPS)
    ]


def other_cells():
    """The GRUs and projected LSTMs that cuDNN also has, on long sequences."""
    cases = [case for case in layers("fp16") if case.steps == STEPS[-1] and case.hidden in (8, 64, 256, 1024)]
    projected = [replace(case, projection=case.hidden // 2, tensors="h0 c0") for case in cases]
    return [replace(case, gru=True) for case in cases] + projected


def training_layers():
    cases = [c for c in layers("fp16") if c.steps == STEPS[-1] and c.hidden <= 1024 and c.batch <= 16]
    fewer = [case for case in cases if case.hidden in (8, 64, 256, 1024) and case.batch in (2, 16)]
    return cases + [replace(case, **cell) for cell in ({"gru": True}, {"norm": True}) for case in fewer]


def torch_layer(call):
    """The `nn.LSTM` or `nn.GRU` of a plain one-direction call."""
    sizes, gru = (call.x.shape[2], call.hidden_size), isinstance(call, GruCall)
    weights = {"weight_ih_l0": _float_weight(call, "w_ih"), "weight_hh_l0": _float_weight(call, "w_hh")}
    if gru:
        layer = torch.nn.GRU(*sizes)
        weights |= {"bias_ih_l0": call.bias_ih[0], "bias_hh_l0": call.bias_hh[0]}
    elif call.w_proj:
        layer = torch.nn.LSTM(*sizes, bias=False, proj_size=len(call.w_proj[0]))
        weights["weight_hr_l0"] = _float_weight(call, "w_proj")
    else:
        layer = torch.nn.LSTM(*sizes)
        weights |= {"bias_ih_l0": call.bias[0], "bias_hh_l0": torch.zeros_like(call.bias[0])}
    layer.load_state_dict(weights)
    layer.to(call.x.device, call.x.dtype).flatten_parameters()
    return layer


def cudnn(call, precision):
    """A function that runs the call on `torch_layer`."""
    layer, gru = torch_layer(call).requires_grad_(False).eval(), isinstance(call, GruCall)

    def run():
        with allow_tf32(torch.backends.cudnn.rnn, precision == "tf32"):
            y, state = layer(call.x, call.h0 if gru else (call.h0, call.c0))
        return (y, state) if gru else (y, *state)

    return run


def _float_weight(call, name):
    (weight,), scales = getattr(call, name), getattr(call, f"{name}_scale")
    return dequantize(weight, scales[0][:, None]) if scales else weight


def allowed_error(call, precision, expected):
    """Twice cuDNN's distance from float64, or the precision's own tolerance if that is larger."""
    return max(TOLERANCES[precision], 2 * error(cudnn(call, precision)(), expected))
