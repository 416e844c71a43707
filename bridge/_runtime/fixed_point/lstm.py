"""The integer LSTMs: `bridge::lstm` with `integers`.

That is the text of a `Kernel`, named for its form. Its inputs are the grids of x, of h as the kernel reads
it, of c, and of the op's intermediates. Its output is the grid on which the call holds h. Its options have
the scale of each gate's part of each weight.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from bridge._errors import imported
from bridge._runtime.fixed_point import arithmetic as fixed
from bridge._runtime.fixed_point import generic, tables
from bridge._runtime.fixed_point.arithmetic import added, divided, halved, rescaled, saturated, single
from bridge._runtime.fixed_point.generic import arange, cast, constant, lookup, scan, sums, taken, wide
from bridge._runtime.fixed_point.kernel import Kernel, integers, parsed
from bridge._runtime.quantization import Grid

_KERNEL = "bridge._cpu_kernels.integer_lstm"
_Function = Callable[[Any], Any]
_DTYPES = {"peephole": torch.int16, "norm_gain": torch.int16, "bias": torch.int32, "proj_bias": torch.int32}


def weight_of(call: Any, field: str) -> Any:
    """The integers of one of the call's weights."""
    kernel, (x,) = parsed(call.integers), getattr(call, field)
    scales: Any = np.reshape(by_row(kernel.options[field], x.shape[0]), [-1, *[1] * (x.ndim - 1)])
    if own := getattr(call, f"{field}_scale", None):
        # Where the call holds h on another grid than the kernel reads it on, this scale makes up for that.
        ratio = kernel.output.scale / kernel.inputs[1].scale if field == "w_hh" else 1.0
        unit = cast(own[0], torch.float32)[:, None] * ratio
        if generic.largest(unit / constant(x, scales.astype(np.float32)) - 1.0) < 2**-9:  # so no weight moves
            return x
        x = cast(x, torch.float32) * unit
    dtype = torch.int64 if (kernel.name, field) == ("16x8", "bias") else _DTYPES.get(field, torch.int8)
    return integers(x, Grid(dtype, scales, 0), kernel.options.get(f"{field}_rest", ()))


