"""The calls that stay whole in a traced module's ONNX, each as a node of bridge's own domain."""

from typing import Any

import torch

from bridge._builder.operations.variables import variable
from bridge._runtime import gradients, int8, quantization, recurrent_ops
from bridge._runtime.fixed_point import fixed_point

DOMAIN = "bridge"

OWN_OPS: dict[str, Any] = {"lstm": recurrent_ops.lstm, "gru": recurrent_ops.gru, "int8_linear": int8.linear}
OWN_OPS |= {"fixed_point": fixed_point, "round_rows": int8.round_rows, **quantization.CALLS}

CALLS = OWN_OPS | {"variable": variable, "detach": torch.detach, "refuse": gradients.refuse}
# torch's exporter writes these wrongly, or not at all.
CALLS |= {name: getattr(torch, name) for name in ("atan2", "div", "remainder", "cumprod", "sort")}
