"""ONNX's standard backend interface, on `to_torch`.

A module takes tensors of fixed rank and needs some operands, such as axes, at conversion time. A backend
gets them with each call, so it converts the model again whenever one of those changes.
"""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
import torch
from onnx import GraphProto, ModelProto, NodeProto, helper, numpy_helper
from onnx.backend import base

from bridge._api import to_torch
from bridge._builder.formats.onnx_types import FLOAT8_DTYPES, NARROW_TYPES, ONNX_DTYPES
from bridge._errors import BridgeError
from bridge.frontends.onnx import protos

__all__ = ["prepare", "run_model", "run_node", "supports_device"]


class PreparedModel(base.BackendRep):
    """`module` is the conversion that served the last call, and `fed` what it was given."""

    def __init__(self, model: ModelProto, device: str) -> None:
        self._model, self._device = model, torch.device(device.lower())
        self._constants: set[str] = set()
        self._key: Any = None
        self.module: Any = None
        self.fed: dict[str, torch.Tensor] = {}

    def run(self, inputs: Any, **options: Any) -> tuple[Any, ...]:
        """`inputs` is a list, a dict or one array. A sequence is a list, and an empty optional is None."""
        feeds = self._named(inputs)
        if self._key != _key(feeds, self._constants):
            self.module = self._converted(feeds).to(self._device)
            self._key = _key(feeds, self._constants)
        arrays = _flattened({name: x for name, x in feeds.items() if name not in self._constants})
        self.fed = {name: protos.from_array(np.array(x)).to(self._device) for name, x in arrays.items()}
        return self.outputs_of(self.module)

    def outputs_of(self, module: Any) -> tuple[Any, ...]:
        """What `module` makes of `fed`, in the model's own types."""
        with torch.no_grad():
            results = module(*self.fed.values())
        results = [results] if isinstance(results, torch.Tensor) else results
        named = dict(zip(module.current_signature().outputs, results, strict=True))
        infos = self._model.graph.output
        outputs = base.namedtupledict("Outputs", [info.name for info in infos])
        return outputs(*(_gathered(named, info) for info in infos))

    def _named(self, inputs: Any) -> dict[str, Any]:
        graph = self._model.graph
        stored = protos.initializers(graph)
        required = [info.name for info in graph.input if info.name not in stored]
        if not isinstance(inputs, Mapping):
            inputs = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(inputs) != len(required):
                raise BridgeError(f"got {len(inputs)} inputs, and the model takes {required}")
            inputs = dict(zip(required, inputs, strict=True))
        if not set(required) <= inputs.keys() <= {info.name for info in graph.input}:
            raise BridgeError(f"got the inputs {list(inputs)}, and the model takes {required}")
        given = {info.name: inputs[info.name] for info in graph.input if info.name in inputs}
        return {name: x if x is None or isinstance(x, list) else np.asarray(x) for name, x in given.items()}

    def _converted(self, feeds: dict[str, Any]) -> Any:
        try:
            return _convert(self._model, feeds, self._constants)
        except BridgeError:
            tensors = [name for name, x in feeds.items() if isinstance(x, np.ndarray)]
            module, constants = _convert(self._model, feeds, tensors), set(tensors)
        for name in tensors:  # only what the conversion cannot do without stays constant
            with suppress(BridgeError):
                module = _convert(self._model, feeds, constants - {name})
                constants.remove(name)
        self._constants = constants
        return module


def _key(feeds: Mapping[str, Any], constants: Collection[str]) -> Any:
    """All that a conversion depends on."""
    ranks = [(name, x.dtype, x.ndim) for name, x in _flattened(feeds).items()]
    return (
        list(feeds),
        ranks,
        [(x is None) for x in feeds.values()],
        {n: (feeds[n].shape, feeds[n].tobytes()) for n in constants if n in feeds},
    )


def _flattened(feeds: Mapping[str, Any]) -> dict[str, np.ndarray]:
    arrays: dict[str, np.ndarray] = {}
    for name, x in feeds.items():
        if isinstance(x, list):
            arrays |= {f"{name}[{i}]": np.asarray(item) for i, item in enumerate(x)}
        elif x is not None:
            arrays[name] = x
    return arrays


def _declared(name: str, x: np.ndarray) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), [None] * x.ndim)


def _convert(source: ModelProto, feeds: Mapping[str, Any], constants: Collection[str]) -> Any:
    """Converts a copy in which every input is a tensor of known rank."""
    model = ModelProto()
    model.CopyFrom(source)
    graph, inputs = model.graph, list[onnx.ValueInfoProto]()
    for info in (info for info in source.graph.input if info.name in feeds):
        name, x = info.name, feeds[info.name]
        if x is None:
            graph.node.append(helper.make_node("Optional", [], [name]))
        elif isinstance(x, list):
            items = _flattened({name: x})
            graph.node.append(helper.make_node("SequenceConstruct", list(items), [name]))
            inputs += map(_declared, items, items.values())
        elif name in constants:
            graph.initializer.append(numpy_helper.from_array(x, name))  # the last of a name counts
        else:
            inputs.append(info if info.type.tensor_type.HasField("shape") else _declared(name, x))
    del graph.input[:]
    graph.input.extend(inputs)
    return to_torch(model, inputs=[info.name for info in inputs])


def _gathered(named: Mapping[str, torch.Tensor], info: onnx.ValueInfoProto) -> Any:
    if info.name in named:
        return _array(named[info.name], protos.element_code(info))
    items = (f"{info.name}[{i}]" for i in range(len(named)))
    return [_array(named[name], 0) for name in items if name in named]


def _array(tensor: torch.Tensor, declared: int) -> np.ndarray:
    code = declared if declared in NARROW_TYPES else ONNX_DTYPES[tensor.dtype]
    unknown_to_numpy = tensor.dtype == torch.bfloat16 or tensor.dtype in FLOAT8_DTYPES.values()
    array = (tensor.float() if unknown_to_numpy else tensor).cpu().numpy()
    return array.astype(helper.tensor_dtype_to_np_dtype(code), copy=False)


def supports_device(device: str) -> bool:
    kind = device.partition(":")[0]
    return kind == "CPU" or (kind == "CUDA" and torch.cuda.is_available())


def prepare(model: ModelProto, device: str = "CPU", **options: Any) -> PreparedModel:
    """The model is converted when it first runs, and a `BridgeError` is raised then."""
    if not supports_device(device):
        raise BridgeError(f"there is no device {device!r}")
    return PreparedModel(model, device)


def run_model(model: ModelProto, inputs: Any, device: str = "CPU", **options: Any) -> tuple[Any, ...]:
    return prepare(model, device).run(inputs)


def run_node(
    node: NodeProto, inputs: Sequence[Any], device: str = "CPU", outputs_info: Any = None, **options: Any
) -> tuple[Any, ...]:
    """`inputs` has an entry for each input that the node names. `opset_version` defaults to the newest."""
    feeds = dict(zip(filter(None, node.input), inputs, strict=True))
    infos = [[onnx.ValueInfoProto(name=name) for name in names if name] for names in (feeds, node.output)]
    model = helper.make_model(GraphProto(node=[node], input=infos[0], output=infos[1]))
    model.opset_import[0].version = options.get("opset_version", onnx.defs.onnx_opset_version())
    return run_model(model, feeds, device)
