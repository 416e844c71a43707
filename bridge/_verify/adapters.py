"""Lets a converted model take and return what its source does: in that order, and without explicit state."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from bridge._builder.programs.program import Program
from bridge._verify.runner import Arrays, Calls, Names, Replaying, Runner
from bridge._verify.torch_runner import to_array


def state_count(runner: Runner, given: int) -> int:
    """How many inputs follow the `given` ones, unless its names show that they are not state."""
    if runner.names is None:
        return max((runner.input_count or 0) - given, 0)
    inputs, outputs = runner.names
    following = [f"{name}_next" for name in inputs[given:]]
    return len(following) if following and list(outputs[-len(following) :]) == following else 0


class Carrying(Runner):
    """The last `count` results of each call are the last inputs of the next."""

    def __init__(self, runner: Runner, count: int, first: Callable[[Arrays], Sequence[Tensor]]) -> None:
        self._runner, self._count, self._first = runner, count, first
        self.runtime, self.rounds, self.is_static = runner.runtime, runner.rounds, runner.is_static
        self.dims = runner.dims and runner.dims[:-count]
        self._state: Arrays = []

    def reset(self) -> None:
        self._runner.reset()
        self._state = []

    def __call__(self, inputs: Arrays) -> Arrays:
        results = self._runner([*inputs, *(self._state or map(to_array, self._first(inputs)))])
        self._state = results[-self._count :]
        return results[: -self._count]


class Static(Runner):
    """A file written for TFLite Micro: it has one size, and int32 where `program` has int64."""

    is_static = True

    def __init__(self, runner: Runner, program: Program) -> None:
        self._runner, self.runtime, self.rounds = runner, runner.runtime, runner.rounds
        self.names, self.aliases, self.dims = runner.names, runner.aliases, runner.dims
        self._wide = {i for i, y in enumerate(program.outputs) if y.dtype == torch.int64}

    def reset(self) -> None:
        self._runner.reset()

    def __call__(self, inputs: Arrays) -> Arrays:
        results = self._runner([x.astype(np.int32) if x.dtype == np.int64 else x for x in inputs])
        return [y.astype(np.int64) if i in self._wide else y for i, y in enumerate(results)]


class Afresh(Replaying):
    """Every call starts from the initial state."""

    def run(self, calls: Calls) -> Calls:
        return [self._runner.run([inputs])[0] for inputs in calls]

    def other_kernels(self) -> Sequence[Runner]:
        return list(map(Afresh, self._runner.other_kernels()))


def order_of(offered: Sequence[Sequence[str]], wanted: Sequence[Sequence[str]]) -> list[int] | None:
    """Where each wanted name is among those offered, if some naming of each side has the same names."""
    for pair in itertools.product(offered, wanted):
        found, names = ([name.removesuffix(":0") for name in side] for side in pair)
        if sorted(found) == sorted(names) and len(set(names)) == len(names):
            return list(map(found.index, names))
    return None


def in_order(runner: Runner, wanted: Sequence[Names]) -> Runner:
    """TFLiteConverter shuffles inputs and outputs, and only its signature says which is which."""
    count = len(wanted[0][1])
    numbered = [f"output_{i}" for i in range(count)]  # what TensorFlow calls the items of a list
    inputs = order_of([names[0] for names in runner.namings], [names[0] for names in wanted])
    outputs = order_of([names[1] for names in runner.namings], [*(names[1] for names in wanted), numbered])
    shuffled = any(order and order != sorted(order) for order in (inputs, outputs))
    return _Reordered(runner, inputs, outputs) if shuffled else runner


class _Reordered(Runner):
    def __init__(self, runner: Runner, inputs: list[int] | None, outputs: list[int] | None) -> None:
        self._runner, self._inputs, self._outputs = runner, inputs, outputs
        self.runtime, self.rounds = runner.runtime, runner.rounds

    def reset(self) -> None:
        self._runner.reset()

    def __call__(self, inputs: Arrays) -> Arrays:
        if self._inputs:
            inputs = [inputs[self._inputs.index(i)] for i in range(len(inputs))]
        results = self._runner(inputs)
        return [results[i] for i in self._outputs] if self._outputs else results
