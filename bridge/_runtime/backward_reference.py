"""The reverse time loops, derived by hand, in plain torch. They define what the kernels' must compute.

Each step is replayed from its row of the tape. `dv` is the gradient of the loss with respect to `v`.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from bridge._calls import Activation, Gradients, GruCall, LstmCall
from bridge._runtime.precision import widen
from bridge._runtime.reference import activate, clip, running_steps

_State = tuple[Tensor, ...]  # h first
# From a row of the tape and the next state's gradient: the earlier state's, a row of `Gradients.steps`,
# and the step's share of the vectors' gradients.
_Step = Callable[[Tensor, _State], tuple[_State, list[Tensor], dict[str, Tensor]]]

# At a corner, each is what torch's autograd takes.
_SLOPES: dict[str, Callable[[Tensor, Tensor, float, float], Tensor]] = {
    "sigmoid": lambda x, y, alpha, beta: y * (1 - y),
    "tanh": lambda x, y, alpha, beta: 1 - y * y,
    "relu": lambda x, y, alpha, beta: torch.ones_like(x).masked_fill(x <= 0, 0),
    "softsign": lambda x, y, alpha, beta: (1 + x.abs()) ** -2,
    "softplus": lambda x, y, alpha, beta: torch.sigmoid(x),
    "elu": lambda x, y, alpha, beta: torch.where(x <= 0, y + alpha, 1.0),
    "leaky_relu": lambda x, y, alpha, beta: torch.ones_like(x).masked_fill(x <= 0, alpha),
    "thresholded_relu": lambda x, y, alpha, beta: torch.ones_like(x).masked_fill(x <= alpha, 0),
    "affine": lambda x, y, alpha, beta: torch.full_like(x, alpha),
    "hard_sigmoid": lambda x, y, alpha, beta: (y == x * alpha + beta).to(x.dtype) * alpha,
    "scaled_tanh": lambda x, y, alpha, beta: (1 - torch.tanh(x * beta) ** 2) * (alpha * beta),
    "clip": lambda x, y, alpha, beta: (y == x).to(x.dtype),
}


def unwind_lstm(call: LstmCall, tape: Tensor, gradients: Gradients) -> None:
    assert gradients.c is not None
    for d in range(len(call.w_hh)):
        _sweep(call, d, _lstm_step(call, d), tape, gradients, (gradients.h[d], gradients.c[d]))


def unwind_gru(call: GruCall, tape: Tensor, gradients: Gradients) -> None:
    for d in range(len(call.w_hh)):
        _sweep(call, d, _gru_step(call, d), tape, gradients, (gradients.h[d],))


class _Gate:
    """One gate of one LSTM step, replayed. Its peephole sees `c`."""

    def __init__(self, call: LstmCall, d: int, name: str, sums: Tensor, c: Tensor) -> None:
        def part(vector: Tensor, names: str = call.gates) -> Tensor:
            return widen(vector.narrow(-1, names.index(name) * call.hidden_size, call.hidden_size))

        self.c, z = c, part(sums)
        self.peephole = self.gain = None
        if call.peephole and name != "g":
            self.peephole = part(call.peephole[d], call.gates.replace("g", ""))
            z = z + self.peephole * c
        if call.norm_gain:
            variance, mean = torch.var_mean(z, -1, correction=0, keepdim=True)
            self.gain, self.inverse_deviation = part(call.norm_gain[d]), torch.rsqrt(variance + call.norm_eps)
            self.normalized = (z - mean) * self.inverse_deviation
            z = self.normalized * self.gain + (part(call.bias[d]) if call.bias else 0)
        self.value, self.slope = _replay(call.functions[d][name == "g"], z, call.gate_clip)
        self.shares: dict[str, Tensor] = {}

    def unwind(self, dvalue: Tensor) -> Tensor | float:
        """Sets `dsum` and the gate's `shares` of the vectors' gradients. Returns what it adds to dc."""
        self.shares["bias"] = dz = dvalue * self.slope
        if self.gain is not None:
            self.shares["norm_gain"] = dz * self.normalized
            dz = dz * self.gain
            along = (dz * self.normalized).mean(-1, True)
            dz = (dz - dz.mean(-1, True) - self.normalized * along) * self.inverse_deviation
        self.dsum = dz
        if self.peephole is None:
            return 0.0
        self.shares["peephole"] = dz * self.c
        return dz * self.peephole


def _lstm_step(call: LstmCall, d: int) -> _Step:
    def step(kept: Tensor, dstate: _State) -> tuple[_State, list[Tensor], dict[str, Tensor]]:
        (_, sums, c, projection), (dh, dc) = kept.split(call.tape_widths, -1), dstate
        gates = {name: _Gate(call, d, name, sums, c) for name in call.gates[:-1]}
        i = gates["i"].value if "i" in gates else 1 - gates["f"].value
        f = gates["f"].value if "f" in gates else 1 - i
        g = gates["g"].value
        unclipped = f * c + i * g
        gates["o"] = o = _Gate(call, d, "o", sums, clip(unclipped, call.cell_clip))
        squashed, squash_slope = _replay(call.functions[d][2], o.c)

        for_w_proj = []
        if call.w_proj:
            dprojection = _unless_clipped(dh, projection, call.proj_clip)
            for_w_proj, dh = [o.value * squashed, dprojection], dprojection @ call.w_proj[d]
        dc = dc + dh * o.value * squash_slope + o.unwind(dh * squashed)
        dc = _unless_clipped(dc, unclipped, call.cell_clip)
        di, df, dg = dc * g, dc * c, dc * i
        dvalues = {"ifgo": (di, df, dg), "igo": (di - df, dg), "fgo": (df - di, dg)}[call.gates]
        dc = dc * f + sum(gates[name].unwind(dv) for name, dv in zip(call.gates[:-1], dvalues, strict=True))

        dsums = torch.cat([gate.dsum for gate in gates.values()], -1)
        shares = {
            vector: torch.cat([gate.shares[vector] for gate in gates.values() if vector in gate.shares], -1)
            for vector in o.shares
        }
        return (dsums @ call.w_hh[d], dc), [dsums, *for_w_proj], shares

    return step


def _gru_step(call: GruCall, d: int) -> _Step:
    gate_function, candidate_function = call.functions[d]
    w_gates, w_candidate = call.w_hh[d].tensor_split([2 * call.hidden_size])

    def step(kept: Tensor, dstate: _State) -> tuple[_State, list[Tensor], dict[str, Tensor]]:
        (h, reset_sum, update_sum, projected, recurred), (dh,) = kept.split(call.tape_widths, -1), dstate
        reset, reset_slope = _replay(gate_function, reset_sum, call.gate_clip)
        update, update_slope = _replay(gate_function, update_sum, call.gate_clip)
        candidate_sum = projected + (reset * recurred if call.reset_after else recurred)
        candidate, candidate_slope = _replay(candidate_function, candidate_sum, call.gate_clip)

        dupdate_sum = dh * (h - candidate) * update_slope
        dcandidate_sum = dh * (1 - update) * candidate_slope
        if call.reset_after:
            for_w_hh = dcandidate_sum * reset
            dreset, dh = dcandidate_sum * recurred, dh * update + for_w_hh @ w_candidate
        else:
            for_w_hh, dreset_h = reset * h, dcandidate_sum @ w_candidate
            dreset, dh = dreset_h * h, dh * update + dreset_h * reset
        dgates = torch.cat([dreset * reset_slope, dupdate_sum], -1)
        return (dh + dgates @ w_gates,), [dgates, dcandidate_sum, for_w_hh], {}

    return step


def _sweep(
    call: LstmCall | GruCall, d: int, step: _Step, tape: Tensor, gradients: Gradients, dstate: _State
) -> None:
    """Moves `dstate`, in place, from the final state to the initial one."""
    active, steps, out = running_steps(call), len(call.x), dstate[0].shape[1]
    repeated = torch.zeros_like(dstate[0])  # of the outputs that repeat the next step to unwind

    def if_running(new: Tensor, old: Tensor | float) -> Tensor:
        return new if active is None else torch.where(active[t, :, None], new, old)

    for t in range(steps) if call.reverse or d else reversed(range(steps)):
        dy = gradients.y[t, :, d * out : (d + 1) * out]
        if call.repeat_output:
            dy = dy + repeated
            repeated = if_running(torch.zeros_like(dy), dy)
        earlier, row, shares = step(tape[d, t], (dstate[0] + dy, *dstate[1:]))
        for old, new in zip(dstate, earlier, strict=True):
            old.copy_(if_running(new, old))
        gradients.steps[d, t] = if_running(torch.cat(row, -1), 0.0)
        for name, share in shares.items():
            if (total := getattr(gradients, name)) is not None:
                total[d] += if_running(share, 0.0)


def _replay(function: Activation, z: Tensor, bound: float = 0.0) -> tuple[Tensor, Tensor]:
    """The value and the slope of `function` after a clip."""
    x = clip(z, bound)
    y = activate(function, x)
    return y, _unless_clipped(_SLOPES[function.name](x, y, function.alpha, function.beta), z, bound)


def _unless_clipped(gradient: Tensor, unclipped: Tensor, bound: float) -> Tensor:
    return torch.where(unclipped.abs() <= bound, gradient, 0.0) if bound > 0 else gradient
