"""Gathers a layer's weights into the tensors that the op takes."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch

from bridge._builder import Constant, Kind, T, Value
from bridge._builder.graph import scope
from bridge._builder.graph.constants import literal
from bridge._builder.operations.quantization import dequantize, quantized_parts
from bridge._passes.recognition.affine import Matrix, Vector
from bridge._passes.recognition.steps import Blocks, Layer

New = Callable[[Value], Value]  # from the old program's values to the new one's

_UPDATE_GATE = 1


def arguments_of(layer: Layer, new: New, dtype: torch.dtype) -> dict[str, Any]:
    """The op's weights and options. A layer that is called twice gets the same tensors both times."""
    root = scope.current.get().root.recorded
    if layer in root:
        return root[layer]
    arguments = dict(layer.options)
    negated = _UPDATE_GATE if arguments.pop("negates_update", False) else None
    for field, blocks in layer.matrices:
        arguments[field] = [_matrix(blocks, new, negated)]
    heights = {field: len(blocks[0][0].rows) for field, blocks in layer.matrices}
    for field, gates in layer.vectors:
        if any(gate != Vector() for gate in gates):
            size = (
                gates[0].parts[0].width
                if layer.is_packed
                else heights["w_proj" if field == "proj_bias" else "w_hh"]
            )
            parts = [_vector(gate, size, new, dtype) for gate in gates]
            arguments[field] = [_fixed_if_literal(T.cat(_negating(parts, negated)))]
    arguments["compute"] = layer.rounding or "float"
    tensors = [value[0] for value in arguments.values() if isinstance(value, list)]
    if all(isinstance(x, Constant) or quantized_parts(x) for x in tensors):  # any block can read those
        root[layer] = arguments
    return arguments


def _matrix(blocks: Blocks, new: New, negated: int | None) -> Value:
    if all(len({(block.scale, block.rows) for block in gate}) == 1 for gate in blocks):
        scales = [_row_scales(gate[0], new) for gate in blocks]
        if all(scale is not None for scale in scales):
            values = T.cat([T.cat([_block(block, new) for block in gate], 1) for gate in blocks])
            return dequantize(values, _joined_scales(_negating(scales, negated), blocks))
    rows = [T.cat([_float_block(block, new) for block in gate], 1) for gate in blocks]
    return T.cat(_negating(rows, negated))


def _block(block: Matrix, new: New) -> Value:
    x = T.permute(new(block.value), [1, 0]) if block.transposed else new(block.value)
    part = x[block.rows.start : block.rows.stop, block.columns.start : block.columns.stop]
    return T.reshape(part, [len(block.rows), len(block.columns)])


def _float_block(block: Matrix, new: New) -> Value:
    scale = _row_scales(block, new)
    return _block(block, new) if scale is None else dequantize(_block(block, new), scale)


def _row_scales(block: Matrix, new: New) -> Any:
    """A column with the scale of each row or of all, or None for float weights."""
    if block.scale is None:
        return None
    scale = T.reshape(new(block.scale), [-1, 1])
    return scale if scale.shape[0] == 1 else scale[block.rows.start : block.rows.stop]


def _joined_scales(scales: Sequence[Any], blocks: Blocks) -> Value:
    if len(set(scales)) == 1 and scales[0].shape[0] == 1:
        return scales[0]
    tensor = torch.cat([scale.tensor.expand(len(blocks[0][0].rows), 1) for scale in scales])
    return Constant(tensor, scales[0].name, Kind.STORED)


def _vector(vector: Vector, size: int, new: New, dtype: torch.dtype) -> Value:
    parts = [T.reshape(part.of(new(part.value)), [size]) for part in vector.parts]
    if vector.offset or not parts:
        parts.append(literal([vector.offset] * size, dtype))
    return reduce(T.add, parts)


def _negating(gates: list[Value], index: int | None) -> list[Value]:
    return [-x if i == index else x for i, x in enumerate(gates)]


def _fixed_if_literal(x: Value) -> Value:
    """A forget bias with no bias beside it must not start to train."""
    unnamed = isinstance(x, Constant) and x.kind == Kind.LITERAL and not x.name
    return Constant(x.tensor, "", Kind.STORED) if isinstance(x, Constant) and unnamed else x
