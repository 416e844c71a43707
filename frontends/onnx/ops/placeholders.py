"""bridge's own ops, as they stand in a traced module on its way to another format."""

import json
from collections.abc import Callable
from typing import Any

from bridge._builder import Value
from bridge._builder.formats.onnx_placeholders import CALLS, DOMAIN
from bridge._builder.recorder import record
from bridge._errors import Invalid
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


for _name, _function in CALLS.items():
    op.add(_name, _placeholder(_function), DOMAIN)
