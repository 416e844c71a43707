"""Runs ONNX in onnxruntime."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import onnx
import onnxruntime
from onnx import helper
from onnx.external_data_helper import set_external_data

from bridge._builder.formats.onnx_types import ONNX_DTYPES
from bridge._builder.programs.names import Namer
from bridge._errors import BridgeError
from bridge._files import file_inside
from bridge._runtime.signature import Port, Signature
from bridge._verify.runner import Arrays, Calls, Inner, Runner
from bridge.frontends.onnx import protos
from bridge.frontends.request import Request

_ROUNDING_OPS = ("QuantizeLinear", "DynamicQuantize", "QLinear", "QGemm", "MatMulInteger", "ConvInteger")
_Level = Literal["none", "exact", "fastest"]  # of optimisation
_Files = dict[str, np.ndarray]
_SMALLEST_SHARED = 1 << 14  # bytes; onnxruntime reads shapes and axes from the model itself


def as_converted(model: onnx.ModelProto | Path | bytes, signature: str | None) -> Runner:
    return _Onnx(*_opened(model), "exact")


def as_source(model: onnx.ModelProto | Path | bytes, request: Request, signature: Signature) -> Runner:
    """Unoptimised, because some of onnxruntime's rewrites change the numbers."""
    loaded, files = _opened(model)
    graph = loaded.graph
    if request.outputs is not None:
        kept = [] if request.inputs is not None else [f"{name}_next" for name in _carried(graph)]
        _set_outputs(graph, [*request.outputs, *(name for name in kept if name not in request.outputs)])
    given = [port.name for port in signature.inputs]
    nodes = protos.needed(graph, [info.name for info in graph.output], given)[0]
    defaults = [] if request.inputs is not None else list(protos.initializers(graph))
    inputs = [*map(_declaration, signature.inputs), *(x for x in graph.input if x.name in defaults)]
    stored = [tensor for tensor in graph.initializer if tensor.name not in given]
    for node in nodes:  # one with several outputs may still make a tensor that is now given
        node.output[:] = [f"{name} (cut)" if name in given else name for name in node.output]
    cut = helper.make_graph(nodes, "source", inputs, graph.output, stored)
    cut.sparse_initializer.extend(graph.sparse_initializer)
    loaded.graph.CopyFrom(cut)
    return _Onnx(loaded, files, "none", request.outputs or ())


class _Onnx(Runner):
    runtime = "onnxruntime"

    def __init__(
        self, model: onnx.ModelProto, files: _Files, optimised: _Level, wanted: Sequence[str] = ()
    ) -> None:
        self._model, self._files, graph = model, files, model.graph
        self._carried = [name for name in _carried(graph) if f"{name}_next" not in wanted]
        self._following = [f"{name}_next" for name in self._carried]
        stored = protos.initializers(graph)
        self._inputs = [info.name for info in graph.input if info.name not in stored]
        self._outputs = [info.name for info in graph.output if info.name not in self._following]
        self.names = self._inputs, self._outputs
        self.dims = [_dims(info) for info in graph.input if info.name not in stored]
        ops = {node.op_type for node in protos.walk(graph.node) if any(x not in stored for x in node.input)}
        narrow = any(tensor.data_type == onnx.TensorProto.INT8 for tensor in graph.initializer)
        spelled_out = narrow and {"ReduceMax", "Floor"} <= ops  # as for a convolution's input
        self.rounds = spelled_out or any(op.startswith(_ROUNDING_OPS) for op in ops)
        self._optimised = optimised
        self._session = _session(model, files, optimised)
        self.reset()

    def reset(self) -> None:
        self._state: dict[str, np.ndarray] = {}

    def __call__(self, inputs: Arrays) -> Arrays:
        results = self._results(inputs)
        return [x for result in results for x in (result if isinstance(result, list) else [result])]

    def _results(self, inputs: Arrays) -> Arrays:
        feeds = dict(zip(self._inputs, inputs, strict=True)) | self._state
        results = self._session.run(self._outputs + self._following, feeds)
        self._state = dict(zip(self._carried, results[len(self._outputs) :], strict=True))
        return results[: len(self._outputs)]

    def at_its_fastest(self) -> Runner:
        return _Onnx(self._model, self._files, "fastest", self._outputs)

    def other_kernels(self) -> Sequence[Runner]:
        return [self.at_its_fastest()]

    def inner_tensors(self, calls: Calls) -> Sequence[Inner]:
        nodes = self._model.graph.node
        makers = {name: protos.node_name(node) for node in nodes for name in node.output if name}
        values = self._shown(list(makers), calls, "none")[-1]
        return [Inner(name, makers[name], x) for name, x in values.items() if isinstance(x, np.ndarray)]

    def squashed(self, calls: Calls) -> Sequence[Mapping[str, np.ndarray]]:
        nodes = (node for node in self._model.graph.node if node.op_type in ("Softmax", "Sigmoid"))
        operands = {protos.node_name(node): node.input[0] for node in nodes}
        shown = self._shown(list(operands.values()), calls, self._optimised) if operands else ()
        return [{node: values[name] for node, name in operands.items()} for values in shown]

    def _shown(self, names: Sequence[str], calls: Calls, optimised: _Level) -> list[dict[str, np.ndarray]]:
        _set_outputs((model := _copied(self._model)).graph, list(dict.fromkeys([*names, *self._following])))
        opened = _Onnx(model, self._files, optimised, self._outputs)
        return [dict(zip(opened._outputs, opened._results(inputs), strict=True)) for inputs in calls]


