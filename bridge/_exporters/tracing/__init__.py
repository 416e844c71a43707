"""Turns any module into ONNX through torch's own exporter. Every writer and the compiler start from that."""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import wraps
from typing import Any
from unittest.mock import patch

import onnx
import onnx_ir as ir
import onnxscript.optimizer
import torch
from onnx import ModelProto
from onnx_ir.passes.common import NameFixPass
from torch import fx, nn
from torch._export.verifier import SpecViolationError
from torch.export import Dim
from torch.fx.experimental import _config as shape_config
from torch.utils import _pytree as pytree

from bridge._builder.formats.onnx_placeholders import DOMAIN
from bridge._builder.graph import scope
from bridge._errors import BridgeError
from bridge._exporters.examples import Call
from bridge._exporters.onnx import checked_opset, stamped
from bridge._exporters.tracing import assumptions, expansion, gradients, layers, lengths
from bridge._exporters.tracing.respelling import Respelling, respelled
from bridge._exporters.tracing.state import CarriedState
from bridge._runtime.signature import Signature

_OLDEST_TRACED_OPSET = 18
_SCRIPTED = "is TorchScript, which cannot be traced here; use the nn.Module that it was made from"


def from_module(
    new_copy: Callable[[], nn.Module],
    call: Call,
    opset: int | None,
    expand: bool,
    signature: Signature | None = None,
    trains: bool = False,
) -> ModelProto:
    """`new_copy` gives a copy of the module to change. `signature` has its names, if it is a converted one.

    Without `expand`, bridge's ops stay placeholders, which only bridge can read. With `trains`, so do the
    parameters and what stops a gradient.
    """
    module = new_copy()
    opset = checked_opset(opset, {parameter.dtype for parameter in module.parameters()})
    if opset < _OLDEST_TRACED_OPSET:
        raise BridgeError(
            f"torch's exporter, which this module needs, writes opset {_OLDEST_TRACED_OPSET} or newer"
        )
    if isinstance(module, torch.jit.ScriptModule):
        raise BridgeError(f"the module {_SCRIPTED}")
    layers.without_batch_checks(module)
    conditions, state = assumptions.Conditions(), CarriedState(module)
    called = _Calling(module) if isinstance(module, fx.GraphModule) else module
    lowered = _lowered(called, call, opset, conditions, trains)
    state.refuse_other_state(lowered.exported_program, new_copy, call)
    traced = lowered.model
    if trains:
        gradients.hold_parameters(traced, module, "" if called is module else "model.", DOMAIN)
        if gradients.reroutes_gradients(new_copy(), call):
            gradients.refuse_gradients(traced, DOMAIN)
    # Folding only: the optimiser's rewrites drop small constants, and folding a Cast would undo int8.
    with suppress(RuntimeError):  # it fails on chunks of a dynamic axis, and leaves a valid model
        onnxscript.optimizer.fold_constants(
            traced, should_fold=lambda node: False if _dequantizes(node) else None
        )
    onnxscript.optimizer.remove_unused_nodes(traced)
    if signature:
        _rename(traced, signature, state.own_outputs(traced.graph))
    state.write(traced.graph)
    NameFixPass()(traced)
    model = ir.to_proto(traced)
    with scope.program_scope():  # one for all, so that a layer that is called twice is stored once
        expansion.rewrite(model, opset, conditions, expand)
    return stamped(model, opset)


class _Calling(nn.Module):
    """torch.export interprets a GraphModule's graph, and so skips its hooks."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        vars(self)["forward"] = wraps(model.forward)(lambda *args, **named: model(*args, **named))


def _lowered(
    module: nn.Module, call: Call, opset: int, conditions: assumptions.Conditions, trains: bool
) -> Any:
    try:
        with _quiet():
            # Otherwise a dynamic size whose example is 1 becomes fixed.
            with shape_config.patch(backed_size_oblivious=True), torch.no_grad():  # type: ignore[attr-defined]
                with conditions.watching(), Respelling(trains), lengths.kept_as_tensors():
                    sizes = _allowing_guards(call.dynamic_shapes)
                    exported = torch.export.export(module, call.args, call.named, dynamic_shapes=sizes)
                exported = respelled(exported)
            conditions.finish(exported)
            result: Any = torch.onnx.export(
                exported,
                dynamic_shapes=call.dynamic_shapes,
                opset_version=opset,
                optimize=False,
                verbose=False,
            )
    except (RuntimeError, ValueError, TypeError, SpecViolationError) as error:
        message = conditions.explain(error)
        parts = module.named_modules()
        if scripted := next((path for path, x in parts if isinstance(x, torch.jit.ScriptModule)), None):
            message = f"the module's part {scripted!r} {_SCRIPTED} ({message.splitlines()[0]})"
        raise BridgeError(message) from error
    conditions.check_lowering()
    return result


def _allowing_guards(dynamic_shapes: Any) -> Any:
    """torch refuses any guard on a named size, even one that only chooses strides. `Conditions` keeps those
    that matter. Sizes that others are derived from need their names."""
    dims = [dim for dim in pytree.tree_leaves(dynamic_shapes) if isinstance(dim, Dim)]
    related = {x for dim in dims if hasattr(dim, "root") for x in (dim, dim.root)}

    def unnamed(dim: Any) -> Any:
        return dim if dim in related else Dim.DYNAMIC(dim.min, dim.max if isinstance(dim.max, int) else None)

    return pytree.tree_map_only(Dim, unnamed, dynamic_shapes)


def _rename(model: ir.Model, signature: Signature, outputs: Sequence[ir.Value]) -> None:
    for x, port in zip(model.graph.inputs, signature.inputs, strict=False):
        x.name, dims = port.name, zip(x.shape or (), port.dims or (), strict=True)
        x.shape = ir.Shape([dim if isinstance(dim, int) else name for dim, name in dims])
    if len(outputs) == len(signature.outputs):  # a hook may have changed them
        for i, (x, name) in enumerate(zip(outputs, signature.outputs, strict=True)):
            model.graph.outputs[i] = named = ir.Value(name=name, type=x.type, shape=x.shape)
            model.graph.append(ir.node("Identity", [x], outputs=[named]))  # one tensor may be several outputs


def _dequantizes(node: Any) -> bool:
    return node.op_type == "Cast" and node.inputs[0].dtype == onnx.TensorProto.INT8


@contextmanager
def _quiet() -> Iterator[None]:
    """torch logs about packages that it does not need, and prints its graph before an error."""
    with ExitStack() as stack:
        for logger in map(logging.getLogger, ("torch.onnx", "torch.fx.experimental.symbolic_shapes")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        stack.enter_context(patch("torch.export._trace.print"))
        stack.enter_context(warnings.catch_warnings(action="ignore", category=FutureWarning))
        warnings.filterwarnings("ignore", "The tensor attribute")  # CarriedState judges those
        warnings.filterwarnings("ignore", r"# The axis name: (\w+) will not be used.* \1\.")
        yield
