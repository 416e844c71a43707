"""Runs a call at conversion time when its operands are constants."""

from typing import Any

import torch

from bridge._builder import vocabulary
from bridge._builder.graph import scope
from bridge._builder.graph.constants import is_zero, literal
from bridge._builder.graph.nodes import Constant, Kind, Node, Type, map_nodes, nodes_in
from bridge._builder.graph.sizes import product
from bridge._errors import Invalid, Unsupported
from bridge._runtime.quantization import dequantize

# Elements that folding may add, in one call and in one program. A mel matrix fits; a file that
# describes a huge tensor in a few bytes does not get to allocate it.
_GROWTH_PER_CALL, _GROWTH_IN_ALL = 1 << 20, 1 << 26
_FILL_NUMEL = 1 << 12  # a larger fill is cheaper to make than to store
VIEWS = (torch.reshape, torch.permute, torch.unsqueeze)


def fold(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], typed: Any) -> Any:
    """The call's constant result, or None if it must be left for run time."""
    operands: list[Any] = list(dict.fromkeys(nodes_in((args, tuple(kwargs.values())))))
    if typed is None or not all(isinstance(operand, Constant) for operand in operands):
        return None
    source = max(operands, key=lambda x: (x.kind, x.tensor.numel()), default=None)
    if typed is not int and not _worth_folding(
        op, operands, source, [typed] if isinstance(typed, Type) else typed
    ):
        return None
    tensors, options = map_nodes((args, kwargs), lambda constant: constant.tensor)
    try:
        with torch.autocast("cpu", enabled=False):
            result = op(*tensors, **options)
    except NotImplementedError as error:
        raise Unsupported(str(error)) from error
    except (RuntimeError, IndexError) as error:
        raise Invalid(str(error)) from error
    if typed is int:
        return result
    if not isinstance(typed, Type):
        return tuple(_derived(tensor, source) for tensor in result)
    folded = _derived(result, source)
    if any(x.varies and x.kind == Kind.WEIGHT for x in operands):
        if folded.kind == Kind.LITERAL:  # a mask, or indices
            fixed, folded = folded, Constant(result, folded.name, Kind.WEIGHT)
            folded.plain = fixed
        folded.varies = True
    if op in VIEWS and folded.name:
        folded.view = op, args
    elif folded.kind >= Kind.FROZEN:
        folded.origin = Node(op, args, kwargs)
    return folded


def _worth_folding(op: Any, operands: list[Constant], source: Constant | None, types: list[Type]) -> bool:
    kind = source.kind if source is not None else Kind.LITERAL
    numel = sum(int(product(dim or 1 for dim in type.dims or ())) for type in types)
    if (
        op in (*vocabulary.CASTS, dequantize)
        and operands[0].kind == Kind.STORED
        and operands[0].dtype.itemsize == 1
    ):
        return False  # int8 weights stay int8
    if op in vocabulary.QUANTIZATION and operands[0].kind >= Kind.FROZEN:
        return False  # a weight trains unrounded
    if len(types) > 1 and any(x.plain is not None for x in operands):
        return False  # the results would have no origin
    if op is torch.nn.functional.linear and kind != Kind.LITERAL and is_zero(operands[0]):
        return False  # a zero initial state: the product would become a weight of its own
    growth = numel - sum(operand.tensor.numel() for operand in operands)
    if growth <= 0:
        return True
    if kind != Kind.LITERAL or growth > (_FILL_NUMEL if op is torch.broadcast_to else _GROWTH_PER_CALL):
        return False  # copies of a weight would train apart
    root = scope.current.get().root
    root.folded_growth += growth
    return root.folded_growth <= _GROWTH_IN_ALL or growth <= 64


def _derived(tensor: torch.Tensor, source: Constant | None) -> Constant:
    if source is None or not source.name:
        return literal(tensor)
    keeps_kind = tensor.is_floating_point() or tensor.dtype == source.dtype
    return Constant(tensor, source.name, source.kind if keeps_kind else Kind.LITERAL)