def _session(model: onnx.ModelProto, files: _Files, optimised: _Level) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    if optimised == "none":
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if optimised != "fastest":
        # Its QDQ rewrites round what the model leaves alone, and without VNNI its int8 products saturate.
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        options.add_session_config_entry("session.x64quantprecision", "1")
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # the other model runs next
        options.enable_cpu_mem_arena = False  # it would keep the most that any call has needed
    if files:
        options.add_session_config_entry("session.use_external_initializer_file_buffers_directly", "1")
        sizes = [data.size for data in files.values()]
        options.add_external_initializers_from_files_in_memory(list(files), list(files.values()), sizes)
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def _opened(source: onnx.ModelProto | Path | bytes) -> tuple[onnx.ModelProto, _Files]:
    """A copy that may be changed, and its weights as external files, which all of its sessions share.

    Real files are handed over in memory too, because onnxruntime does not follow a download cache's links.
    """
    model = _copied(source.read_bytes() if isinstance(source, Path) else source)
    entries = (entry for tensor in model.graph.initializer for entry in tensor.external_data)
    files: _Files = {}
    for name in {entry.value for entry in entries if entry.key == "location"}:
        if not isinstance(source, Path):
            raise BridgeError(f"its weights are in another file, {name!r}; pass the model's path instead")
        files[name] = np.memmap(file_inside(source.parent, name, "external data file"), np.uint8, "c")
    names = Namer(files)
    for tensor in model.graph.initializer:
        if len(data := tensor.raw_data) >= _SMALLEST_SHARED:
            set_external_data(tensor, name := names.unique("weight"), 0, len(data))
            files[name] = np.frombuffer(data, np.uint8).copy()
            tensor.ClearField("raw_data")
    return _copied(model), files  # a message never gives memory back


def _copied(model: onnx.ModelProto | bytes) -> onnx.ModelProto:
    if isinstance(model, bytes):
        return onnx.ModelProto.FromString(model)
    (copy := onnx.ModelProto()).CopyFrom(model)
    return copy


def _carried(graph: onnx.GraphProto) -> list[str]:
    """State: an input with a default value, and an output of its name plus `_next`."""
    defaults, outputs = {t.name for t in graph.initializer}, {info.name for info in graph.output}
    names = [info.name for info in graph.input if info.name in defaults and f"{info.name}_next" in outputs]
    return names if len(names) < len(outputs) else []


def _set_outputs(graph: onnx.GraphProto, names: Sequence[str]) -> None:
    del graph.output[:]
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)


def _dims(info: onnx.ValueInfoProto) -> list[int | None]:
    return [dim.dim_value if dim.dim_value > 0 else None for dim in info.type.tensor_type.shape.dim]


def _declaration(port: Port) -> onnx.ValueInfoProto:
    dims = None if port.dims is None else [dim if isinstance(dim, int) else None for dim in port.dims]
    return helper.make_tensor_value_info(port.name, ONNX_DTYPES[port.dtype], dims)
