"""Edits an unpacked TFLite model, so that LiteRT runs float kernels in place of ones that round."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np

from bridge._builder.formats.tflite_schema import schema
from bridge.frontends.tflite.flatbuffer import ints

_TYPES, _OPS = schema.TensorType, schema.BuiltinOperator
_BYTES = (_TYPES.INT8, _TYPES.UINT8)
# These kernels read bytes as signed, and ignore a weight's zero point.
_STORED_AS = {_TYPES.INT8: np.int8, _TYPES.UINT8: np.int8, _TYPES.INT16: np.int16, _TYPES.INT32: np.int32}
_LSTMS = (_OPS.LSTM, _OPS.UNIDIRECTIONAL_SEQUENCE_LSTM)
# With float activations and int8 weights, these round the activations too.
_HYBRID_OPS = (
    *(_OPS.CONV_2D, _OPS.DEPTHWISE_CONV_2D, _OPS.TRANSPOSE_CONV, _OPS.FULLY_CONNECTED, _OPS.BATCH_MATMUL),
    *(*_LSTMS, _OPS.BIDIRECTIONAL_SEQUENCE_LSTM, _OPS.SVDF),
    *(_OPS.RNN, _OPS.UNIDIRECTIONAL_SEQUENCE_RNN, _OPS.BIDIRECTIONAL_SEQUENCE_RNN),
)


def rounds(model: Any) -> bool:
    made = [g.tensors[i] for g in model.subgraphs for o in g.operators or () for i in ints(o.outputs)]
    return any(map(_is_quantized, made)) or any(_hybrid_weights(model))


def is_full_integer(model: Any) -> bool:
    """Whether it rounds, and meets floats only to quantise and dequantise them."""
    steps = {id(o) for _, o in operators(model, (_OPS.QUANTIZE, _OPS.DEQUANTIZE))}
    others = ((g, o) for g in model.subgraphs for o in g.operators or () if id(o) not in steps)
    used = (g.tensors[i] for g, o in others for i in (*ints(o.inputs), *ints(o.outputs)) if i >= 0)
    # Modules compute two LSTMs in float: the basic kernel, and one whose cell is too fine for LiteRT.
    for graph, operator in operators(model, _LSTMS):
        cell = graph.tensors[operator.inputs[19]] if len(operator.inputs) > 19 else None
        if not (cell and _is_quantized(cell) and cell.quantization.scale[0] >= 2**-15):
            return False
    return rounds(model) and all(tensor.type != _TYPES.FLOAT32 for tensor in used)


def dequantize_hybrid_weights(model: Any) -> None:
    for graph, operator, position in list(_hybrid_weights(model)):
        tensor = graph.tensors[operator.inputs[position]]
        if model.buffers[tensor.buffer].data is not None and tensor.type in _BYTES and not tensor.sparsity:
            operator.inputs = list(ints(operator.inputs))
            operator.inputs[position] = _float_twin(model, graph, operator.inputs[position])


def dequantize_lstms(model: Any) -> bool:
    """Puts each full-integer LSTM between DEQUANTIZE and QUANTIZE, and says whether there was one."""
    lstms = [(g, o) for g, o in operators(model, _LSTMS) if g.tensors[o.outputs[0]].type == _TYPES.INT8]
    for graph, operator in lstms:
        x, y, at = operator.inputs[0], operator.outputs[0], graph.operators.index(operator)
        if (cell := graph.tensors[operator.inputs[19]]).quantization is not None:  # its integers saturate
            limit = float(cell.quantization.scale[0]) * np.iinfo(np.int16).max
            operator.builtinOptions.cellClip = min(operator.builtinOptions.cellClip or limit, limit)
        operator.inputs = [i if i < 0 else _float_twin(model, graph, i) for i in ints(operator.inputs)]
        operator.outputs, operator.intermediates = [_float_twin(model, graph, y)], None
        before = _new_operator(model, _OPS.DEQUANTIZE, x, operator.inputs[0])
        after = _new_operator(model, _OPS.QUANTIZE, operator.outputs[0], y)
        graph.operators[at : at + 1] = before, operator, after
    return bool(lstms)


def _is_quantized(tensor: Any) -> bool:
    integers = tensor.type in (*_BYTES, _TYPES.INT16, _TYPES.INT4)
    return integers and tensor.quantization is not None and bool(np.any(tensor.quantization.scale))


def operators(model: Any, wanted: tuple[int, ...]) -> Iterator[tuple[Any, Any]]:
    """Each with its subgraph."""
    codes = [max(code.builtinCode, code.deprecatedBuiltinCode) for code in model.operatorCodes or ()]
    return ((g, o) for g in model.subgraphs for o in g.operators or () if codes[o.opcodeIndex] in wanted)


def _hybrid_weights(model: Any) -> Iterator[tuple[Any, Any, int]]:
    """The subgraph, operator and input position of each."""
    for graph, operator in operators(model, _HYBRID_OPS):
        if graph.tensors[operator.outputs[0]].type == _TYPES.FLOAT32:
            for position, index in enumerate(ints(operator.inputs)):
                if index >= 0 and _is_quantized(graph.tensors[index]):
                    yield graph, operator, position


def _float_twin(model: Any, graph: Any, index: int) -> int:
    """Adds a float tensor like the one at `index`, with its numbers if that is a constant."""
    graph.tensors.append(tensor := copy.copy(graph.tensors[index]))
    if (data := model.buffers[tensor.buffer].data) is not None and len(data):
        values = np.asarray(data, np.uint8).view(_STORED_AS[tensor.type]).reshape(tensor.shape)
        axis = tensor.quantization.quantizedDimension
        scale = np.reshape(tensor.quantization.scale, [-1 if i == axis else 1 for i in range(values.ndim)])
        tensor.buffer = len(model.buffers)
        model.buffers.append(schema.BufferT(data=(values * scale).astype(np.float32).ravel().view(np.uint8)))
    tensor.type, tensor.quantization = _TYPES.FLOAT32, None
    return len(graph.tensors) - 1


def _new_operator(model: Any, code: int, source: int, result: int) -> Any:
    model.operatorCodes.append(schema.OperatorCodeT(deprecatedBuiltinCode=code, builtinCode=code, version=2))
    return schema.OperatorT(opcodeIndex=len(model.operatorCodes) - 1, inputs=[source], outputs=[result])
