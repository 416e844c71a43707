"""Runs a plain call on torch's own LSTM or GRU, which is cuDNN's wherever torch can use that."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from bridge._calls import GruCall, LstmCall

MAX_SIZE = 65535  # steps or rows: cuDNN refuses more steps, and a CUDA grid's second axis ends there
MAX_ELEMENTS = 2**31 - 1  # cuDNN's descriptors count in 32 bits

_Layer = Callable[[Tensor, Sequence[Tensor]], Sequence[Tensor]]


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


def run(call: LstmCall | GruCall, trains: bool = False) -> tuple[Tensor, ...]:
    """`is_plain(call)` must hold. Autograd can differentiate the results only if `trains`."""
    (steps, batch, inputs), directions = call.x.shape, range(len(call.w_hh))
    given = [(call.h0, call.w_hh[0].shape[1])]
    given += [(call.c0, call.hidden_size)] if isinstance(call, LstmCall) else []
    state = [call.x.new_zeros(len(directions), batch, size) if s is None else s for s, size in given]
    widest = max(inputs, len(directions) * len(call.w_hh[0]))
    rows = max(1, min(batch, MAX_SIZE, MAX_ELEMENTS // widest))
    length = max(1, min(steps, MAX_SIZE, MAX_ELEMENTS // (widest * rows)))
    if (rows, length) == (batch, steps) and not call.reverse:
        return tuple(result.contiguous() for result in _layer(call, directions, trains)(call.x, state))

    sides = []  # the directions pass through the pieces in opposite orders
    for d in directions:
        layer, backwards = _layer(call, [d], trains), call.reverse or d == 1
        tensors = call.x.flip(0) if backwards else call.x, *(s[d : d + 1] for s in state)
        groups = zip(*(tensor.split(rows, 1) for tensor in tensors), strict=True)
        y, *finals = _joined([_in_pieces(layer, x.split(length), first) for x, *first in groups], 1, 1)
        sides.append([y.flip(0) if backwards else y, *finals])
    return tuple(result.contiguous() for result in _joined(sides, 2, 0))


def gradients(call: LstmCall | GruCall, grads: Sequence[Tensor], wanted: Sequence[str]) -> list[Tensor]:
    """Of each tensor of the `wanted` fields. cuDNN writes no tape of ours, so this runs the forward again."""
    # An op's kernel runs below autograd, and torch.func cannot pass through cuDNN.
    with_autograd = torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False)
    with with_autograd, torch.enable_grad():
        leaves = tree_map(lambda t: t.detach().requires_grad_(), {n: getattr(call, n) for n in wanted})
        found = torch.autograd.grad(run(call._replace(**leaves), trains=True), tree_leaves(leaves), grads)
    # An op's results must be its own, and cuDNN's share one buffer.
    return [gradient.clone(memory_format=torch.contiguous_format) for gradient in found]


def _in_pieces(layer: _Layer, pieces: Sequence[Tensor], state: Sequence[Tensor]) -> list[Tensor]:
    outputs = []
    for x in pieces:
        y, *state = layer(x, state)
        outputs.append(y)
    return [_cat(outputs, 0), *state]


def _joined(parts: Sequence[Sequence[Tensor]], y_axis: int, state_axis: int) -> list[Tensor]:
    outputs, *states = zip(*parts, strict=True)
    return [_cat(outputs, y_axis), *(_cat(state, state_axis) for state in states)]


def _cat(tensors: Sequence[Tensor], axis: int) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors), axis)


def _layer(call: LstmCall | GruCall, directions: Sequence[int], trains: bool) -> _Layer:
    weights = [weight for direction in directions for weight in _weights(call, direction)]
    # ROCm's library is acceptable too, and has no such layout.
    if torch.backends.cudnn.is_acceptable(call.x) and torch._use_cudnn_rnn_flatten_weight():
        weights = _packed(weights, call, len(directions), trains)
    # has_biases, num_layers, dropout, train, bidirectional, batch_first
    options = True, 1, 0.0, trains, len(directions) == 2, False

    def layer(x: Tensor, state: Sequence[Tensor]) -> Sequence[Tensor]:
        state = [s.contiguous() for s in state]
        with torch.autocast(x.device.type, enabled=False):
            if isinstance(call, GruCall):
                return torch.gru(x, state[0], weights, *options)
            return torch.lstm(x, state, weights, *options)

    return layer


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


def _packed(weights: list[Tensor], call: LstmCall | GruCall, directions: int, trains: bool) -> list[Tensor]:
    """The weights in one buffer, for this call. torch would copy them there too, but with a warning."""
    from torch.backends.cudnn import rnn

    mode = rnn.get_cudnn_mode("GRU" if isinstance(call, GruCall) else "LSTM")
    sizes = (
        call.x.shape[2],
        mode,
        call.hidden_size,
        call.w_hh[0].shape[1] * bool(getattr(call, "w_proj", None)),
    )
    # torch repoints these in place. `detach` would share the version counters that autograd checks.
    packed = [weight.data for weight in weights]
    with torch.no_grad(), torch.cuda.device(call.x.device):
        torch._cudnn_rnn_flatten_weight(packed, len(packed) // directions, *sizes, 1, False, directions == 2)
    return list(_InPlaceOf.apply(packed, *weights)) if trains else packed


class _InPlaceOf(torch.autograd.Function):
    """Gives copies of some tensors, whose gradients then go to those tensors."""

    @staticmethod
    def forward(ctx: Any, copies: list[Tensor], *originals: Tensor) -> tuple[Tensor, ...]:
        return tuple(copies)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, *grads
