"""A call like one that has been checked, written without loops: they would cost more than a small model."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from bridge._native import calls, function
from bridge._native.extents import is_fixed
from bridge._native.function import NativeFunction
from bridge._processor import machine
from bridge._runtime.state import State

Shortcut = Callable[[tuple[Any, ...]], Any]
_is_tracing, _dispatch_modes = torch._C._is_tracing, torch._C._len_torch_dispatch_stack

_SOURCE = """
def shortcut(args):
    if not (len(args) == {count} and accepts(*args){conditions}) or is_recorded():
        return None
    try:
        space = idle.pop()
    except IndexError:
        return None
    {preparations}
    failed = enter(model, sizes.unlocks, *space.head, {arguments})
    idle.append(space)
    return None if failed else {results}
"""
_compiled = lru_cache(256)(lambda source: compile(source, "<shortcut>", "exec"))


def shortcut(native: NativeFunction, args: Sequence[Tensor], kept: Sequence[State], packed: Any) -> Shortcut:
    """It takes a tuple like `args` while the state stays in place, and gives None where it does not apply.

    torch's guard compares each tensor's class, dtype, device, and fixed sizes and strides. Dynamic sizes do
    not apply once they have come often enough to get a function of their own.
    """
    plan = native.plan
    if plan.python_params or plan.python_results:
        return lambda args: None
    dims = [[size if is_fixed(size) else None for size in shape] for shape in plan.shapes[: len(args)]]
    strides = [
        [None] * x.ndim if None in fixed else [*x.stride()] for x, fixed in zip(args, dims, strict=True)
    ]
    guard = function.guards.TensorGuards(*args, dynamic_dims_sizes=dims, dynamic_dims_strides=strides)
    names = {"accepts": guard.check, "is_recorded": is_recorded, "empty": function.guards._empty_strided_cpu}
    names |= {
        "enter": machine.entry_point(),
        "owner_of_model": native,
        "model": native.address,
        "idle": native.idle,
    }
    names |= {"sizes": native.sizes(args), "sizes_of": native.sizes_of, "packed": packed}
    given, ys = [f"args[{i}]" for i in range(len(args))], [f"y{i}" for i in range(len(plan.written))]
    conditions, arguments = [], [f"{x}.data_ptr()" for x in given]
    for i, holder in enumerate(kept):
        names |= {f"holder{i}": holder, f"state{i}": holder.value, f"address{i}": holder.value.data_ptr()}
        conditions.append(f"holder{i}.value is state{i}")
        arguments.append(f"address{i}")
    arguments += [f"{y}.data_ptr()" for y in ys]
    preparations = [f"{y} = empty(*sizes.written[{i}])" for i, y in enumerate(ys)]
    if native.is_dynamic:
        shapes = [f"{x}.shape, " for x in (*given, *(f"state{i}" for i in range(len(kept))))]
        conditions += [f"{x}.is_contiguous()" for x, fixed in zip(given, dims, strict=True) if None in fixed]
        conditions += [
            f"(sizes := sizes_of({''.join(shapes[: plan.inputs])})) and sizes.calls < {calls.PATIENCE}"
        ]
        conditions += [f"sizes.state == [{''.join(state)}]"] if (state := shapes[plan.inputs :]) else []
        preparations += ["sizes.calls += 1", "space.sizes is sizes or space.fit(sizes)"]
        arguments.append("*sizes.given")
    source = _SOURCE.format(
        count=len(args),
        conditions="".join(f" and {condition}" for condition in conditions),
        preparations="; ".join(preparations),
        arguments=", ".join(arguments),
        results="y0" if packed is only else f"packed([{', '.join(ys)}])",
    )
    exec(_compiled(source), names)  # it holds no name from the model
    return names.pop("shortcut")


def is_recorded() -> bool:
    """Whether a tracer, a dispatch mode or forward-mode autograd must see each of a model's calls."""
    return bool(_is_tracing() or _dispatch_modes() or forward_ad._current_level >= 0)


def only(results: Sequence[Tensor]) -> Tensor:
    return results[0]
