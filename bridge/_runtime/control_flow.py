"""If, Scan and While: Python in eager mode, where that is far faster, and higher-order ops when compiled.

A body is a pure graph. Its last arguments are `captures`, the outer values and weights that it reads.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from bridge._runtime.tracing import is_exporting

Tensors = tuple[Tensor, ...]
Empties = Sequence[tuple[Tensor, Sequence[int]]]  # each stack's dtype and shape after no steps
_SCAN_DIFFERENTIATES = torch.__version__ >= "2.13"  # 2.11 fails on any carry that has no gradient
_READS_SIZES = "a loop that takes sizes from the values of tensors cannot be in a full graph"
_STAYS_PYTHON = "a loop with a data-dependent end cannot be differentiated in a full graph, or stack results"


class If(nn.Module):
    def __init__(self, then: fx.GraphModule, otherwise: fx.GraphModule) -> None:
        super().__init__()
        self.then, self.otherwise = then, otherwise

    def forward(self, condition: Tensor | int, captures: Sequence[Any]) -> Tensors:
        if not (torch.compiler.is_compiling() and isinstance(condition, Tensor)):
            return (self.then if condition else self.otherwise).forward(*captures)
        captures = _unaliased(captures)
        return torch.cond(
            condition,
            lambda: _copies(self.then.forward(*captures)),
            lambda: _copies(self.otherwise.forward(*captures)),
        )


class _Loop(nn.Module):
    reads_sizes = False

    def __init__(self, body: fx.GraphModule) -> None:
        super().__init__()
        graphs = (part.graph for part in body.modules() if isinstance(part, fx.GraphModule))
        self.body = body
        self.reads_sizes = any(
            node.target in ("item", torch.nonzero) for graph in graphs for node in graph.nodes
        )

    def __call__(self, *arguments: Any) -> Tensors:
        if self.reads_sizes and torch.compiler.is_compiling() and not is_exporting():
            return self._in_python(*arguments)
        return super().__call__(*arguments)

    def _in_python(self, *arguments: Any) -> Tensors:
        torch._dynamo.graph_break(msg=_READS_SIZES)
        return torch.compiler.disable(self.forward)(*arguments)


class Scan(_Loop):
    def forward(
        self, carried: Tensors, sequences: Tensors, empties: Empties, captures: Sequence[Any]
    ) -> Tensors:
        count = len(carried)
        if torch.compiler.is_compiling() and (
            _SCAN_DIFFERENTIATES or is_exporting() or not _needs_gradient((*carried, *sequences, *captures))
        ):
            return self._higher_order(carried, sequences, empties, _unaliased(captures))
        rows = []
        for elements in zip(*(sequence.unbind() for sequence in sequences), strict=True):
            results = self.body.forward(*carried, *elements, *captures)
            carried = results[:count]
            rows.append(results[count:])
        return *carried, *_stacks(rows, empties)

    def _higher_order(
        self, carried: Tensors, sequences: Tensors, empties: Empties, captures: Sequence[Any]
    ) -> Tensors:
        from torch._higher_order_ops import scan

        count, dtypes = len(carried), [x.dtype for x in carried]
        # scan refuses an empty carry, and cannot differentiate beside an integer one.
        hold = _as_floats if _needs_gradient((*carried, *sequences, *captures)) else _copies

        def step(state: Any, elements: Any) -> Any:
            results = self.body.forward(*_restored(state[1:], dtypes), *elements, *captures)
            return (state[0].clone(), *hold(results[:count])), hold(results[count:])

        spare = sequences[0].new_zeros((), dtype=torch.float32)
        last, stacks = scan(step, (spare, *hold(carried)), _copies(sequences))
        return *_restored(last[1:], dtypes), *_restored(stacks, [like.dtype for like, _ in empties])


class While(_Loop):
    def forward(
        self, condition: Tensor, carried: Tensors, empties: Empties, captures: Sequence[Any]
    ) -> Tensors:
        count = len(carried)
        # while_loop cannot stack, and can return wrong gradients without a word. Such loops stay Python.
        if torch.compiler.is_compiling() and not empties and not _needs_gradient((*carried, *captures)):
            captures = _unaliased(captures)
            return torch.while_loop(
                lambda again, *state: again.clone(),
                lambda again, *state: _copies(self.body.forward(*state, *captures)),
                _copies((condition, *carried)),
            )[1:]
        if torch.compiler.is_dynamo_compiling():
            torch._dynamo.graph_break(msg=_STAYS_PYTHON)
        rows = []
        while condition:
            results = self.body.forward(*carried, *captures)
            condition, carried = results[0], results[1 : 1 + count]
            rows.append(results[1 + count :])
        return *carried, *_stacks(rows, empties)


def _stacks(rows: list[Tensors], empties: Empties) -> list[Tensor]:
    if not rows:
        return [like.new_empty(shape) for like, shape in empties]
    return [torch.stack(column) for column in zip(*rows, strict=True)]


def _copies(tensors: Sequence[Tensor]) -> Tensors:
    """Higher-order ops refuse tensors that share memory, and strides that differ between paths."""
    return tuple(tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors)


def _as_floats(tensors: Sequence[Tensor]) -> Tensors:
    """Each integer as its high and low halves, which float64 holds exactly."""
    return _copies(
        [
            x
            if x.is_floating_point() or x.is_complex()
            else torch.stack([x.long() >> 32, x.long() & 0xFFFFFFFF], -1).double()
            for x in tensors
        ]
    )


def _restored(tensors: Sequence[Tensor], dtypes: Sequence[torch.dtype]) -> list[Tensor]:
    pairs = zip(tensors, dtypes, strict=True)
    return [
        x if x.dtype == dtype else (x[..., 0].long() << 32 | x[..., 1].long()).to(dtype) for x, dtype in pairs
    ]


def _unaliased(captures: Sequence[Any]) -> list[Any]:
    return [x.clone() if isinstance(x, Tensor) and not isinstance(x, nn.Parameter) else x for x in captures]


def _needs_gradient(values: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in values)
