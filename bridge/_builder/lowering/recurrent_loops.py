"""Recurrent layers spelled out as a scan of plain ops, for formats whose own op cannot express them."""

from collections.abc import Callable, Sequence
from typing import Any

from bridge._builder.graph.nodes import Dim, Value
from bridge._builder.lowering.fixed_point import integer_lstm
from bridge._builder.lowering.table import DECOMPOSITIONS
from bridge._builder.operations import control
from bridge._builder.operations.indexing import chunk
from bridge._builder.operations.quantization import Grid
from bridge._builder.operations.recurrent import activate, clip, float_weight
from bridge._builder.operations.tensors import cast, full
from bridge._builder.recorder.record import F, T, call
from bridge._calls import GruCall, LstmCall
from bridge._runtime import int8, recurrent_ops
from bridge._runtime.fixed_point.kernel import parsed

Step = Callable[..., Sequence[Value]]  # (input projection, *state) to the next state, output first
Direction = tuple[Value, Step]  # every step's input projection, and the step


def as_loops(arguments: Any, exact: bool = True) -> tuple[Value, ...]:
    """The results of the `LstmCall` or `GruCall`. Unless `exact`, only an integer LSTM's products round."""
    is_lstm = isinstance(arguments, LstmCall)
    if is_lstm and arguments.integers and exact:
        return integer_lstm(arguments)
    initial = [(arguments.h0, arguments.w_hh[0].shape[1])]
    initial += [(arguments.c0, arguments.hidden_size)] if is_lstm else []
    directions = [(_lstm if is_lstm else _gru)(arguments, d) for d in range(len(arguments.w_hh))]
    active = steps_that_run(arguments.x, arguments.lengths, arguments.mask)
    return run_directions(directions, initial, active, arguments.reverse, arguments.repeat_output)


DECOMPOSITIONS[recurrent_ops.lstm] = lambda *args, **kwargs: as_loops(LstmCall(*args, **kwargs))
DECOMPOSITIONS[recurrent_ops.gru] = lambda *args, **kwargs: as_loops(GruCall(*args, **kwargs))


def steps_that_run(x: Value, lengths: Value | None, mask: Value | None) -> Value | None:
    if lengths is None:
        return mask
    within = cast(T.arange(x.shape[0]), lengths.dtype)[:, None] < lengths
    return within if mask is None else within & mask


def run_directions(
    directions: Sequence[Direction],
    initial: Sequence[tuple[Value | None, Dim]],
    active: Value | None,
    reverse: bool,
    repeat_output: bool = False,
) -> tuple[Value, ...]:
    """The outputs [T, B, D * O], and then each final state [D, B, size]."""
    outputs, finals = [], []
    for d, (projected, step) in enumerate(directions):
        (steps, batch, _), flipped = projected.shape, [0] if reverse or d else []
        state = [full([batch, size], 0.0 if s is None else s[d], projected.dtype) for s, size in initial]
        if active is None:
            *last, ys = control.scan(_every_step(step), state, [T.flip(projected, flipped)])
        else:
            runs = T.broadcast_to(active, [steps, batch])[..., None]
            sequences = [T.flip(T.where(runs, projected, 0.0), flipped), T.flip(runs, flipped)]
            previous = full(state[0].shape, 0.0, projected.dtype)
            _, *last, ys = control.scan(_some_steps(step, repeat_output), [previous, *state], sequences)
        outputs.append(T.flip(ys, flipped))
        finals.append(last)
    return T.cat(outputs, -1), *(T.stack(parts) for parts in zip(*finals, strict=True))


def _every_step(step: Step) -> control.Body:
    def body(*arguments: Value) -> Sequence[Value]:
        state = step(arguments[-1], *arguments[:-1])
        return *state, state[0]

    return body


def _some_steps(step: Step, repeat_output: bool) -> control.Body:
    def body(previous: Value, *arguments: Value) -> Sequence[Value]:
        *old, projected, runs = arguments
        state = [T.where(runs, a, b) for a, b in zip(step(projected, *old), old, strict=True)]
        output = T.where(runs, state[0], previous if repeat_output else 0.0)
        return output, *state, output

    return body


def _linear(
    arguments: Any, field: str, d: int, biases: Sequence[Value] | None = None, rows: slice = slice(None)
) -> Callable[[Value], Value]:
    weight, bias = float_weight(arguments, field, d)[rows], biases[d][rows] if biases else None
    rounding = int8.ROUNDINGS.get(arguments.compute) if getattr(arguments, f"{field}_scale") else None
    kernel = parsed(arguments.integers) if getattr(arguments, "integers", "") else None
    if kernel and (field == "w_hh" or (field == "w_proj" and kernel.name == "8x8_16")):
        grid = Grid(*(kernel.output if field == "w_hh" else kernel.inputs[-1]))
        return lambda x: F.linear(grid.dequantize(grid.quantize(x)), weight, bias)
    return lambda x: F.linear(call(rounding, x, [-1]) if rounding else x, weight, bias)


def _lstm(a: Any, d: int) -> Direction:
    gate_function, candidate_function, cell_function = a.functions[d]
    recur = _linear(a, "w_hh", d)
    project = _linear(a, "w_proj", d, a.proj_bias) if a.w_proj else None

    def by_gate(rows: Value | None, names: str = a.gates) -> dict[str, Value]:
        return {} if rows is None else dict(zip(names, chunk(rows, -1, len(names)), strict=True))

    # Layer norm comes before the bias. Without it, the bias can join the input projection.
    gain, late_bias = (by_gate(t[d] if t and a.norm_gain else None) for t in (a.norm_gain, a.bias))
    peephole = by_gate(a.peephole[d] if a.peephole else None, a.gates.replace("g", ""))

    def step(projected: Value, h: Value, c: Value) -> Sequence[Value]:
        sums = by_gate(projected + recur(h))

        def gate(name: str, cell: Value) -> Value:
            z = sums[name] + peephole[name] * cell if name in peephole else sums[name]
            if gain:
                z = F.layer_norm(z, z.shape[-1:], gain[name], late_bias.get(name), a.norm_eps)
            return activate(candidate_function if name == "g" else gate_function, clip(z, a.gate_clip))

        i = gate("i", c) if "i" in sums else 1.0 - gate("f", c)
        f = gate("f", c) if "f" in sums else 1.0 - i
        c = clip(f * c + i * gate("g", c), a.cell_clip)
        h = gate("o", c) * activate(cell_function, c)
        return clip(project(h), a.proj_clip) if project else h, c

    return _linear(a, "w_ih", d, None if gain else a.bias)(a.x), step


def _gru(a: Any, d: int) -> Direction:
    gate_function, candidate_function = a.functions[d]
    split = None if a.reset_after else 2 * a.hidden_size
    recur = _linear(a, "w_hh", d, a.bias_hh, slice(split))

    def step(projected: Value, h: Value) -> Sequence[Value]:
        from_x, from_h = chunk(projected, -1, 3), chunk(recur(h), -1, 3 if a.reset_after else 2)
        reset, update = (activate(gate_function, clip(from_x[i] + from_h[i], a.gate_clip)) for i in (0, 1))
        recurrent = (
            reset * from_h[2]
            if a.reset_after
            else _linear(a, "w_hh", d, a.bias_hh, slice(split, None))(reset * h)
        )
        candidate = activate(candidate_function, clip(from_x[2] + recurrent, a.gate_clip))
        return [(1.0 - update) * candidate + update * h]

    return _linear(a, "w_ih", d, a.bias_ih)(a.x), step
