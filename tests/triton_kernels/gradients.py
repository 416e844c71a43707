"""The gradients of a call, and their distance from autograd's through the reference in float64."""

from unittest import mock

import torch
from torch.utils import _pytree as pytree

from bridge._runtime.gpu import routes
from tests.triton_kernels.cases import allow_tf32, in_float64, map_tensors, run


def gradients(forward, call):
    """Of every float tensor in the call. Results are weighted by numbers that any dtype holds exactly."""
    call = map_tensors(lambda t: t.detach().requires_grad_(t.is_floating_point()), call)
    leaves = [t for t in pytree.tree_leaves(call) if isinstance(t, torch.Tensor) and t.requires_grad]
    results = forward(call)
    weights = [torch.arange(r.numel(), device=r.device).view(r.shape) * 7 % 17 / 8 - 1 for r in results]
    return torch.autograd.grad(
        results, leaves, [w.to(r.dtype) for w, r in zip(weights, results, strict=True)]
    )


def through_the_kernels(call, precision):
    """Fails if the backward leaves its time loop to torch. A trial may still use torch's, to compare."""
    refuse = mock.Mock(side_effect=AssertionError("torch unwound it"))
    with (
        allow_tf32(torch.backends.cudnn.rnn, precision == "tf32"),
        mock.patch.object(routes, "backward_reference", unwind_lstm=refuse, unwind_gru=refuse),
    ):
        return gradients(lambda call: run(call, precision), call)


def expected_gradients(call):
    return gradients(in_float64, map_tensors(lambda t: t.double() if t.is_floating_point() else t, call))


def relative_error(found, expected):
    """The worst of any gradient, against its largest entry."""
    pairs = zip(found, expected, strict=True)
    return torch.stack([(a - b).abs().max() / b.abs().max().clamp(min=1e-300) for a, b in pairs]).max().item()
