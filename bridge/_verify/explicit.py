"""Runs a file whose state is in inputs without defaults, as a TFLite file's explicit state is."""

from collections.abc import Callable, Sequence

from torch import Tensor

from bridge._verify.runner import Arrays, Runner
from bridge._verify.torch_runner import to_array


def state_count(runner: Runner, given: int) -> int:
    """How many inputs follow the `given` ones, if the last outputs are their next values."""
    inputs, outputs = runner.names or ((), ())
    following = [f"{name}_next" for name in inputs[given:]]
    return len(following) if following and list(outputs[-len(following) :]) == following else 0


class Carrying(Runner):
    """The last `count` results of each call are the last inputs of the next."""

    def __init__(self, runner: Runner, count: int, first: Callable[[Arrays], Sequence[Tensor]]) -> None:
        self._runner, self._count, self._first = runner, count, first
        self.runtime, self.rounds = runner.runtime, runner.rounds
        self._state: Arrays = []

    def reset(self) -> None:
        self._runner.reset()
        self._state = []

    def __call__(self, inputs: Arrays) -> Arrays:
        results = self._runner([*inputs, *(self._state or map(to_array, self._first(inputs)))])
        self._state = results[-self._count :]
        return results[: -self._count]
