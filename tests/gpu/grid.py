"""The shapes that the GPU suite tests and times, and cuDNN's result for each."""

import os
from itertools import product

import torch

from bridge._runtime.int8 import dequantize
from tests.triton_kernels.cases import TOLERANCES, Case, allow_tf32, error

# "full", "quick", or "rehearsal", which tries the suite itself on a CPU with Triton's interpreter.
MODE = os.environ.get("BRIDGE_GPU_SUITE", "quick")
DEVICE = "cpu" if MODE == "rehearsal" else "cuda"

HIDDEN, BATCH, STEPS = {
    "full": ([64, 128, 256, 512, 768, 1024, 2048], [1, 4, 8, 16, 64], [1, 128, 1024]),
    "quick": ([64, 128, 256, 768, 1024], [1, 16], [1, 1024]),
    "rehearsal": ([8, 1025], [2], [2]),
}[MODE]


def layers(precision, int8=""):
    """Plain layers with as many inputs as hidden units."""
    return [
        Case(hidden, precision, batch, steps, inputs=hidden, int8=int8)
        for hidden, batch, steps in product(HIDDEN, BATCH, STEPS)
    ]


def cudnn(call, precision):
    """A function that runs a plain one-direction call on `nn.LSTM`."""
    layer = torch.nn.LSTM(call.x.shape[2], call.hidden_size, device=call.x.device, dtype=call.x.dtype)
    layer.requires_grad_(False).eval()
    for name in ("ih", "hh"):
        (weight,), scales = getattr(call, f"w_{name}"), getattr(call, f"w_{name}_scale")
        getattr(layer, f"weight_{name}_l0").copy_(
            dequantize(weight, scales[0][:, None]) if scales else weight
        )
    layer.bias_ih_l0.copy_(call.bias[0])
    layer.bias_hh_l0.zero_()
    layer.flatten_parameters()

    def run():
        with allow_tf32(torch.backends.cudnn.rnn, precision == "tf32"):
            y, state = layer(call.x, (call.h0, call.c0))
        return y, *state

    return run


def allowed_error(call, precision, expected):
    """Twice cuDNN's distance from float64, or the precision's own tolerance if that is larger."""
    return max(TOLERANCES[precision], 2 * error(cudnn(call, precision)(), expected))
