"""Symmetric int8 weights, with one scale for each row.

Before: `linear(x, weight)`. After: `linear(x, dequantize(weight_int8, weight_scale))`, or with
`compute="int8"`, `bridge::int8_linear(x, weight_int8, weight_scale)`. Recurrent ops take both tensors.
"""

import re
from collections.abc import Container
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from bridge._builder import Constant, Kind, Node, T, Value, call, vocabulary
from bridge._builder.graph.constants import plain
from bridge._builder.graph.nodes import map_nodes
from bridge._builder.operations import recurrent
from bridge._builder.operations.quantization import dequantize, quantized_parts
from bridge._builder.programs.emit import to_module
from bridge._builder.programs.lift import to_program
from bridge._builder.programs.program import Program, Rewriter, rewrite
from bridge._errors import BridgeError
from bridge._passes.fixed_transforms import is_fixed_transform
from bridge._passes.former import keep_former
from bridge._passes.hooks import copied, keeps_float_weights, with_hooks_of
from bridge._passes.modules import with_bridge_layers
from bridge._runtime import int8, int8_layers, old_weights
from bridge._runtime.module import ConvertedModule
from bridge._runtime.quantization import fake_quantize, fake_quantize_range, quantize
from bridge._runtime.recurrent_layers import Recurrent

_LAYERS = (functional.linear, *vocabulary.CONVS, *vocabulary.TRANSPOSED_CONVS)


def quantize_module(module: Any, compute: str) -> Any:
    holder = nn.ModuleList([with_bridge_layers(module)])
    done: dict[Tensor, tuple[Tensor, Tensor]] = {}  # tied weights stay tied
    for parent in list(holder.modules()):
        for name, child in parent._modules.items():
            if isinstance(child, ConvertedModule) and not keeps_float_weights(child):
                parent._modules[name] = with_hooks_of(child, _quantize_graph(child, compute))
        _quantize_layer(parent, compute, done)
    return copied(holder[0])  # until here it shares tensors with the original


def _int8(weight: Tensor, name: str) -> tuple[Tensor, Tensor]:
    """The values, and a scale that broadcasts against them."""
    if not weight.isfinite().all():
        raise BridgeError(f"the weight {name!r} holds NaN or infinity, and cannot be quantised")
    exact = weight.detach().double()
    scale = (exact.abs().amax(list(range(1, weight.ndim)), keepdim=True) / 127).to(weight.dtype)
    return torch.where(scale > 0, exact / scale, 0).round().clamp(-127, 127).to(torch.int8), scale


def _quantize_layer(layer: Any, compute: str, done: dict[Tensor, tuple[Tensor, Tensor]]) -> None:
    def taken(name: str) -> tuple[Tensor, Tensor]:
        weight = getattr(layer, name)
        delattr(layer, name)
        return done[weight] if weight in done else done.setdefault(weight, _int8(weight, name))

    is_plain = type(layer) in int8_layers.BY_FLOAT_LAYER and "weight" in layer._parameters
    kinds: Any = (Recurrent, *int8_layers.BY_FLOAT_LAYER)
    if (isinstance(layer, kinds) and keeps_float_weights(layer)) or (
        is_plain and is_fixed_transform(layer.weight)
    ):
        layer.register_load_state_dict_pre_hook(old_weights.unrounded)
        return
    if isinstance(layer, Recurrent):
        for name in [name for name in layer._parameters if re.fullmatch(r"weight_.._l\d+(_reverse)?", name)]:
            values, scale = taken(name)
            layer.register_buffer(name, values)
            layer.register_buffer(f"{name}_scale", scale[:, 0].clone())
    elif is_plain:
        values, scale = taken("weight")
        layer.__class__ = int8_layers.BY_FLOAT_LAYER[type(layer)]
        layer.register_buffer("weight_int8", values)
        layer.register_buffer("weight_scale", scale)
    elif type(layer) not in int8_layers.BY_FLOAT_LAYER.values():
        return
    layer.compute = compute


