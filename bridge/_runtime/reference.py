"""Every variant of the recurrent ops in plain torch. It defines what the kernels must compute."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bridge._calls import Activation, GruCall, LstmCall, Tensors
from bridge._runtime.fixed_point import real
from bridge._runtime.fixed_point.kernel import parsed
from bridge._runtime.fixed_point.lstm import sequences
from bridge._runtime.int8 import ROUNDINGS, dequantize
from bridge._runtime.precision import widen

_State = tuple[Tensor, ...]  # h first
_Step = Callable[[Tensor, _State], tuple[_State, list[Tensor]]]  # the next state, and a row of the tape

_ACTIVATIONS: dict[str, Callable[[Tensor, float, float], Tensor]] = {
    "sigmoid": lambda x, alpha, beta: torch.sigmoid(x),
    "tanh": lambda x, alpha, beta: torch.tanh(x),
    "relu": lambda x, alpha, beta: torch.relu(x),
    "softsign": lambda x, alpha, beta: F.softsign(x),
    "softplus": lambda x, alpha, beta: F.softplus(x),
    "elu": lambda x, alpha, beta: F.elu(x, alpha),
    "leaky_relu": lambda x, alpha, beta: F.leaky_relu(x, alpha),
    "thresholded_relu": lambda x, alpha, beta: F.threshold(x, alpha, 0.0),
    "affine": lambda x, alpha, beta: x * alpha + beta,
    "hard_sigmoid": lambda x, alpha, beta: torch.clamp(x * alpha + beta, 0.0, 1.0),
    "scaled_tanh": lambda x, alpha, beta: torch.tanh(x * beta) * alpha,
    "clip": lambda x, alpha, beta: torch.clamp(x, alpha, beta),
}


def lstm(call: LstmCall, tape: Tensor | None = None) -> tuple[Tensor, ...]:
    if call.integers:
        return _integer_lstm(call, tape)
    sizes = call.w_hh[0].shape[1], call.hidden_size
    return _run(call, _lstm_direction, list(zip((call.h0, call.c0), sizes, strict=True)), tape)


def gru(call: GruCall, tape: Tensor | None = None) -> tuple[Tensor, ...]:
    return _run(call, _gru_direction, [(call.h0, call.hidden_size)], tape)


def _integer_lstm(call: LstmCall, tape: Tensor | None) -> tuple[Tensor, ...]:
    """The tape is that of a float step from each of its states."""
    kernel, flipped = parsed(call.integers), [0] if call.reverse else []
    pairs = zip(sequences(call), [kernel.output, kernel.inputs[2]] * 3, strict=True)
    h0, c0, h, c, hs, cs = (real(q, grid, call.x.dtype) for q, grid in pairs)
    if tape is not None:
        before = (torch.cat([first[None], rest])[:-1].flip(flipped) for first, rest in ((h0, hs), (c0, cs)))
        inputs, step = _lstm_direction(call, 0)
        tape[0] = torch.cat(step(inputs, tuple(map(widen, before)))[1], -1)
    return hs.flip(flipped), h[None], c[None]


def _lstm_direction(call: LstmCall, d: int) -> tuple[Tensor, _Step]:
    gate_function, candidate_function, cell_function = call.functions[d]
    recur = _linear(call, "w_hh", d)
    project = _linear(call, "w_proj", d, call.proj_bias) if call.w_proj else None

    def by_gate(tensors: Tensors, names: str) -> dict[str, Tensor]:
        return dict(zip(names, widen(tensors[d]).chunk(len(names), -1), strict=True)) if tensors else {}

    bias, gain = by_gate(call.bias, call.gates), by_gate(call.norm_gain, call.gates)
    peephole = by_gate(call.peephole, call.gates.replace("g", ""))

    def step(projected: Tensor, state: _State) -> tuple[_State, list[Tensor]]:
        h, c = state
        products = projected + recur(h)
        sums = dict(zip(call.gates, products.chunk(len(call.gates), -1), strict=True))
        kept = [h, products + call.bias[d] if call.bias and not gain else products, c]

        def gate(name: str, cell: Tensor) -> Tensor:
            z = sums[name] + peephole[name] * cell if name in peephole else sums[name]
            if gain:
                z = F.layer_norm(z, z.shape[-1:], gain[name], eps=call.norm_eps)
            z = clip(z + bias[name] if bias else z, call.gate_clip)
            return activate(candidate_function if name == "g" else gate_function, z)

        first = gate(call.gates[0], c)
        if call.gates == "ifgo":
            i, f = first, gate("f", c)
        else:
            i, f = (first, 1 - first) if call.gates == "igo" else (1 - first, first)
        c = clip(f * c + i * gate("g", c), call.cell_clip)
        h = gate("o", c) * activate(cell_function, c)
        if project:
            kept.append(project(h))
            h = clip(kept[-1], call.proj_clip)
        return (h, c), kept

    return _linear(call, "w_ih", d)(running_inputs(call)), step


def _gru_direction(call: GruCall, d: int) -> tuple[Tensor, _Step]:
    gate_function, candidate_function = call.functions[d]
    split = 2 * call.hidden_size
    recur_gates = _linear(call, "w_hh", d, call.bias_hh, slice(split))
    recur_candidate = _linear(call, "w_hh", d, call.bias_hh, slice(split, None))

    def step(projected: Tensor, state: _State) -> tuple[_State, list[Tensor]]:
        (h,) = state
        sums = projected[:, :split] + recur_gates(h)
        reset, update = activate(gate_function, clip(sums, call.gate_clip)).chunk(2, -1)
        recurred = recur_candidate(h if call.reset_after else reset * h)
        recurrent = reset * recurred if call.reset_after else recurred
        candidate = activate(candidate_function, clip(projected[:, split:] + recurrent, call.gate_clip))
        return ((1 - update) * candidate + update * h,), [h, sums, projected[:, split:], recurred]

    return _linear(call, "w_ih", d, call.bias_ih)(running_inputs(call)), step


def _run(
    call: LstmCall | GruCall,
    direction: Callable[..., tuple[Tensor, _Step]],
    initial: list[tuple[Tensor | None, int]],
    tape: Tensor | None,
) -> tuple[Tensor, ...]:
    (steps, batch), active = call.x.shape[:2], running_steps(call)
    sequences, finals = [], []
    for d in range(len(call.w_hh)):
        projected, step = direction(call, d)
        state = tuple(projected.new_zeros(batch, size) if s is None else widen(s[d]) for s, size in initial)
        output = zero = torch.zeros_like(state[0])
        inputs, outputs = projected.unbind(), [zero] * steps
        for t in reversed(range(steps)) if call.reverse or d else range(steps):
            if active is None:
                state, kept = step(inputs[t], state)
                output = state[0]
            else:
                runs = active[t, :, None]
                stepped, kept = step(inputs[t], state)
                state = tuple(torch.where(runs, new, old) for new, old in zip(stepped, state, strict=True))
                output = torch.where(runs, state[0], output if call.repeat_output else zero)
            outputs[t] = output
            if tape is not None:
                row = torch.cat(kept, -1)
                tape[d, t] = row if active is None else torch.where(runs, row, 0.0)
        sequences.append(torch.stack(outputs) if steps else zero.new_zeros(0, *zero.shape))
        finals.append(state)
    results = torch.cat(sequences, -1), *(torch.stack(parts) for parts in zip(*finals, strict=True))
    return tuple(result.to(call.x.dtype).contiguous() for result in results)


def running_steps(call: LstmCall | GruCall) -> Tensor | None:
    """[T, B], or None if every step runs."""
    if call.lengths is None:
        return call.mask
    within = torch.arange(len(call.x), device=call.x.device)[:, None] < call.lengths
    return within if call.mask is None else call.mask & within


def running_inputs(call: LstmCall | GruCall) -> Tensor:
    """x with zeros at skipped steps, where a NaN would reach the gradients even when multiplied by zero."""
    active = running_steps(call)
    return widen(call.x if active is None else torch.where(active[:, :, None], call.x, 0.0))


def float_weight(call: LstmCall | GruCall, name: str, d: int) -> Tensor:
    weight = getattr(call, name)[d]
    scales, zeros = getattr(call, f"{name}_scale"), getattr(call, f"{name}_zero", None)
    if scales:
        weight = dequantize(weight, widen(scales[d])[:, None], zeros[d][:, None] if zeros else None)
    return widen(weight)


def _linear(
    call: LstmCall | GruCall, name: str, d: int, biases: Tensors = None, rows: slice = slice(None)
) -> Callable[[Tensor], Tensor]:
    weight, bias = float_weight(call, name, d)[rows], widen(biases[d])[rows] if biases else None
    rounding = ROUNDINGS.get(call.compute) if getattr(call, f"{name}_scale") else None

    def product(x: Tensor, weight: Tensor = weight) -> Tensor:
        return F.linear(rounding(x, [-1]) if rounding else x, weight)

    def with_noise(x: Tensor) -> Tensor:
        masks = widen(noise[d])
        if len(masks) == 1:
            return product(x * masks[0])
        first, blocks = (rows.start or 0) // call.hidden_size, weight.split(call.hidden_size)
        return torch.cat([product(x * masks[gate], block) for gate, block in enumerate(blocks, first)], -1)

    noise: Any = {"w_ih": call.x_noise, "w_hh": call.h_noise}.get(name)
    apply = product if noise is None else with_noise
    return apply if bias is None else lambda x: apply(x) + bias


def activate(function: Activation, x: Tensor) -> Tensor:
    return _ACTIVATIONS[function.name](x, function.alpha, function.beta)


def clip(x: Tensor, bound: float) -> Tensor:
    return torch.clamp(x, -bound, bound) if bound > 0 else x
