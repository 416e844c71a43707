"""Runs a plain call on torch's own LSTM or GRU, which on a GPU is cuDNN's."""

import torch
from torch import Tensor

from bridge._calls import GruCall, LstmCall
from bridge.triton_kernels.cells import cell_of


def takes(call: LstmCall | GruCall) -> bool:
    return is_plain(call) and bool(torch.backends.cudnn.is_acceptable(call.x))


def is_plain(call: LstmCall | GruCall) -> bool:
    """Whether `nn.LSTM` or `nn.GRU` computes the same thing."""
    if any(tensor is not None for tensor in (call.lengths, call.mask, call.x_noise, call.h_noise)):
        return False
    if call.gate_clip or call.compute != "float" or call.hidden_size == 0:
        return False
    names = {" ".join(function.name for function in functions) for functions in call.functions}
    if isinstance(call, GruCall):
        return call.reset_after and names == {"sigmoid tanh"}
    if call.peephole or call.norm_gain or call.proj_bias or call.cell_clip or call.proj_clip:
        return False
    if call.w_proj and not 0 < len(call.w_proj[0]) < call.hidden_size:
        return False
    return call.gates == "ifgo" and names == {"sigmoid tanh tanh"}


def run(call: LstmCall | GruCall) -> tuple[Tensor, ...]:
    """`is_plain(call)` must hold."""
    x, cell, directions = call.x.flip(0) if call.reverse else call.x, cell_of(call), len(call.w_hh)
    weights = [weight for direction in range(directions) for weight in _weights(call, direction)]
    if x.is_cuda:
        weights = _packed(weights, call)

    def state(given: Tensor | None, size: int) -> Tensor:
        return x.new_zeros(directions, x.shape[1], size) if given is None else given.contiguous()

    # has_biases, num_layers, dropout, train, bidirectional, batch_first
    layer = True, 1, 0.0, False, directions == 2, False
    h0 = state(call.h0, cell.outputs)
    with torch.autocast(x.device.type, enabled=False):
        if isinstance(call, GruCall):
            y, *finals = torch.gru(x, h0, weights, *layer)
        else:
            y, *finals = torch.lstm(x, [h0, state(call.c0, cell.hidden)], weights, *layer)
    return tuple(result.contiguous() for result in (y.flip(0) if call.reverse else y, *finals))


def _weights(call: LstmCall | GruCall, direction: int) -> list[Tensor]:
    """In torch's order."""

    def matrix(name: str) -> Tensor:
        weight = getattr(call, name)[direction]
        if not (scales := getattr(call, f"{name}_scale")):
            return weight.contiguous()
        scale, zeros = scales[direction][:, None], getattr(call, f"{name}_zero", None)
        whole = weight.to(scale.dtype)
        return ((whole - zeros[direction][:, None] if zeros else whole) * scale).to(call.x.dtype).contiguous()

    weights = [matrix("w_ih"), matrix("w_hh")]
    for bias in (call.bias_ih, call.bias_hh) if isinstance(call, GruCall) else (call.bias, None):
        weights.append(bias[direction].contiguous() if bias else call.x.new_zeros(len(weights[0])))
    return [*weights, matrix("w_proj")] if getattr(call, "w_proj", None) else weights


def _packed(weights: list[Tensor], call: LstmCall | GruCall) -> list[Tensor]:
    """The weights in one buffer, for this call. torch would copy them there too, but with a warning."""
    from torch.backends.cudnn import rnn

    cell, directions = cell_of(call), len(call.w_hh)
    mode = rnn.get_cudnn_mode("GRU" if isinstance(call, GruCall) else "LSTM")
    sizes = cell.hidden, cell.outputs if cell.projects else 0
    # torch repoints these in place. `detach` would share the version counters that autograd checks.
    weights = [w.data for w in weights]
    with torch.no_grad(), torch.cuda.device(call.x.device):
        torch._cudnn_rnn_flatten_weight(
            weights, len(weights) // directions, call.x.shape[2], mode, *sizes, 1, False, directions == 2
        )
    return weights
