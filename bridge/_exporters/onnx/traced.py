"""Exports any module through torch's own exporter, and then writes bridge's ops into the result."""

import json
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial, wraps
from typing import Any

import onnx
import onnx_ir as ir
import onnxscript.optimizer
import torch
from onnx import GraphProto, ModelProto, NodeProto, helper, numpy_helper
from onnx_ir.passes.common import NameFixPass
from torch import Tensor, fx, nn
from torch._export.verifier import SpecViolationError
from torch.export import Dim, ExportedProgram
from torch.fx.experimental import _config as shape_config
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from bridge._builder import Block, Constant, Kind, Value, call
from bridge._builder.graph import scope
from bridge._builder.graph.constants import from_numpy
from bridge._builder.graph.nodes import Type
from bridge._errors import BridgeError
from bridge._exporters.examples import Call
from bridge._exporters.onnx import (
    assumptions,
    checked_opset,
    respelled,
    stamped,
    traced_gradients,
    traced_layers,
    traced_signals,
)
from bridge._exporters.onnx.traced_state import CarriedState
from bridge._exporters.onnx.writer import Writer, add_initializers, live_nodes
from bridge._runtime import int8, quantization, recurrent_ops
from bridge._runtime.signature import Signature

_OPS = {"lstm": recurrent_ops.lstm, "gru": recurrent_ops.gru, "int8_linear": int8.linear}
_OPS |= {"round_rows": int8.round_rows, **quantization.CALLS}
_SPELLINGS = respelled.SPELLINGS | assumptions.SPELLINGS | traced_layers.SPELLINGS | traced_signals.SPELLINGS
_DOMAIN = "bridge"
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
    traced_layers.without_batch_checks(module)
    conditions, state = assumptions.Conditions(), CarriedState(module)
    called = _Calling(module) if isinstance(module, fx.GraphModule) else module
    lowered = _lowered(called, call, opset, conditions, trains)
    state.refuse_other_state(lowered.exported_program, new_copy, call)
    traced = lowered.model
    if trains:
        traced_gradients.hold_parameters(traced, module, "" if called is module else "model.", _DOMAIN)
        if traced_gradients.reroutes_gradients(new_copy(), call):
            traced_gradients.refuse_gradients(traced, _DOMAIN)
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
        _rewrite(model, opset, conditions, expand)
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
                with conditions.watching(), _Placeholders(trains):
                    sizes = _allowing_guards(call.dynamic_shapes)
                    exported = torch.export.export(module, call.args, call.named, dynamic_shapes=sizes)
                exported = _with_nested_placeholders(exported)
            conditions.finish(exported)
            result: Any = torch.onnx.export(
                exported,
                dynamic_shapes=call.dynamic_shapes,
                opset_version=opset,
                optimize=False,
                verbose=False,
            )
    except (RuntimeError, ValueError, TypeError, SpecViolationError) as error:
        # The ONNX exporter's own message is boilerplate, in colour.
        cause = error.__cause__ if isinstance(error, torch.onnx.OnnxExporterError) else None
        message = conditions.explain(error) or f"torch cannot export the module: {cause or error}"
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
    """torch's exporter logs about packages that it does not need."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            warnings.filterwarnings("ignore", "The tensor attribute")  # CarriedState judges those
            warnings.filterwarnings("ignore", r"# The axis name: (\w+) will not be used.* \1\.")
            yield
    finally:
        logger.setLevel(level)


class _Placeholders(TorchFunctionMode):
    def __init__(self, trains: bool) -> None:
        self._trains = trains

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._trains and function is nn.functional.embedding and kwargs["padding_idx"] is not None:
            with self:
                return traced_gradients.embedding(*args, **kwargs)
        if function in _SPELLINGS:
            with self:
                if (spelled := _SPELLINGS[function](*args, **(kwargs or {}))) is not None:
                    return spelled
        results = function(*args, **(kwargs or {}))
        if self._trains and function in traced_gradients.DETACHES and results.is_floating_point():
            return _placeholder("detach", args, {}, results)
        spellings = {name: (op, getattr(op, "overloadpacket", op)) for name, op in _OPS.items()}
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
        f"{_DOMAIN}::{name}", tensors, {"call": spelled}, version=1, **types
    )
    return outputs[0] if isinstance(results, Tensor) else tuple(outputs)


def _with_nested_placeholders(exported: ExportedProgram) -> ExportedProgram:
    """A function mode does not reach into the body of a cond or a scan, and a decomposition does."""
    bodies = [part for part in exported.graph_module.modules() if part is not exported.graph_module]
    called = {node.target for body in bodies if isinstance(body, fx.GraphModule) for node in body.graph.nodes}
    typing = False

    def decomposed(name: str, *args: Any, **kwargs: Any) -> Any:
        nonlocal typing
        if typing:
            return NotImplemented
        typing = True
        results = _OPS[name](*args, **kwargs)  # only for their types
        typing = False
        return _placeholder(name, args, kwargs, results)

    table: Any = {op: partial(decomposed, name) for name, op in _OPS.items() if op in called}
    return exported.run_decompositions(table) if table else exported


def _graphs(graph: GraphProto) -> Iterator[GraphProto]:
    """Innermost first."""
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _graphs(attribute.g)
    yield graph


def _rewrite(model: ModelProto, opset: int, conditions: assumptions.Conditions, expand: bool) -> None:
    """Adds the checks of sizes, and with `expand` writes the placeholders out."""
    main, graphs = model.graph, list(_graphs(model.graph))
    inputs = {info.name for info in main.input}
    stored = {tensor.name: tensor for tensor in main.initializer if tensor.name not in inputs}
    taken = [
        name for graph in graphs for node in graph.node for name in (node.name, *node.input, *node.output)
    ]
    w = Writer(opset, [*taken, *stored, *inputs])

    @cache
    def weight(name: str) -> Constant | None:
        if name not in stored:
            return None
        tensor = from_numpy(numpy_helper.to_array(stored[name]))
        return Constant(tensor, name, Kind.WEIGHT if tensor.is_floating_point() else Kind.STORED)

    for graph in graphs:
        w.nodes = []
        if graph is main:
            conditions.write(w, main)
        for node in graph.node:
            del node.metadata_props[:]  # stack traces, with the paths of this computer
            if expand and node.domain == _DOMAIN:
                _write_placeholder(w, node, weight)
            else:
                w.nodes.append(node)
        nodes, read = live_nodes(w.nodes, {info.name for info in graph.output} | w.kept)
        rebuilt = GraphProto(node=nodes)
        del graph.node[:]
        graph.node.extend(rebuilt.node)
    read |= inputs
    for i in reversed(range(len(main.initializer))):
        if main.initializer[i].name not in read:
            del main.initializer[i]
    made = {name for node in main.node for name in node.output}
    infos = GraphProto(value_info=[info for info in main.value_info if info.name in made])
    del main.value_info[:], main.metadata_props[:]
    main.value_info.extend(infos.value_info)
    add_initializers(main, w.tensors, read)


def _write_placeholder(w: Writer, node: NodeProto, weight: Callable[[str], Constant | None]) -> None:
    names, params = iter(node.input), {}

    def restore(entry: dict[str, Any]) -> Any:
        if "dtype" not in entry:
            return entry
        if (constant := weight(name := next(names))) is not None:
            return constant
        value = Value(Type(getattr(torch, entry["dtype"].removeprefix("torch.")), entry["dims"]))
        params[value] = name
        return value

    with scope.nested_scope(), scope.labelled(node.name):
        args, kwargs = json.loads(node.attribute[0].s, object_hook=restore)
        results = call(_OPS[node.op_type], *args, **kwargs)
        block = Block(list(params), [results] if isinstance(results, Value) else results)
    for result, name in zip(w.block(block, list(params.values())), node.output, strict=False):
        w.nodes.append(helper.make_node("Identity", [result], [name]))