def _is_static(node: Node) -> bool:
    computed = node.op in (*vocabulary.ELEMENTWISE, *vocabulary.VIEWS, *vocabulary.REROUTING)
    return isinstance(node, Constant) or (computed and all(map(_is_static, node.inputs)))


def _evaluated(node: Node) -> Tensor:
    return (
        node.tensor
        if isinstance(node, Constant)
        else node.op(*map_nodes(node.args, _evaluated), **node.kwargs)
    )


def _rounded_for_good(node: Any) -> Value | None:
    """A weight that quantisation-aware training rounds at each call. With a scale, it keeps that."""
    if not isinstance(weight := node.args[0], Constant) or not _is_static(node):
        return None
    if node.op is fake_quantize_range:
        return Constant(_evaluated(node), weight.name, weight.kind)
    values = quantize(*map_nodes(node.args, _evaluated), **node.kwargs)
    return (
        dequantize(Constant(values, weight.name, Kind.STORED), *node.args[1:3])
        if all(isinstance(x, Constant) for x in node.inputs)
        else None
    )


def _quantize_graph(module: ConvertedModule, compute: str) -> ConvertedModule:
    program = to_program(module)
    weights = {node.args[1] for node in program.body.walk() if node.op in _LAYERS}
    transforms = {x for x in weights if isinstance(x, Constant) and is_fixed_transform(x.tensor)}
    result = to_module(_quantized(program, compute, transforms), marks=True)
    if transforms or module._former:  # the first release spared none
        keep_former(result, _quantized(to_program(module._former or module), compute, ()))
    return result.to(next(module.buffers(), torch.empty(0)).device).train(module.training)


def _quantized(program: Program, compute: str, spared: Container[Node]) -> Program:
    done: dict[Node, Any] = {}

    def parts(weight: Any) -> Any:
        """The int8 values and one scale for each row or for all, if the weight is or can become so."""
        if (
            isinstance(weight, Constant)
            and weight.dtype.is_floating_point
            and weight.name
            and weight.tensor.numel()
        ):
            if (weight := plain(weight)) not in done:
                pair = zip(_int8(weight.tensor, weight.name), ("", "_scale"), strict=True)
                done[weight] = tuple(Constant(x, weight.name + suffix, Kind.STORED) for x, suffix in pair)
            return done[weight]
        found = quantized_parts(weight)
        return (
            found if found and found[1].shape[1 - weight.ndim :] in ((), (1,) * (weight.ndim - 1)) else None
        )

    def rule(rewriter: Rewriter, node: Node) -> Any:
        if node.op in (fake_quantize, fake_quantize_range):
            return _rounded_for_good(node)
        if node.op in recurrent.CALLS:
            arguments = recurrent.CALLS[node.op](*rewriter.new(node.args), **rewriter.new(node.kwargs))
            changes = {}
            for field in recurrent.MATRICES:
                pairs = [parts(weight) for weight in getattr(arguments, field, None) or ()]
                if pairs and all(pairs):
                    changes[field] = [values for values, _ in pairs]
                    changes[f"{field}_scale"] = [T.reshape(scale, [-1]) for _, scale in pairs]
            return recurrent.record(node.op, arguments._replace(compute=compute, **changes))
        if node.op not in _LAYERS or node.args[1] in spared:
            return None
        x, weight, *rest = rewriter.new(node.args)
        if (pair := parts(weight)) is None:
            return None
        if compute == "int8" and node.op is functional.linear:
            return call(int8.linear, x, pair[0], T.reshape(pair[1], [-1]), *rest)
        if compute == "int8" and x.op is not int8.round_rows:
            x = call(int8.round_rows, x, list(range(1, x.ndim)))
        return call(node.op, x, dequantize(*pair), *rest)

    return rewrite(program, rule)