def by_row(numbers: Any, rows: int) -> Any:
    return np.repeat(numbers, rows // len(numbers))


@lru_cache(maxsize=32)
def _table(form: str, is_tanh: bool, integer_bits: int) -> Tensor:
    """Of the sigmoid or tanh, from Q`integer_bits` to Q0, by the input's 16 bits."""
    q, scale = tables.every(torch.int16), 2.0 ** (integer_bits - 15)
    if form == "16x8":
        y = tables.squashed(q, scale, is_tanh)
    elif form == "8x8_8":
        y = (tables.IN_C["TANH" if is_tanh else "LOGISTIC"](q * scale) * 2**15).long()
    else:
        ratio = fixed.two_over_one_plus(fixed.exp(-q.abs(), integer_bits + is_tanh, 16), 16)
        y = saturated((ratio - 2**13) << 2 if is_tanh else ratio << 1, 16)
        y = y * q.sign() if is_tanh else torch.where(q == 0, 2**14, torch.where(q > 0, y, 2**15 - 1 - y))
    return saturated(y, 16).int().roll(2**15)


class _Cell:
    """8x8_16, which the other forms change in places."""

    def __init__(self, call: Any, kernel: Kernel) -> None:
        self.call, self.kernel, self.size = call, kernel, int(call.hidden_size)
        self.x, self.h, self.c, *self.inner = kernel.inputs
        self.cell_bits = 15 + round(math.log2(self.c.scale))
        self.weights = {field: weight_of(call, field) for field in kernel.options if getattr(call, field, 0)}
        self.clips = [
            int(min(single(max(kernel.options[name], 0) / grid.scale), torch.iinfo(grid.dtype).max))
            for name, grid in (("clip", self.c), ("output_clip", self.h))
        ]
        self.prepare()

    def prepare(self) -> None:
        options, gates = self.kernel.options, self.call.gates
        steps = [grid.scale if "norm_gain" in options else 2**-12 for grid in self.inner[4 - len(gates) : 4]]
        self.from_x = self.layer("w_ih", self.x, steps, None if "norm_gain" in options else "bias")
        self.from_h = self.layer("w_hh", self.h, steps)
        self.peepholes = {
            gate: single(self.c.scale * scale / steps[gates.index(gate)])
            for gate, scale in zip(gates.replace("g", ""), options.get("peephole", ()), strict=False)
        }
        self.hidden = self.inner[4]
        if "w_proj" in options:
            self.hidden = self.hidden._replace(zero=-self.hidden.zero)  # as the kernel has it
            self.project = self.layer("w_proj", self.hidden, [self.h.scale], "proj_bias")

    def layer(self, field: str, grid: Grid, steps: Sequence[float], bias: str | None = None) -> _Function:
        """From integers on `grid` to each gate's sums in its `steps`."""
        weight, offset = self.weights[field], self.weights.get(bias or "")
        units = single(np.multiply(self.kernel.options[field], grid.scale))
        real, to = by_row(single(units / steps), weight.shape[0]), Grid(torch.int16, 1.0, 0)

        def run(x: Any) -> Any:
            totals = sums(cast(x, grid.dtype), grid.zero, F.linear, weight, 0)
            if grid.dtype == torch.int16:  # whose sums have 64 bits
                return fixed.coarsely_rescaled(added(totals, offset), real)
            return fixed.rescaled_sums(totals, offset, real, weight.shape[1] * 2**16, to)

        return run

    def part(self, x: Any, gate: str, gates: str = "") -> Any:
        start = (gates or self.call.gates).index(gate) * self.size
        return x[..., start : start + self.size]

    def squash(self, x: Any, is_tanh: bool, integer_bits: int = 3) -> Any:
        return lookup(_table(self.kernel.name, is_tanh, integer_bits), x)

    def inputs(self, x: Any) -> Any:
        return saturated(self.from_x(x), 16)

    def sums(self, inputs: Any, h: Any) -> Any:
        return saturated(added(inputs, self.from_h(h)), 16)

    def gate(self, name: str, totals: Any, c: Any) -> Any:
        z = self.part(totals, name)
        if name in self.peepholes:
            z = saturated(wide(z) + rescaled(self.peephole(name, c) * wide(c), self.peepholes[name]), 16)
        if "norm_gain" in self.weights:
            gain, bias = (wide(self.part(self.weights[field], name)) for field in ("norm_gain", "bias"))
            scale = self.kernel.options["norm_gain"][self.call.gates.index(name)]
            z = saturated(self.normalised(wide(z), gain, bias, scale), 16)
        return self.squash(z, name == "g")

    def peephole(self, gate: str, c: Any) -> Any:
        """With a projection, the kernel takes the rows of c to be as long as those of h."""
        weights = wide(self.part(self.weights["peephole"], gate, self.call.gates.replace("g", "")))
        if (length := int(self.weights["w_hh"].shape[1])) == self.size:
            return weights
        rows = c.shape[0] if self.kernel.options["time_major"] else 1
        at = arange(c, rows)[:, None] * self.size + arange(c, self.size)
        return torch.where(at < rows * length, taken(weights, at % length), 0)

    def normalised(self, z: Any, gain: Any, bias: Any, scale: float) -> Any:
        mean = divided(torch.sum(z, [-1], True) << 10, self.size)
        variance = divided(torch.sum(z * z, [-1], True) * (2**20 // self.size) - mean * mean, 2**20)
        variance = torch.where(variance < 1, max(1, int(single(10000 * scale))), variance)
        y = fixed.multiplied((z << 10) - mean, *fixed.inverse_root(variance)) * gain + bias
        return rescaled(halved(wide(cast(y, torch.int32)), 10), scale * 2**12)

    def times(self, a: Any, b: Any, shift: int) -> Any:
        """As `halved` rounds, within 32 bits."""
        product = a * b
        return (product + (product >> 31) + 2 ** (shift - 1)) >> shift

    def output(self, gate: Any, squashed: Any) -> Any:
        hidden = rescaled(gate * squashed, single(2**-30 / self.hidden.scale)) + self.hidden.zero
        return self.project(saturated(hidden, 8)) + self.h.zero if "w_proj" in self.weights else hidden

    def step(self, h: Any, c: Any, inputs: Any) -> tuple[Any, Any]:
        totals = self.sums(inputs, h)
        f = self.gate("f", totals, c)
        i = self.gate("i", totals, c) if "i" in self.call.gates else (2**15 - 1) - f
        c = self.times(f, c, 15) + self.times(i, self.gate("g", totals, c), 15 + self.cell_bits)
        c = _clipped(c, self.clips[0], 16)
        h = self.output(self.gate("o", totals, c), self.squash(c, True, self.cell_bits))
        h = _clipped(h, self.clips[1] * ("w_proj" in self.weights), 8 * self.h.dtype.itemsize)
        return cast(h, torch.int32), cast(c, torch.int32)

    def run(self, x: Any, h: Any, c: Any) -> Sequence[Any]:
        return scan(self.inputs(x), self.step, h, c)


def _clipped(x: Any, bound: int, bits: int) -> Any:
    return torch.clamp(x, -bound, bound) if bound else saturated(x, bits)


class _CpuCell(_Cell):
    """The plain 8x8_16 cell on CPU tensors, whose time loop is a kernel."""

    def prepare(self) -> None:
        count, sides = len(self.call.gates), (("w_ih", self.x), ("w_hh", self.h))
        units = [by_row(self.kernel.options[field], count) * grid.scale for field, grid in sides]
        reals = single([*np.ravel(units) * 2**12, 2**-30 / self.inner[4].scale])
        forms = (False, 3), (True, 3), (True, self.cell_bits)
        self.tables = fixed.rescaling(reals).T.copy(), *(_table("8x8_16", *form).numpy() for form in forms)

    def run(self, x: Any, h: Any, c: Any) -> Sequence[Any]:
        zero, count = self.h.zero, len(self.call.gates)
        xs = np.subtract(x.numpy(), self.x.zero, dtype=np.int16, order="C")
        hs, cs = np.empty((2, len(x) + 1, *c.shape), np.int16)
        hs[0], cs[0] = h.numpy() - zero, c.numpy()
        w_ih, w_hh, bias = (self.weights[field].contiguous().numpy() for field in ("w_ih", "w_hh", "bias"))
        rest = self.size, count, 15 + self.cell_bits, self.clips[0] or 2**15, zero, self.inner[4].zero
        numbers = np.array([*x.shape, *rest], np.int64)
        imported(_KERNEL).run(xs, hs, cs, w_ih, w_hh, bias, bias.copy(), *self.tables, numbers)
        return list(map(torch.from_numpy, (hs[-1] + zero, cs[-1], hs[1:] + zero, cs[1:])))


class _NarrowCell(_Cell):
    """8x8_8, whose products are rounded to 8 bits. Its norm is in float32."""

    def prepare(self) -> None:
        total, *sides = (self.inner[12 - 3 * len(self.call.gates) + i :: 3] for i in range(3))
        self.from_x, self.from_h = map(self.side, ("w_ih", "w_hh"), (self.x, self.h), sides, [total] * 2)
        self.project = self.layer("w_proj", Grid(torch.int16, 2**-15, 0), [self.h.scale], "proj_bias")
        self.peepholes, self.cell_bits = {}, 0

    def side(self, field: str, grid: Grid, own: Sequence[Grid], total: Sequence[Grid]) -> _Function:
        (_, scales, zeros), rows = zip(*own, strict=True), self.size * len(own)
        layer, zero = self.layer(field, grid, scales), constant(self.call.x, by_row(zeros, rows))
        ratios = single(by_row(np.divide(scales, [grid.scale for grid in total]), rows))
        return lambda x: rescaled(saturated(wide(layer(x)) + zero, 8) - zero, ratios)

    def inputs(self, x: Any) -> Any:
        return self.from_x(x)

    def normalised(self, z: Any, gain: Any, bias: Any, scale: float) -> Any:
        z, gain, bias = (cast(x, torch.float32) for x in (z, gain, bias))
        terms = torch.permute(torch.stack([z, z * z]), [2, 0, 1])
        totals = scan(terms[1:], lambda a, b: [a + b], terms[0])[0][..., None]  # the order decides the sum
        mean, square = (totals[i] / constant(z, np.float32(self.size)) for i in (0, 1))
        variance = torch.where(torch.eq(square, mean * mean), 1e-8, square - mean * mean)
        root = cast(torch.sqrt(cast(variance, torch.float64)), torch.float32)  # torch's own may be an ulp off
        y = (z - mean) * (1.0 / root)
        return wide(fixed.nearest((y * gain * scale + bias * (scale / 1024)) * 4096.0))

    def output(self, gate: Any, squashed: Any) -> Any:
        return self.project(self.times(gate, squashed, 15)) + self.h.zero


class _WideCell(_Cell):
    """16x8, which only TFLite Micro has. It is made of that runtime's other int16 ops."""

    def sums(self, inputs: Any, h: Any) -> Any:
        return saturated(added(inputs, saturated(self.from_h(h), 16)), 16)

    def times(self, a: Any, b: Any, shift: int) -> Any:
        return saturated(rescaled(a * b, 2.0**-shift), 16)

    def output(self, gate: Any, squashed: Any) -> Any:
        return rescaled(gate * squashed, 2**-30 / self.h.scale)


def sequences(call: Any) -> Sequence[Any]:
    """The integers of h and of c before the first step, after the last, and after each in the order run."""
    kernel = parsed(call.integers)
    x = integers(torch.flip(call.x, [0]) if call.reverse else call.x, kernel.inputs[0])
    is_plain = call.bias and not (call.peephole or call.norm_gain or call.w_proj)
    has_kernel = is_plain and isinstance(x, Tensor) and x.is_cpu and not isinstance(imported(_KERNEL), str)
    forms = {"8x8_16": _CpuCell if has_kernel else _Cell, "8x8_8": _NarrowCell, "16x8": _WideCell}
    cell = forms[kernel.name](call, kernel)
    states = (call.h0, kernel.output, call.w_hh[0].shape[1]), (call.c0, cell.c, cell.size)
    first = [
        torch.broadcast_to(constant(x, np.int32(grid.zero)), [x.shape[1], size])
        if state is None
        else cast(integers(state[0], grid), torch.int32)
        for state, grid, size in states
    ]
    return *first, *cell.run(x, *first)
