"""Runs a torch module."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.utils import _pytree as pytree

from bridge._native.module import Compiled
from bridge._runtime import int8
from bridge._runtime.module import ConvertedModule, metadata_of
from bridge._runtime.state import State, reset_state
from bridge._verify.runner import Arrays, Refused, Runner


def call_name(op: Any) -> str:
    """The same for a function, a method and the op of an exported program."""
    return getattr(op, "__name__", "").split(".")[0].strip("_")


_ROUNDINGS = {*int8.ROUNDINGS, *map(call_name, (int8.linear, *int8.ROUNDINGS.values()))}


class Guarded(Refused):
    """An exported program declines a size that `torch.export` could not prove it right for."""


class Torch(Runner):
    """Runs the module itself: a copy would lose hooks and patches, and so might hide a fault."""

    runtime = "PyTorch"

    def __init__(self, module: nn.Module, input_count: int | None = None) -> None:
        self.module, self.input_count = module, input_count
        self.explicit = 0  # how many of each call's last results are the last arguments of the next
        self.dtypes: list[torch.dtype] = []
        self.eager = module.model if isinstance(module, Compiled) else module
        self.tokenizer = metadata_of(self.eager).tokenizer
        if isinstance(self.eager, ConvertedModule):
            inputs, outputs = self.eager.current_signature()
            self.dtypes = [port.dtype for port in inputs if not port.optional]
            self.explicit = len(inputs) - len(self.dtypes)
            names = [port.name for port in inputs[: len(self.dtypes)]]
            self.dims = [port.dims for port in inputs[: len(names)]]
            self.names = names, outputs[: len(outputs) - self.explicit]
        parts = list(self.eager.modules())
        words = {word for part in parts for word in _words(part)}
        tensors = (*self.eager.parameters(), *self.eager.buffers())
        narrow = any(x.dtype in (torch.int8, torch.uint8) for x in tensors)
        # An exported program spells the rounding of a convolution's input out.
        self.rounds = narrow and (not words.isdisjoint(_ROUNDINGS) or {"amax", "floor"} <= words)
        self._device = next((x.device for x in tensors), None)
        self._buffers = [(x, x.clone()) for x in module.buffers() if not x.is_inference()]
        self._states = [(part, part.value, part.fresh) for part in parts if isinstance(part, State)]
        self._modes = [(part, part.training) for part in parts]
        for part in parts:
            part.training = False  # an exported program refuses eval()
        self.state: list[Tensor] = []
        self.guards: dict[str, None] = {}  # those that have failed, in order

    @property
    def narrowed(self) -> bool:
        return any(dtype.is_floating_point and dtype.itemsize < 4 for dtype in self.dtypes)

    def reset(self) -> None:
        reset_state(self.module)
        self.state = []
        with torch.no_grad():
            for buffer, first in self._buffers:  # where an exported program keeps its state
                if not torch.equal(buffer, first):
                    buffer.copy_(first)

    def close(self) -> None:
        self.reset()
        for holder, value, fresh in self._states:
            holder.value, holder.fresh = value, fresh
        for part, training in self._modes:
            part.training = training

    def __call__(self, inputs: Arrays) -> Arrays:
        try:
            return self.call_through(self.module, inputs)
        except AssertionError as error:
            if not str(error).startswith("Guard failed: "):
                raise
            self.guards[str(error).removeprefix("Guard failed: ")] = None
            raise Guarded(error) from error

    def initial_state(self, inputs: Arrays) -> list[Tensor]:
        """What the module's explicit state defaults to, for inputs of these shapes."""
        self.run([inputs])
        holders = [holder for holder, _, _ in self._states] if self.state else []
        return [holder(x.shape) for holder, x in zip(holders, self.state, strict=True)]

    def call_through(self, forward: Callable[..., Any], inputs: Arrays) -> Arrays:
        tensors = [torch.tensor(x, device=self._device) for x in self.with_ids(inputs)]
        for i, dtype in enumerate(self.dtypes[: len(tensors)]):
            if dtype.is_floating_point and tensors[i].is_floating_point():  # after .half() or .double()
                tensors[i] = tensors[i].to(dtype)
        with torch.no_grad():
            results = pytree.tree_leaves(forward(*tensors, *self.state))
        count = len(results) - self.explicit
        self.state = results[count:]
        return [to_array(x) for x in results[:count]]


def to_array(x: Tensor) -> np.ndarray:
    return (x.float() if x.dtype == torch.bfloat16 else x).numpy(force=True).copy()


def _words(part: nn.Module) -> Iterator[object]:
    """The calls of a graph, one of bridge's layers or a source folder's class, and their `compute`."""
    if isinstance(part, fx.GraphModule):
        for node in part.graph.nodes:
            yield from (call_name(node.target), node.kwargs.get("compute"))
    elif isinstance(compute := getattr(part, "compute", None), str):
        yield compute
    elif code := getattr(part.forward, "__code__", None):
        yield from (*code.co_names, *code.co_consts)
