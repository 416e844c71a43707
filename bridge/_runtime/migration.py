"""Rewrites a format 1 graph, which spelled quantisation as arithmetic, with the calls of `quantization.py`.

Each matcher gives a call, its arguments and its options, or None for arithmetic that it leaves as it is.
"""

import operator
from functools import cache
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from bridge._runtime import integer, quantization

_INTEGERS = {torch.int8: "int8", torch.uint8: "uint8", torch.int16: "int16"}
_MOVES = (torch.reshape, torch.permute, torch.unsqueeze, torch.select, operator.getitem)
_Call = tuple[Any, tuple[Any, ...], dict[str, Any]]


class _Number(NamedTuple):
    """Format 1 wrote it in place, and the call takes a tensor."""

    value: float
    dtype: torch.dtype


def public_name(target: str) -> str:
    return target.replace("torch._C._fft:fft_", "torch.fft:")


def from_format_1(graph: fx.Graph, root: nn.Module) -> None:
    """Numbers become buffers of `root`, outside its `state_dict()`."""
    device = next((x.device for x in root.buffers()), None)
    names = (name for i in count() if not hasattr(root, name := f"_grid_{i}"))

    @cache
    def stored(number: _Number) -> fx.Node:
        tensor = torch.tensor(number.value, dtype=number.dtype, device=device)
        root.register_buffer(name := next(names), tensor, persistent=False)
        with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
            return graph.create_node("get_attr", name)

    for matcher in (_quantize, _dequantize, _pair, _fake_quantize_range):
        for node in reversed(list(graph.nodes)):  # a product comes before the difference inside it
            if node.users and (found := matcher(node, root)):
                inputs, node.op, (node.target, args, options) = node.all_input_nodes, "call_function", found
                node.args = tuple(stored(x) if isinstance(x, _Number) else x for x in args)
                node.kwargs = options
                _erase_unused(inputs)


def _erase_unused(nodes: list[fx.Node]) -> None:
    for node in nodes:
        if not node.users and node.op != "placeholder" and not node._erased:
            inputs = node.all_input_nodes
            node.graph.erase_node(node)
            _erase_unused(inputs)


def _operands(node: Any, target: Any, *otherwise: Any) -> Any:
    """The arguments of `node` if it calls `target`."""
    calls = isinstance(node, fx.Node) and node.op.startswith("call_") and node.target == target
    return node.args if calls and not node.kwargs else otherwise


def _buffer(node: Any, root: nn.Module) -> Any:
    return root._buffers.get(node.target) if getattr(node, "op", None) == "get_attr" else None


def _tensor(x: Any, dtype: torch.dtype = torch.float32) -> Any:
    return x if isinstance(x, fx.Node) else _Number(x, dtype)


def _holds(dtype: torch.dtype, *operands: Any) -> bool:
    return all(torch.tensor(x, dtype=dtype).item() == x for x in operands if isinstance(x, float))


def _zero_point(x: Any) -> Any:
    return _tensor(_operands(x, "type_as", x)[0]) if x else None


def _quantize(node: fx.Node, root: nn.Module) -> _Call | None:
    clamped, dtype = _operands(node, "to", None, None)[:2]
    levels = _INTEGERS.get(dtype)
    shifted, *limits = _operands(clamped, torch.clamp, None)
    if levels is None or tuple(limits) != quantization.LEVELS[levels][1:]:
        return None
    rounded, zero = _operands(shifted, torch.add, shifted, None)
    (steps,) = _operands(rounded, torch.round, None)
    floats, multiplier = _operands(steps, torch.mul, None, None)
    sums = _operands(floats, "type_as", None)[0]
    product = _operands(sums, torch.add, sums)[0]
    if getattr(product, "target", None) in (integer.integer_conv, integer.integer_matmul):
        arguments = sums, _tensor(multiplier), _zero_point(zero), levels
        return quantization.requantize, arguments, {"units": (1.0, 1.0)}
    x, scale = _operands(steps, torch.div, None, None)
    from_tflite = isinstance(scale, float) and isinstance(zero, float)
    if not (from_tflite or isinstance(scale, fx.Node)) or not _holds(torch.float32, scale, zero):
        return None
    options = {"ties": "any"} if from_tflite else {}
    return quantization.quantize, (x, _tensor(scale), _zero_point(zero), levels), options


def _dequantize(node: fx.Node, root: nn.Module) -> _Call | None:
    centred, scale = _operands(node, torch.mul, node, 1.0)  # a product with 1 was left out
    floats, zero = _operands(centred, torch.sub, centred, None)
    q, like = _operands(floats, "type_as", None, None)
    if floats is node or _buffer(like, root) is None or not _may_be_integers(q, root):
        return None
    dtype, grid = _buffer(like, root).dtype, (_tensor(scale), _zero_point(zero))
    is_fixed = all(not isinstance(x, fx.Node) or _buffer(x, root) is not None for x in grid)
    if not (is_fixed or q.target is quantization.quantize) or not _holds(dtype, scale, zero):
        return None
    return quantization.dequantize, (q, _tensor(scale, dtype), grid[1]), {}


def _may_be_integers(q: Any, root: nn.Module) -> bool:
    """Inputs, state and the results of control flow have no stored type. The call is right for any."""
    while q.target in _MOVES:
        q = q.args[0]
    if (buffer := _buffer(q, root)) is not None:
        return buffer.element_size() == 1 and buffer.dtype != torch.bool
    made_here = q.target in (quantization.quantize, quantization.requantize, integer.dynamic_quantize)
    return made_here or q.op in ("placeholder", "call_module") or _operands(q, "to", q, None)[1] in _INTEGERS


def _pair(node: fx.Node, root: nn.Module) -> _Call | None:
    q, *grid = _operands(node, quantization.dequantize, None)
    if q is None or q.target is not quantization.quantize or list(q.args[1:3]) != grid:
        return None
    return quantization.fake_quantize, q.args, dict(q.kwargs)


def _fake_quantize_range(node: fx.Node, root: nn.Module) -> _Call | None:
    """`floor((maximum(minimum(x, high), low) - low) * inverse + 0.5) * scale + low`"""
    scaled, start = _operands(node, torch.add, None, None)
    whole, scale = _operands(scaled, torch.mul, None, None)
    steps, half = _operands(_operands(whole, torch.floor, None)[0], torch.add, None, None)
    shifted, inverse = _operands(steps, torch.mul, None, None)
    held, same_start = _operands(shifted, torch.sub, None, None)
    capped, low = _operands(held, torch.maximum, None, None)
    x, high = _operands(capped, torch.minimum, None, None)
    if half != 0.5 or x is None or start != same_start:
        return None
    parts: Any = [
        torch.tensor(p) if isinstance(p, float) else _buffer(p, root) for p in (low, start, inverse, scale)
    ]
    if any(part is None or part.dtype != torch.float32 for part in parts):
        return None
    lowest, first, per_unit, step = (part.cpu() for part in parts)
    has_zero = torch.equal(lowest, first) and torch.allclose(
        first * per_unit, (first * per_unit).round(), atol=1e-4
    )
    if not (has_zero and torch.allclose(per_unit * step, torch.ones(()))):
        return None
    arguments = x, high, low, _tensor(inverse), _tensor(scale)
    return quantization.fake_quantize_range, arguments, {"form": "shifted product"}
