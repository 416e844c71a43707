"""Replaces calls that torch would trace or write wrongly. A spelling returns None to leave its call alone.

Functions are replaced as the module runs, before they can fix a size. ATen ops are replaced in the traced
program, which reaches inside torch's own functions and the body of a cond, but takes a second trace.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.overrides import TorchFunctionMode

from bridge._builder.formats.onnx_placeholders import OWN_OPS
from bridge._exporters.tracing import (
    assumptions,
    complex_ops,
    gradients,
    layers,
    lengths,
    pools,
    real_ops,
    signals,
)
from bridge._exporters.tracing.placeholders import placeholder

_FUNCTIONS = (
    pools.SPELLINGS | assumptions.SPELLINGS | layers.SPELLINGS | lengths.SPELLINGS | signals.SPELLINGS
)
_OWN_NAMES = {x: name for name, op in OWN_OPS.items() for x in (op, getattr(op, "overloadpacket", op))}


class Respelling(TorchFunctionMode):
    def __init__(self, trains: bool) -> None:
        self._trains = trains

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._trains and function is nn.functional.embedding and kwargs["padding_idx"] is not None:
            with self:
                return gradients.embedding(*args, **kwargs)
        if function in _FUNCTIONS:
            with self:
                if (spelled := _FUNCTIONS[function](*args, **kwargs)) is not None:
                    return spelled
        results = function(*args, **kwargs)
        if self._trains and function in gradients.DETACHES and results.is_floating_point():
            return placeholder("detach", args, {}, results)
        return placeholder(_OWN_NAMES[function], args, kwargs, results) if function in _OWN_NAMES else results


def respelled(exported: ExportedProgram) -> ExportedProgram:
    if any(isinstance(x := node.meta.get("val"), Tensor) and x.is_complex() for node in _nodes(exported)):
        exported = _decomposed(exported, complex_ops.SPELLINGS)
    called = {str(node.target).replace("_.", ".") for node in _nodes(exported)}  # in place or not
    table = real_ops.SPELLINGS | {op: partial(_whole, op) for op in OWN_OPS.values()}
    table = {op: spell for op, spell in table.items() if str(op) in called}
    return _decomposed(exported, table) if table else exported


def _nodes(exported: ExportedProgram) -> list[fx.Node]:
    parts = (part for part in exported.graph_module.modules() if isinstance(part, fx.GraphModule))
    return [node for part in parts for node in part.graph.nodes]


def _whole(op: Any, *args: Any, **kwargs: Any) -> Any:
    return placeholder(_OWN_NAMES[op], args, kwargs, op(*args, **kwargs))


def _decomposed(exported: ExportedProgram, table: dict[Any, Callable[..., Any]]) -> ExportedProgram:
    spelling: set[Any] = set()  # a spelling may call its own op

    def decompose(op: Any, *args: Any, **kwargs: Any) -> Any:
        if op in spelling:
            return NotImplemented
        spelling.add(op)
        spelled = table[op](*args, **kwargs)
        spelling.remove(op)
        return NotImplemented if spelled is None else spelled

    return exported.run_decompositions({op: partial(decompose, op) for op in table})
