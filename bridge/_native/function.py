"""A plan's machine code, ready to call from Python."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bridge._native import memory, tensors
from bridge._native.calls import Sizes, checker
from bridge._native.extents import Extent
from bridge._native.plan import Plan
from bridge._native.scheduling.main_function import POLL
from bridge._native.tensors import View
from bridge._processor import machine
from bridge._processor.target import Target

# Inductor's own, which spare the dispatcher. With torch.empty, a small model's call would take twice as long.
guards: Any = torch._C._dynamo.guards


class NativeFunction:
    """Any number of threads may call it at once."""

    def __init__(self, plan: Plan, target: Target) -> None:
        self.address, self._code = machine.load(plan.listing.ir, target, "model")
        self.plan = plan._replace(listing=plan.listing._replace(ir=""))
        self.sizes_of, self.is_dynamic = checker(self.plan), bool(plan.unknowns.all)
        self._fixed = None if self.is_dynamic else self.sizes_of(*plan.shapes[: plan.inputs])
        self.idle: list[Workspace] = []

    def sizes(self, params: Sequence[Tensor]) -> Sizes | None:
        """None if the function does not take the inputs' dynamic sizes."""
        return self._fixed or self.sizes_of(*[x.shape for x in params[: self.plan.inputs]])

    def takes(self, params: Sequence[Tensor]) -> bool:
        return self.sizes(params) is not None

    def __call__(self, params: Sequence[Tensor]) -> list[Tensor] | None:
        """Each param is contiguous, and has the program's dtype, rank and fixed sizes.

        None if a dynamic size, an assertion or an index fails its check.
        """
        sizes = self.sizes(params)
        if sizes is None or sizes.state != [x.shape for x in params[self.plan.inputs :]]:
            return None
        try:
            space = self.idle.pop()
        except IndexError:
            space = Workspace(self.plan)
        space.fit(sizes)
        results = [guards._empty_strided_cpu(*layout) for layout in sizes.written]
        space.python = {number: params[i] for i, number in self.plan.python_params.items()}
        addresses = [x.data_ptr() for x in (*params, *results)]
        failed = machine.entry_point()(self.address, sizes.unlocks, *space.head, *addresses, *sizes.given)
        for i, number in () if failed else self.plan.python_results.items():
            results.insert(i, space.python[number].clone())
        space.python = {}
        self.idle.append(space)
        return None if failed else results


class Workspace:
    """What one call at a time needs: an arena, and the values that stay in Python."""

    def __init__(self, plan: Plan) -> None:
        self.python: dict[int, Any] = {}
        self._plan, self._room = plan, -1
        self._places: dict[int, list[list[Any]]] = {}  # each step's inputs and results, at the latest sizes
        self.sizes: Any = None

    def fit(self, sizes: Sizes) -> None:
        """Before a call. The arena only grows."""
        if sizes is self.sizes:
            return
        self.sizes, self._places = sizes, {}
        if sizes.arena > self._room:
            self._room = max(sizes.arena, self._room * 5 // 4)
            with torch.inference_mode(False):
                self._arena = memory.aligned_bytes(self._room)
            self.head = self._step, *(x.data_ptr() for x in (*self._plan.listing.constants, self._arena))

    def _placed(self, x: View | Extent | int) -> Any:
        """A tensor, a size, or the number of a value in Python."""
        if not isinstance(x, View):
            return x
        start = self.sizes.of(self._plan.listing.offsets[x.buffer])
        content = self._arena[start : start + self.sizes.of(tensors.numel(x)) * x.dtype.itemsize]
        return content.view(x.dtype).view([self.sizes.of(size) for size in x.shape])

    def _value(self, place: Any) -> Any:
        if isinstance(place, Extent):
            return self.sizes.of(place)
        return self.python[place] if isinstance(place, int) else place

    def _step(self, number: int) -> None:
        if number == POLL:  # Python runs its signal handlers on the way in
            return
        step = self._plan.steps[number]
        if number not in self._places:
            with torch.inference_mode(False):
                self._places[number] = [[*map(self._placed, side)] for side in (step.inputs, step.results)]
        inputs, results = self._places[number]
        with torch.no_grad(), torch._C._DisableAutocast():
            values = step.function.forward(*map(self._value, inputs))
            for place, value in zip(results, values, strict=True):
                if isinstance(place, int):  # it may be a view of the arena
                    self.python[place] = value.clone() if isinstance(value, Tensor) else value
                else:
                    place.copy_(value)
