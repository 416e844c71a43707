"""The order in which frontends, passes and exporters run."""

from typing import TYPE_CHECKING, Any

from torch import nn

from bridge._builder.lift import to_program
from bridge._builder.program import Program
from bridge._errors import BridgeError, Unsupported
from bridge._exporters.examples import specialised
from bridge._passes.modules import with_bridge_layers
from bridge._passes.state import with_state_mode
from bridge._runtime.module import ConvertedModule
from bridge._runtime.state import State
from bridge.frontends import formats
from bridge.frontends.request import Request

if TYPE_CHECKING:
    import onnx


def convert(model: Any, request: Request, fuse: bool, state: str) -> Program:
    program = formats.read(model, request)
    return with_state_mode(program, state)


def export_onnx(
    module: nn.Module, example_inputs: Any, dynamic_shapes: Any, opset: int | None
) -> "onnx.ModelProto":
    from bridge._exporters.onnx import from_program
    from bridge._exporters.onnx.writer import UnknownCall

    if not isinstance(module, nn.Module):
        raise BridgeError(f"an exporter takes a torch.nn.Module, not a {type(module).__name__}")
    reason = "the module did not come from to_torch"
    if isinstance(module, ConvertedModule):
        try:
            return from_program(specialised(to_program(module), example_inputs, dynamic_shapes), opset)
        except (UnknownCall, Unsupported) as error:  # the graph was edited, or holds a user's op
            reason = str(error)
    if example_inputs is None:
        raise BridgeError(f"example_inputs is needed to trace the module, because {reason}")
    if any(isinstance(part, State) and part.kept for part in module.modules()):
        raise BridgeError(f"the module must be traced, because {reason}; convert it with state='explicit'")

    from bridge._exporters.onnx.traced import from_module

    return from_module(with_bridge_layers(module).eval(), example_inputs, dynamic_shapes, opset)
