"""Runs TFLite in LiteRT."""

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from bridge._builder.formats.tflite_schema import schema
from bridge._native_logs import without_native_logs
from bridge._runtime.signature import Signature
from bridge._verify import tflite_floats
from bridge._verify.runner import Arrays, Calls, CannotCheck, Inner, Names, Refused, Runner, refusals
from bridge.frontends.request import Request
from bridge.frontends.tflite.flatbuffer import ints

_REFERENCE, _PLAIN = OpResolverType.BUILTIN_REF, OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
_SOFTMAX = schema.BuiltinOperator.SOFTMAX
_FLATTEST = 512  # the sum of exponentials at which the reference softmax of bytes ends the process


def as_converted(model: Path | bytes, signature: str | None) -> Runner:
    """It runs `signature` if it has one of that name, and otherwise its first subgraph."""
    unpacked = _unpacked(content := model.read_bytes() if isinstance(model, Path) else model)
    first, aliases = unpacked.subgraphs[0], _choose(unpacked, signature)
    kernels = _REFERENCE if tflite_floats.is_full_integer(unpacked) else OpResolverType.AUTO
    runner = _Lite(content if unpacked.subgraphs[0] is first else _packed(unpacked), kernels, True)
    runner.aliases = _aliased(unpacked.subgraphs[0], aliases)
    return runner


def as_source(model: Path | bytes, request: Request, signature: Signature) -> Runner:
    """Unless `request.compute` is "int8", hybrid weights are dequantised: then nothing is rounded."""
    unpacked = _unpacked(model.read_bytes() if isinstance(model, Path) else model)
    aliases = _choose(unpacked, request.signature)
    if request.inputs is not None or request.outputs is not None:
        _cut(unpacked.subgraphs[0], aliases if request.signature else {}, signature)
    whole = _packed(unpacked)
    if request.compute == "float":
        tflite_floats.dequantize_hybrid_weights(unpacked)
    kernels = _REFERENCE if tflite_floats.is_full_integer(unpacked) else _PLAIN
    runner = _Lite(_packed(unpacked), kernels, False, whole)
    runner.aliases = _aliased(unpacked.subgraphs[0], aliases)
    return runner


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
        self.dims = [
            [size if size >= 0 else None for size in x["shape_signature"].tolist()] for x in details[0]
        ]
        self.rounds = tflite_floats.rounds(model := _unpacked(content))
        squares = tflite_floats.operators(model, (schema.BuiltinOperator.SQUARED_DIFFERENCE,))
        if any(g.tensors[o.inputs[0]].type == schema.TensorType.INT16 for g, o in squares):
            raise Refused("LiteRT has no SQUARED_DIFFERENCE of int16, and may end the process on one")
        self.is_exact = kernels == _REFERENCE and tflite_floats.is_full_integer(model)
        logits = (g.tensors[o.inputs[0]] for g, o in tflite_floats.operators(model, (_SOFTMAX,)))
        self._may_abort = kernels == _REFERENCE and any(
            x.type in (schema.TensorType.INT8, schema.TensorType.UINT8)
            and not 0 < (ints(x.shapeSignature) or ints(x.shape) or (0,))[-1] < _FLATTEST
            for x in logits
        )

    def run(self, calls: Calls) -> Calls:
        if self._may_abort:
            with refusals():
                found = _Lite(self._content, _PLAIN, self._strict).squashed(calls, (_SOFTMAX,))
            sums = (np.exp(x - x.max(-1, keepdims=True)).sum(-1) for each in found for x in each.values())
            if any(
                (total > 0.8 * _FLATTEST).any() for total in sums
            ):  # the kernels before it differ a little
                raise Refused("LiteRT's reference kernel cannot take so flat a softmax")
        try:
            return super().run(calls)
        except Refused as error:
            if "Flex delegate" not in str(error):
                raise
            raise CannotCheck(
                "this LiteRT cannot run Flex ops, so there is nothing to compare with; "
                "verify against the Keras or TensorFlow model that the file was made from"
            ) from error

    def reset(self) -> None:
        """A new interpreter, because `reset_all_variables` leaves resources alone."""
        with without_native_logs():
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
            with without_native_logs():
                interpreter.allocate_tensors()
            self._shapes = shapes
        for index, x in zip(self._inputs, inputs, strict=True):
            interpreter.set_tensor(index, x)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in self._outputs]

    def at_its_fastest(self) -> Runner:
        return _Lite(self._stored, OpResolverType.AUTO, self._strict)

    def other_kernels(self) -> Sequence[Runner]:
        others = (
            kernels for kernels in (OpResolverType.AUTO, _REFERENCE, _PLAIN) if kernels != self._kernels
        )
        runners = [_Lite(self._content, kernels, self._strict) for kernels in others]
        model = _unpacked(self._content)
        if tflite_floats.dequantize_lstms(model):  # as other runtimes compute an integer LSTM
            runners.append(_Lite(_packed(model), self._kernels, self._strict))
        return runners

    def inner_tensors(self, calls: Calls) -> Sequence[Inner]:
        graph = (model := _unpacked(self._content)).subgraphs[0]
        makers = {i: outputs[0] for o in graph.operators if (outputs := ints(o.outputs)) for i in outputs}
        graph.outputs = [i for i in makers if graph.tensors[i].type != schema.TensorType.RESOURCE]
        values = _Lite(_packed(model), self._kernels, self._strict).run(calls)[-1]
        names = _names(graph)
        return [Inner(names[i], names[makers[i]], x) for i, x in zip(graph.outputs, values, strict=True)]

    def squashed(
        self, calls: Calls, kinds: tuple[int, ...] = (_SOFTMAX, schema.BuiltinOperator.LOGISTIC)
    ) -> Sequence[Mapping[str, np.ndarray]]:
        graph = (model := _unpacked(self._content)).subgraphs[0]
        if not (operators := [o for g, o in tflite_floats.operators(model, kinds) if g is graph]):
            return ()
        graph.outputs, names = list(dict.fromkeys(int(o.inputs[0]) for o in operators)), _names(graph)

        def operand(operator: Any, results: Arrays) -> np.ndarray:
            x, grid = results[graph.outputs.index(operator.inputs[0])], graph.tensors[operator.inputs[0]]
            if x.dtype.kind != "f":
                x = (x.astype(np.float32) - int(grid.quantization.zeroPoint[0])) * grid.quantization.scale[0]
            return x * np.float32(getattr(operator.builtinOptions, "beta", 1))

        shown = _Lite(_packed(model), self._kernels, self._strict).run(calls)
        return [{names[o.outputs[0]]: operand(o, results) for o in operators} for results in shown]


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


