"""Looks behind a last softmax or sigmoid, whose saturated results are the same for very different logits."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakIdKeyDictionary

from bridge._builder import Value, vocabulary
from bridge._runtime import quantization
from bridge._verify.runner import Arrays, Calls, Refused, Replaying, Runner, refusals
from bridge._verify.torch_runner import Torch, call_name

SQUASHES = (torch.softmax, torch.sigmoid)
# The logits go through the first kind of call as the results do, and pass the second by.
_MOVES = {*map(call_name, vocabulary.VIEWS), "view", "squeeze", "transpose", "flatten", "slice"}
_MOVES |= {"gather", "index", "index_select", "flip", "roll", "mean"}
_POINTWISE = {*map(call_name, vocabulary.ELEMENTWISE), *quantization.CALLS, "clone", "contiguous", "float"}


class Logits(Replaying):
    """Returns each output's logits in that output's layout, or an empty array if it has none.

    `module` is the model in torch. The numbers are `runner`'s own wherever its runtime can show them.
    """

    def __init__(self, runner: Runner, module: Torch) -> None:
        super().__init__(runner)
        self._module = module

    def run(self, calls: Calls) -> Calls:
        shown: Sequence[Mapping[str, np.ndarray]] = ()
        with suppress(Refused), refusals():
            shown = self._runner.squashed(calls)
        with refusals():
            self._module.reset()
            return [self._call(inputs, shown[i] if shown else {}) for i, inputs in enumerate(calls)]

    def _call(self, inputs: Arrays, operands: Mapping[str, np.ndarray]) -> Arrays:
        module = self._module.module
        forward = _WithOperands(module, operands).run if operands else module
        return self._module.call_through(partial(self._behind, forward), inputs)

    def _behind(self, forward: Callable[..., Any], *tensors: Tensor) -> list[Tensor]:
        with _Tracker() as tracker:
            results = pytree.tree_leaves(forward(*tensors))
        count = len(results) - self._module.explicit
        return [*(tracker.logits.get(x, torch.empty(0)) for x in results[:count]), *results[count:]]

    def other_kernels(self) -> Sequence[Runner]:
        return [Logits(other, self._module) for other in self._runner.other_kernels()]


def is_softmax(x: Value) -> bool:
    while x.op in vocabulary.VIEWS and isinstance(x.args[0], Value):
        x = x.args[0]
    return x.op is torch.softmax


class _Tracker(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.logits = WeakIdKeyDictionary()

    def __torch_function__(self, op: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = op(*args, **(kwargs := kwargs or {})), call_name(op)
        if name == "sigmoid":
            self.logits[result] = args[0].float().clone()
        elif name == "softmax":  # which a shift of all logits does not change
            self.logits[result] = args[0].float() - args[0].amax(args[1] if args[1:] else kwargs["dim"], True)
        elif name in _MOVES and args and isinstance(args[0], Tensor) and args[0] in self.logits:
            self.logits[result] = op(self.logits[args[0]], *args[1:], **kwargs)
        elif name in _POINTWISE:
            tensors = [x for x in args if isinstance(x, Tensor) and (x in self.logits or x.numel() > 1)]
            found = [self.logits.get(x) for x in tensors]
            if found and all(x is found[0] and x is not None and x.shape == result.shape for x in found):
                self.logits[result] = found[0]
        return result


class _WithOperands(fx.Interpreter):
    """Gives each softmax and sigmoid the operand that it had in the model's own runtime."""

    def __init__(self, module: Any, operands: Mapping[str, np.ndarray]) -> None:
        super().__init__(module)
        self._operands = operands

    def run_node(self, node: fx.Node) -> Any:
        operand = self._operands.get(node.meta.get("source", ""))
        if operand is None or node.target not in SQUASHES:
            return super().run_node(node)
        (own, *rest), kwargs = self.fetch_args_kwargs_from_env(node)
        return node.target(torch.tensor(operand).reshape(own.shape), *rest, **kwargs)
