"""Keeps a call whole through torch's exporter, as one ONNX node of bridge's own domain."""

import json
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from bridge._builder.formats.onnx_placeholders import DOMAIN


def placeholder(name: str, args: Any, kwargs: dict[str, Any], results: Any) -> Any:
    """`results` give the types. The node's attribute spells the call, with tensors as types."""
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
