"""Keeps each of bridge's ops whole through torch's exporter, as one ONNX node of its own domain."""

import json
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from bridge._exporters.tracing import assumptions, gradients, layers, lengths, respelled, signals
from bridge._runtime import int8, quantization, recurrent_ops
from bridge._runtime.fixed_point import fixed_point

OPS = {"lstm": recurrent_ops.lstm, "gru": recurrent_ops.gru, "int8_linear": int8.linear}
OPS |= {"fixed_point": fixed_point, "round_rows": int8.round_rows, **quantization.CALLS}
_SPELLINGS = respelled.SPELLINGS | assumptions.SPELLINGS | layers.SPELLINGS | lengths.SPELLINGS
_SPELLINGS |= signals.SPELLINGS
DOMAIN = "bridge"


class Placeholders(TorchFunctionMode):
    def __init__(self, trains: bool) -> None:
        self._trains = trains

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._trains and function is nn.functional.embedding and kwargs["padding_idx"] is not None:
            with self:
                return gradients.embedding(*args, **kwargs)
        if function in _SPELLINGS:
            with self:
                if (spelled := _SPELLINGS[function](*args, **(kwargs or {}))) is not None:
                    return spelled
        results = function(*args, **(kwargs or {}))
        if self._trains and function in gradients.DETACHES and results.is_floating_point():
            return _placeholder("detach", args, {}, results)
        spellings = {name: (op, getattr(op, "overloadpacket", op)) for name, op in OPS.items()}
        name = next((name for name, ops in spellings.items() if function in ops), None)
        return results if name is None else _placeholder(name, args, kwargs or {}, results)


def _placeholder(name: str, args: Any, kwargs: dict[str, Any], results: Any) -> Any:
    """Traces one of bridge's ops as one ONNX node, whose attribute spells the call with tensors as types."""
    tensors: list[Tensor] = []

    def describe(x: Tensor) -> dict[str, Any]:
        tensors.append(x)
        return {"dtype": str(x.dtype), "dims": [dim if isinstance(dim, int) else None for dim in x.shape]}

    spelled = json.dumps([args, kwargs], default=describe)
    leaves = pytree.tree_leaves(results)
    types: Any = {"dtypes": [x.dtype for x in leaves], "shapes": [x.shape for x in leaves]}
    outputs = torch.onnx.ops.symbolic_multi_out(
        f"{DOMAIN}::{name}", tensors, {"call": spelled}, version=1, **types
    )
    return outputs[0] if isinstance(results, Tensor) else tuple(outputs)


def with_nested_placeholders(exported: ExportedProgram) -> ExportedProgram:
    """A function mode does not reach into the body of a cond or a scan, and a decomposition does."""
    bodies = [part for part in exported.graph_module.modules() if part is not exported.graph_module]
    called = {node.target for body in bodies if isinstance(body, fx.GraphModule) for node in body.graph.nodes}
    typing = False

    def decomposed(name: str, *args: Any, **kwargs: Any) -> Any:
        nonlocal typing
        if typing:
            return NotImplemented
        typing = True
        results = OPS[name](*args, **kwargs)  # only for their types
        typing = False
        return _placeholder(name, args, kwargs, results)

    table: Any = {op: partial(decomposed, name) for name, op in OPS.items() if op in called}
    return exported.run_decompositions(table) if table else exported
