"""Dropout with one mask for all gates needs no help from the cell, so its call can stay on a kernel."""

from typing import Any

import torch
from torch import Tensor

from bridge._calls import GruCall, LstmCall


def can_go_ahead(call: LstmCall | GruCall) -> bool:
    """A mask that needs a gradient would take it from the padding in skipped steps too."""
    return (noise := call.x_noise) is not None and noise.shape[1:2] == (1,) and not noise.requires_grad


def ahead_of(op: Any, call: Any) -> tuple[Tensor, ...]:
    """Each direction has its own mask, and so its own call."""
    outputs, *states = zip(*(op(**_direction(call, d)) for d in range(len(call.w_hh))), strict=True)
    return torch.cat(outputs, -1), *map(torch.cat, states)


def _direction(call: Any, d: int) -> dict[str, Any]:
    arguments = call._asdict()
    for name, value in arguments.items():
        if isinstance(value, list | tuple) or (name in ("h0", "c0") and value is not None):
            arguments[name] = value[d : d + 1]
    functions, count = call.activations.split(), len(call.functions[0])
    return arguments | {
        "x": call.x * call.x_noise[d, 0],
        "x_noise": None,
        "reverse": d == 1 if len(call.w_hh) == 2 else call.reverse,
        "activations": " ".join(functions[-count:] if d else functions[:count]),
    }
