"""The source as its frontend reads it. It answers questions that a runtime cannot, and is never the truth."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from bridge._builder import vocabulary
from bridge._builder.programs.emit import to_module
from bridge._builder.programs.program import Program
from bridge._runtime import recurrent_ops
from bridge._verify.runner import Arrays, Refused
from bridge._verify.torch_runner import Torch, call_name

_WINDOWS = (*vocabulary.CONVS, *vocabulary.MAX_POOLS, *vocabulary.AVERAGE_POOLS, *vocabulary.FFTS)
_WINDOW_NAMES = set(map(call_name, _WINDOWS))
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
        operands = (node.args[0] for node in self.program.body.walk() if node.op in _WINDOWS)
        if all(x.dims is not None and all(isinstance(dim, int) for dim in x.dims[1:]) for x in operands):
            return False
        with suppress(Refused), (watch := _Windows()):
            self.runner.run([inputs])
        return watch.overhung


class _Windows(TorchFunctionMode):
    overhung = False

    def __torch_function__(self, op: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if call_name(op) not in _WINDOW_NAMES:
            return op(*args, **kwargs or {})
        self.overhung = True  # and it stays so if the call raises
        if not (result := op(*args, **kwargs or {})).numel():
            raise Refused("no window fits")
        self.overhung = False
        return result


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