def _choose(model: Any, key: str | None) -> dict[str, int]:
    """Makes the signature's subgraph the first, and returns its names for that subgraph's tensors."""
    entries, model.signatureDefs = model.signatureDefs or (), None
    named = [entry for entry in entries if entry.signatureKey.decode(errors="replace") == key]
    for entry in (*named, *(entry for entry in entries if entry.subgraphIndex == 0)):
        if entry.subgraphIndex:
            model.subgraphs[0] = copy.copy(model.subgraphs[entry.subgraphIndex])
        items = [*(entry.inputs or ()), *(entry.outputs or ())]
        return {item.name.decode(errors="replace"): item.tensorIndex for item in items}
    return {}


def _aliased(graph: Any, aliases: dict[str, int]) -> Names:
    names = dict(enumerate(_names(graph))) | {index: name for name, index in aliases.items()}
    return [names[i] for i in ints(graph.inputs)], [names[i] for i in ints(graph.outputs)]


def _cut(graph: Any, aliases: dict[str, int], signature: Signature) -> None:
    indices = {name: i for i, name in enumerate(_names(graph))} | aliases
    graph.inputs = [indices[port.name] for port in signature.inputs]
    graph.outputs = [indices[name] for name in signature.outputs]
    needed, kept = set(graph.outputs), []
    for operator in reversed(graph.operators):
        if not (outputs := ints(operator.outputs)) or needed.intersection(outputs).difference(graph.inputs):
            kept.append(operator)
            needed.update(ints(operator.inputs))
    graph.operators = kept[::-1]
