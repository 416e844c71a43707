"""What verification needs of a model in its own runtime."""

import random
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Self

import numpy as np
import torch

from bridge._errors import BridgeError
from bridge._runtime.tokenizer import Tokenizer, is_text

Arrays = Sequence[np.ndarray]
Calls = Sequence[Arrays]  # the inputs, or the outputs, of consecutive calls
Names = tuple[Sequence[str], Sequence[str]]  # of the inputs and of the outputs

_LONGEST_CAUSE = 400


class CannotCheck(BridgeError):
    """There is nothing to compare with. This says nothing about the converted model."""


class Refused(Exception):
    """A runtime would not load a model, or would not run it on these inputs."""


class Inner(NamedTuple):
    """A tensor inside a source, and the name that frontends give to the node that makes it."""

    name: str
    node: str
    value: np.ndarray


class Runner(ABC):
    """Keeps the model's state from one call to the next, whatever form that state takes."""

    runtime: str
    names: Names | None = None  # without state that has a default
    aliases: Names | None = None  # what a signature calls the same tensors
    input_count: int | None = None  # of a saved module, which has no names
    dims: Sequence[Sequence[int | str | None] | None] | None = None  # that a converted model's inputs declare
    is_static = False  # whether its runtime takes one size only, so that no other is tried
    rounds = False  # whether it rounds activations to integers
    is_exact = False  # whether it is a full-integer model on LiteRT's reference kernels
    tokenizer: Tokenizer | None = None  # of a model that takes ids where its source takes text

    @property
    def namings(self) -> list[Names]:
        return [names for names in (self.aliases, self.names) if names is not None]

    @abstractmethod
    def __call__(self, inputs: Arrays) -> Arrays: ...

    @abstractmethod
    def reset(self) -> None: ...

    def close(self) -> None:
        """Leaves the caller's objects as they were."""
        return None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def at_its_fastest(self) -> "Runner":
        """With the runtime's default optimisations, some of which change the numbers."""
        return self

    def sample_rates(self) -> Sequence[int]:
        """The positions of the inputs that the model's own ops take as a sample rate."""
        return ()

    def other_kernels(self) -> Sequence["Runner"]:
        """The same model on the runtime's other implementations of integer arithmetic."""
        return ()

    def inner_tensors(self, calls: Calls) -> Sequence[Inner]:
        """Those of the outermost graph, in order, during the last of `calls`."""
        return ()

    def squashed(self, calls: Calls) -> Sequence[Mapping[str, np.ndarray]]:
        """For each call, what each softmax and sigmoid of the outermost graph takes, by the node's name."""
        return ()

    def with_ids(self, inputs: Arrays) -> Arrays:
        if self.tokenizer is None or not any(map(is_text, inputs)):
            return inputs
        return self.tokenizer.replaced(inputs, {}, lambda _, ids: ids.numpy())[0]

    def run(self, calls: Calls) -> Calls:
        """Starts from the initial state."""
        with refusals():
            self.reset()
            calls = list(map(self.with_ids, calls))
            if self.names is not None and calls and len(calls[0]) != len(self.names[0]):
                raise Refused(f"it takes the inputs {list(self.names[0])}, and is given {len(calls[0])}")
            return [self(inputs) for inputs in calls]


class Replaying(Runner):
    """Stands for another runner, and works on whole runs of calls."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self.runtime, self.rounds = runner, runner.runtime, runner.rounds

    @abstractmethod
    def run(self, calls: Calls) -> Calls: ...

    def __call__(self, inputs: Arrays) -> Arrays:
        return self.run([inputs])[0]

    def reset(self) -> None:
        return None

    def sample_rates(self) -> Sequence[int]:
        return self._runner.sample_rates()


@contextmanager
def random_state_kept() -> Iterator[None]:
    """Keras draws seeds as it builds a layer, and a model may draw numbers as it runs."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(range(torch.cuda.device_count() * torch.cuda.is_initialized())):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@contextmanager
def refusals() -> Iterator[None]:
    """The runtimes' errors share no base class."""
    try:
        yield
    except (CannotCheck, Refused):
        raise
    except Exception as error:
        raise Refused(" ".join(str(error).split())[:_LONGEST_CAUSE] or type(error).__name__) from error


def numpy_dtype(dtype: torch.dtype) -> np.dtype:
    try:
        return torch.empty(0, dtype=dtype).numpy().dtype
    except TypeError as error:
        raise CannotCheck(f"the source's runtime takes NumPy arrays, and NumPy has no {dtype}") from error
