"""Runs TFLite in LiteRT."""

import copy
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from bridge._builder.tflite_schema import schema
from bridge._runtime.signature import Signature
from bridge._verify.runner import Arrays, Calls, Inner, Runner
from bridge.frontends.request import Request
from bridge.frontends.tflite.flatbuffer import ints

_BYTES = (schema.TensorType.INT8, schema.TensorType.UINT8)
_OPS = schema.BuiltinOperator
# With float activations and int8 weights, these round the activations too.
_HYBRID_OPS = (
    *(_OPS.CONV_2D, _OPS.DEPTHWISE_CONV_2D, _OPS.TRANSPOSE_CONV, _OPS.FULLY_CONNECTED, _OPS.BATCH_MATMUL),
    *(_OPS.LSTM, _OPS.UNIDIRECTIONAL_SEQUENCE_LSTM, _OPS.BIDIRECTIONAL_SEQUENCE_LSTM, _OPS.SVDF),
    *(_OPS.RNN, _OPS.UNIDIRECTIONAL_SEQUENCE_RNN, _OPS.BIDIRECTIONAL_SEQUENCE_RNN),
)


def as_converted(model: Path | bytes) -> Runner:
    content = model.read_bytes() if isinstance(model, Path) else model
    return _Lite(content, OpResolverType.AUTO, strict=True)


def as_source(model: Path | bytes, request: Request, signature: Signature) -> Runner:
    """Unless `request.compute` is "int8", hybrid weights are dequantised: then nothing is rounded."""
    unpacked = _unpacked(model.read_bytes() if isinstance(model, Path) else model)
    _cut(unpacked, request, signature)
    whole = _packed(unpacked)
    if request.compute == "float":
        for graph, operator, position in list(_hybrid_weights(unpacked)):
            _dequantize(unpacked, graph, operator, position)
    return _Lite(_packed(unpacked), OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES, False, whole)


class _Lite(Runner):
    """With `strict`, only the sizes that the file marks as dynamic may change."""

    runtime = "LiteRT"

    def __init__(self, content: bytes, kernels: Any, strict: bool, stored: bytes | None = None) -> None:
        self._stored = stored or content  # with its weights as the file has them
        self._content, self._kernels, self._strict = content, kernels, strict
        self.reset()
        details = self._interpreter.get_input_details(), self._interpreter.get_output_details()
        self._inputs, self._outputs = ([x["index"] for x in part] for part in details)
        self.names = [x["name"] for x in details[0]], [x["name"] for x in details[1]]
        model = _unpacked(content)
        made = [g.tensors[i] for g in model.subgraphs for o in g.operators or () for i in ints(o.outputs)]
        self.rounds = any(map(_is_quantized, made)) or any(_hybrid_weights(model))

    def reset(self) -> None:
        """A new interpreter, because `reset_all_variables` leaves resources alone."""
        self._interpreter = Interpreter(
            model_content=self._content, experimental_op_resolver_type=self._kernels
        )
        self._shapes: list[tuple[int, ...]] | None = None

    def __call__(self, inputs: Arrays) -> Arrays:
        interpreter = self._interpreter
        if (shapes := [x.shape for x in inputs]) != self._shapes:
            for detail, shape in zip(interpreter.get_input_details(), shapes, strict=True):
                if tuple(detail["shape"]) != shape:
                    interpreter.resize_tensor_input(detail["index"], shape, strict=self._strict)
            interpreter.allocate_tensors()
            self._shapes = shapes
        for index, x in zip(self._inputs, inputs, strict=True):
            interpreter.set_tensor(index, x)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in self._outputs]

    def at_its_fastest(self) -> Runner:
        return _Lite(self._stored, OpResolverType.AUTO, self._strict)

    def other_kernels(self) -> Sequence[Runner]:
        others = (OpResolverType.AUTO, OpResolverType.BUILTIN_REF)
        return [_Lite(self._content, kernels, self._strict) for kernels in others]

    def inner_tensors(self, calls: Calls) -> Sequence[Inner]:
        graph = (model := _unpacked(self._content)).subgraphs[0]
        makers = {i: outputs[0] for o in graph.operators if (outputs := ints(o.outputs)) for i in outputs}
        graph.outputs = [i for i in makers if graph.tensors[i].type != schema.TensorType.RESOURCE]
        values = _Lite(_packed(model), self._kernels, self._strict).run(calls)[-1]
        names = _names(graph)
        return [Inner(names[i], names[makers[i]], x) for i, x in zip(graph.outputs, values, strict=True)]


