"""Names one integer op of TFLite, and turns its float operands back into their integers."""

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bridge._runtime.fixed_point.arithmetic import single
from bridge._runtime.fixed_point.generic import apply, cast, constant, wide
from bridge._runtime.quantization import Grid, quantize

CLAMPS = {"RELU": (0.0, None), "RELU6": (0.0, 6.0), "RELU_N1_TO_1": (-1.0, 1.0), "RELU_0_TO_1": (0.0, 1.0)}


class Kernel(NamedTuple):
    """Stored modules hold it as JSON, so fields may only be added, with defaults."""

    name: str
    inputs: Sequence[Any]  # of Grid; a scale of 0 is left to the call's `weight_scale`
    output: Any  # a Grid, or None for a comparison
    options: Mapping[str, Any] = {}
    activation: str = "NONE"
    rest: Sequence[int] = ()  # the steps of the bias that float32 loses

    def __str__(self) -> str:
        return json.dumps(self, default=str)

    @property
    def clamp(self) -> tuple[float | None, float | None]:
        return CLAMPS.get(self.name) or CLAMPS.get(self.activation) or (None, None)


@lru_cache(maxsize=4096)
def bounds(grid: Grid, low: float | None, high: float | None) -> tuple[int, int]:
    """Of a result's integers."""
    limits = torch.iinfo(grid.dtype)

    def level(real: float) -> int:
        steps = np.trunc(single(real / grid.scale) + np.copysign(0.5, real))
        return int(np.clip(steps + grid.zero, limits.min, limits.max))

    return limits.min if low is None else level(low), limits.max if high is None else level(high)


@lru_cache(maxsize=4096)
def parsed(text: str) -> Kernel:
    def grid(entry: Any) -> Any:
        return entry and Grid(getattr(torch, entry[0].removeprefix("torch.")), *entry[1:])

    name, inputs, output, *others = json.loads(text)
    return Kernel(name, tuple(map(grid, inputs)), grid(output), *others)


class Operand(NamedTuple):
    q: Any
    scale: Any  # a number, or an array with one for each output channel
    zero: int

    @property
    def shape(self) -> Any:
        return self.q.shape

    @property
    def centred(self) -> Any:
        return wide(self.q) - self.zero if self.zero else wide(self.q)


def integers(x: Any, grid: Grid, rest: Sequence[int] = ()) -> Any:
    """Those that `x` stands for. The scale may be an array."""
    dtype, scale, zero = grid
    if dtype.itemsize > 2:
        limits = torch.iinfo(dtype)
        steps = cast(x, torch.float64) / constant(x, np.where(scale, scale, np.inf))
        steps = wide(torch.clamp(torch.round(steps), max(limits.min, -(2.0**62)), min(limits.max, 2.0**62)))
        return cast(torch.clamp(steps + constant(x, rest), limits.min, limits.max) if rest else steps, dtype)
    levels = str(dtype).removeprefix("torch.")
    step = constant(x, np.where(scale, scale, np.inf).astype(np.float32))
    offset = constant(x, np.array(zero, levels)) if zero else None
    return apply(cast(x, torch.float32), quantize, step, offset, levels)


def operands_of(kernel: Kernel, floats: Sequence[Any], weight_scale: Tensor | None) -> list[Operand]:
    found: list[Operand] = []
    for x, (dtype, scale, zero) in zip(floats, kernel.inputs, strict=True):
        is_bias = dtype.itemsize > 2
        if not scale and is_bias:
            scale = single(found[0].scale * found[1].scale)
        elif not scale and weight_scale is not None:
            scale = weight_scale.detach().float().cpu().double().numpy()
        q = integers(x, Grid(dtype, scale, zero), kernel.rest)
        found.append(Operand(q, np.reshape(scale, -1) if np.ndim(scale) else scale, zero))
    return found
