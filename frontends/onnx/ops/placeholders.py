"""bridge's own ops, as they stand in a traced module on its way to another format."""

import json
from collections.abc import Callable
from typing import Any

import torch

from bridge._builder import Value
from bridge._builder.operations.variables import variable
from bridge._builder.recorder import record
from bridge._errors import Invalid
from bridge._runtime import gradients, int8, quantization, recurrent_ops
from bridge._runtime.fixed_point import fixed_point
from bridge.frontends.onnx.ops.table import op


def _placeholder(function: Any) -> Callable[..., Any]:
    def run(*tensors: Value, call: str) -> Any:
        """`call` is JSON for the arguments, in which each tensor is an object with a dtype."""
        supply = list(tensors)
        try:
            args, kwargs = json.loads(call, object_hook=lambda x: supply.pop(0) if "dtype" in x else x)
            return record.call(function, *args, **kwargs)
        except (AttributeError, IndexError, TypeError, ValueError) as error:
            raise Invalid(f"its call does not fit its inputs: {error}") from error

    return run


for _name, _function in {
    "lstm": recurrent_ops.lstm,
    "gru": recurrent_ops.gru,
    "int8_linear": int8.linear,
    "fixed_point": fixed_point,
    "round_rows": int8.round_rows,
    "variable": variable,
    "detach": torch.detach,
    "refuse": gradients.refuse,
    **quantization.CALLS,
}.items():
    op.add(_name, _placeholder(_function), "bridge")