def _unpacked(content: bytes) -> Any:
    model = schema.ModelT.InitFromPackedBuf(content, 0)
    for buffer in model.buffers or ():
        if buffer.offset > 1:  # stored behind the flatbuffer
            buffer.data = np.frombuffer(content, np.uint8, buffer.size, buffer.offset)
            buffer.offset = buffer.size = 0
    return model


def _packed(model: Any) -> bytes:
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def _names(graph: Any) -> list[str]:
    return [(x.name or b"").decode(errors="replace") or f"tensor_{i}" for i, x in enumerate(graph.tensors)]


def _cut(model: Any, request: Request, signature: Signature) -> None:
    """Makes the part that was asked for the first subgraph."""
    aliases = {}
    for entry in model.signatureDefs or ():
        if entry.signatureKey.decode(errors="replace") == request.signature:
            model.subgraphs[0] = copy.copy(model.subgraphs[entry.subgraphIndex])
            items = [*(entry.inputs or ()), *(entry.outputs or ())]
            aliases = {item.name.decode(errors="replace"): item.tensorIndex for item in items}
    model.signatureDefs, graph = None, model.subgraphs[0]
    if request.inputs is None and request.outputs is None:
        return
    indices = {name: i for i, name in enumerate(_names(graph))} | aliases
    graph.inputs = [indices[port.name] for port in signature.inputs]
    graph.outputs = [indices[name] for name in signature.outputs]
    needed, kept = set(graph.outputs), []
    for operator in reversed(graph.operators):
        if not (outputs := ints(operator.outputs)) or needed.intersection(outputs).difference(graph.inputs):
            kept.append(operator)
            needed.update(ints(operator.inputs))
    graph.operators = kept[::-1]


def _is_quantized(tensor: Any) -> bool:
    integers = tensor.type in (*_BYTES, schema.TensorType.INT16, schema.TensorType.INT4)
    return integers and tensor.quantization is not None and bool(np.any(tensor.quantization.scale))


def _hybrid_weights(model: Any) -> Iterator[tuple[Any, Any, int]]:
    """The subgraph, operator and input position of each."""
    codes = [max(code.builtinCode, code.deprecatedBuiltinCode) for code in model.operatorCodes or ()]
    for graph in model.subgraphs:
        for operator in graph.operators or ():
            hybrid = codes[operator.opcodeIndex] in _HYBRID_OPS
            if hybrid and graph.tensors[operator.outputs[0]].type == schema.TensorType.FLOAT32:
                for position, index in enumerate(ints(operator.inputs)):
                    if index >= 0 and _is_quantized(graph.tensors[index]):
                        yield graph, operator, position


def _dequantize(model: Any, graph: Any, operator: Any, position: int) -> None:
    """Hybrid kernels read the bytes as signed, and ignore zero points."""
    tensor = copy.copy(graph.tensors[operator.inputs[position]])
    data = model.buffers[tensor.buffer].data
    if data is None or tensor.type not in _BYTES or tensor.sparsity is not None:
        return
    values = np.asarray(data, np.uint8).view(np.int8).reshape(tensor.shape)
    axis = tensor.quantization.quantizedDimension
    scale = np.reshape(tensor.quantization.scale, [-1 if i == axis else 1 for i in range(values.ndim)])
    tensor.type, tensor.quantization, tensor.buffer = schema.TensorType.FLOAT32, None, len(model.buffers)
    model.buffers.append(buffer := schema.BufferT())
    buffer.data = (values * scale).astype(np.float32).reshape(-1).view(np.uint8)
    operator.inputs = list(ints(operator.inputs))
    operator.inputs[position] = len(graph.tensors)
    graph.tensors.append(tensor)
