"""A plan's machine code, ready to call from Python."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from bridge._native import machine, memory, tensors
from bridge._native.plan import Plan
from bridge._native.scheduling.main_function import POLL
from bridge._native.target import Target
from bridge._native.tensors import View
from bridge._runtime.state import State

_LONG_CYCLES = 50_000  # a shorter call would wait longer for the interpreter's lock than it runs
# Inductor's own, which spare the dispatcher. With torch.empty, a small model's call would take twice as long.
_guards: Any = torch._C._dynamo.guards
_is_tracing, _dispatch_modes = torch._C._is_tracing, torch._C._len_torch_dispatch_stack

_SHORTCUT = """
def make(owner, idle, accepts, packed, {bound}):
    def shortcut(args):
        if not (len(args) == {count} and accepts(*args){unchanged}) or is_recorded():
            return None
        try:
            space = idle.pop()
        except IndexError:
            return None
        {allocations}
        failed = enter(*space.head, {addresses})
        idle.append(space)
        return None if failed else {results}
    shortcut.owner = owner  # of the machine code
    return shortcut
"""


class NativeFunction:
    """Any number of threads may call it at once."""

    def __init__(self, plan: Plan, target: Target) -> None:
        self._model, self._code = machine.load(plan.listing.ir, target, "model")
        self.plan = plan._replace(listing=plan.listing._replace(ir=""))
        self._idle = [_Workspace(self.plan, self._model)]

    def __call__(self, params: Sequence[Tensor]) -> list[Tensor] | None:
        """Each param is contiguous, and of the program's type. None if an assertion or an index fails."""
        try:
            space = self._idle.pop()
        except IndexError:
            space = _Workspace(self.plan, self._model)
        results = [_guards._empty_strided_cpu(*layout) for layout in self.plan.written]
        space.python = {number: params[i] for i, number in self.plan.python_params.items()}
        failed = machine.entry_point()(*space.head, *(x.data_ptr() for x in (*params, *results)))
        for i, number in () if failed else self.plan.python_results.items():
            results.insert(i, space.python[number].clone())
        space.python = {}
        self._idle.append(space)
        return None if failed else results

    def shortcut(self, inputs: Sequence[Tensor], kept: Sequence[State], packed: Callable[..., Any]) -> Any:
        """The same call again, on inputs like these and while the state is in place, written without loops.

        It takes a tuple of inputs, and gives None where it does not apply. torch's guard compares each
        input's class, sizes, strides, dtype and device.
        """
        if self.plan.python_params or self.plan.python_results:
            return lambda args: None
        guard = _guards.TensorGuards(*inputs, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        make = _shortcut_maker(len(inputs), len(kept), len(self.plan.written), packed is only)
        states = (part for holder in kept for part in (holder, holder.value, holder.value.data_ptr()))
        return make(self, self._idle, guard.check, packed, *states, *self.plan.written)


@cache
def _shortcut_maker(inputs: int, states: int, results: int, is_single: bool) -> Callable[..., Any]:
    ys = [f"y{i}" for i in range(results)]
    addresses = [f"args[{i}].data_ptr()" for i in range(inputs)] + [f"address{i}" for i in range(states)]
    source = _SHORTCUT.format(
        bound=", ".join(
            [*(f"holder{i}, state{i}, address{i}" for i in range(states)), *(f"{y}_type" for y in ys)]
        ),
        count=inputs,
        unchanged="".join(f" and holder{i}.value is state{i}" for i in range(states)),
        allocations="; ".join(f"{y} = empty(*{y}_type)" for y in ys),
        addresses=", ".join([*addresses, *(f"{y}.data_ptr()" for y in ys)]),
        results="y0" if is_single else f"packed([{', '.join(ys)}])",
    )
    names = {"enter": machine.entry_point(), "empty": _guards._empty_strided_cpu}
    names["is_recorded"] = is_recorded
    exec(source, names)  # it holds no name from the model
    return names["make"]


def is_recorded() -> bool:
    """Whether a tracer, a dispatch mode or forward-mode autograd must see each of a model's calls."""
    return bool(_is_tracing() or _dispatch_modes() or forward_ad._current_level >= 0)


def only(results: Sequence[Tensor]) -> Tensor:
    return results[0]


class _Workspace:
    """What one call at a time needs: an arena, and the values that stay in Python."""

    def __init__(self, plan: Plan, model: int) -> None:
        self.python: dict[int, Any] = {}
        self._offsets = plan.listing.offsets
        with torch.inference_mode(False):
            self._arena = memory.aligned_bytes(plan.listing.arena)
            self._steps = [
                (step.function.forward, [*map(self._placed, step.inputs)], [*map(self._placed, step.results)])
                for step in plan.steps
            ]
        table = (block.data_ptr() for block in (*plan.listing.constants, self._arena))
        self.head = model, int(plan.listing.cycles > _LONG_CYCLES), self._step, *table

    def _placed(self, x: View | int) -> Any:
        if isinstance(x, int):
            return x
        content = self._arena[self._offsets[x.buffer] :][: tensors.numel(x) * x.dtype.itemsize]
        return content.view(x.dtype).view(x.shape)

    def _step(self, number: int) -> None:
        if number == POLL:  # Python runs its signal handlers on the way in
            return
        function, inputs, results = self._steps[number]
        with torch.no_grad(), torch._C._DisableAutocast():
            values = function(*(self.python[x] if isinstance(x, int) else x for x in inputs))
            for place, value in zip(results, values, strict=True):
                if isinstance(place, int):  # it may be a view of the arena
                    self.python[place] = value.clone() if isinstance(value, Tensor) else value
                else:
                    place.copy_(value)
