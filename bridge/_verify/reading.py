"""The source as its frontend reads it. It answers questions that a runtime cannot, and is never the truth."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from bridge._builder import vocabulary
from bridge._builder.programs.emit import to_module
from bridge._builder.programs.program import Program
from bridge._runtime import recurrent_ops, small_inputs
from bridge._verify.runner import Arrays, Refused
from bridge._verify.torch_runner import Torch, call_name

_POOLS = (*vocabulary.MAX_POOLS, *vocabulary.AVERAGE_POOLS, small_inputs.pool)
_WINDOWS = {call_name(op) for op in (*vocabulary.CONVS, *_POOLS, *vocabulary.FFTS)}
_WINDOWS |= {small_inputs.STAND_INS[op].__name__ for op in vocabulary.FFTS}
_CONVS = {call_name(op) for op in (*vocabulary.CONVS, *vocabulary.TRANSPOSED_CONVS)}
_PRODUCTS = {call_name(op) for op in (functional.linear, recurrent_ops.lstm, recurrent_ops.gru)}


class Reading:
    def __init__(self, program: Program) -> None:
        self.program = program

    @cached_property
    def runner(self) -> Torch:
        return Torch(to_module(self.program))

    def is_too_small(self, inputs: Arrays) -> bool:
        """Whether a window overhangs its input. Runtimes then return nothing, or garbage, and no error."""
        try:
            if self._strict:
                self._strict.run([inputs])
        except Refused as error:
            return isinstance(error, TooSmall)
        return False

    @cached_property
    def _strict(self) -> Torch | None:
        """A module whose windows must fit, if any meets a dynamic size."""
        operands = (node.args[0] for node in self.program.body.walk() if call_name(node.op) in _WINDOWS)
        if all(x.dims is not None and all(isinstance(dim, int) for dim in x.dims[1:]) for x in operands):
            return None
        module = to_module(self.program)
        for part in (part for part in module.modules() if isinstance(part, fx.GraphModule)):
            for node in part.graph.nodes:
                if call_name(node.target) in _WINDOWS:
                    node.target = _fitting(node.target)
            part.recompile()
        return Torch(module)


class TooSmall(Refused):
    """Inputs that the source takes, but that give it nothing to work on."""


def _fitting(op: Any) -> Callable[..., Tensor]:
    def window(*args: Any, **kwargs: Any) -> Tensor:
        if op is small_inputs.pool:
            args = (*args[:-1], False)  # no overhang
        with suppress(RuntimeError):
            if (result := op(*args, **kwargs)).numel():
                return result
        raise TooSmall

    return window


class Rounding(TorchFunctionMode):
    """Rounds the operands of every product to `levels` steps either side of zero.

    A whole activation has one scale, which is the coarsest that a runtime uses, and so has a weight's row.
    It shares no code with `quantize`, or a fault there would widen its own tolerance.
    """

    def __init__(self, levels: int) -> None:
        super().__init__()
        self._levels = levels

    def __torch_function__(self, op: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := call_name(op)) in _CONVS | _PRODUCTS:
            end = 3 if name in ("lstm", "gru") else 2
            weights = pytree.tree_map(lambda w: self._rounded(w, range(1, w.ndim)), args[1:end])
            args = (self._rounded(args[0], range(args[0].ndim)), *weights, *args[end:])
        return op(*args, **kwargs or {})

    def _rounded(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        if not x.is_floating_point() or not x.numel():
            return x
        step = x.abs().amax(list(axes), keepdim=True) / self._levels
        return torch.where(step > 0, torch.round(x / step) * step, x)
