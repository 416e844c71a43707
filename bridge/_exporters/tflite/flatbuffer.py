"""Packs graphs into a TFLite file."""

from collections.abc import Mapping, Sequence
from typing import Any

import flatbuffers
import numpy as np
import torch

from bridge._builder.formats.tflite_metadata import with_files
from bridge._builder.formats.tflite_schema import DTYPES, schema
from bridge._builder.formats.tflite_versions import version
from bridge._builder.programs.names import Namer
from bridge._errors import BridgeError
from bridge._exporters.tflite.graph import Graph, Operator, Tensor
from bridge._runtime.metadata import FILE_PREFIX, Metadata

_TYPES = {dtype: number for number, dtype in DTYPES.items()} | {None: schema.TensorType.RESOURCE}
_MOST_BYTES = 2**31 - 2**24  # a flatbuffer's limit, less room for the graph
_ALIGNMENT = 16  # runtimes map the file and read weights where they lie
_OPTIONS = {name.upper().removesuffix("OPTIONS"): name for name in vars(schema.BuiltinOptions)}
_OPTIONS |= dict.fromkeys(("MAXPOOL2D", "AVERAGEPOOL2D"), "Pool2DOptions")
_OPTIONS |= dict.fromkeys(("SUM", "MEAN", "REDUCEPROD", "REDUCEMAX", "REDUCEMIN"), "ReducerOptions")
_OPTIONS |= dict.fromkeys(("RANDOMUNIFORM", "RANDOMSTANDARDNORMAL"), "RandomOptions")


class _AlignedBuffer(schema.BufferT):
    def Pack(self, builder: Any) -> int:
        builder.Prep(_ALIGNMENT, self.data.size)
        return super().Pack(builder)


def pack(main: Graph, metadata: Metadata) -> bytes:
    packer, model = _Packer(main.with_subgraphs()), schema.ModelT()
    model.version, model.description = 3, metadata.description or "bridge"
    model.subgraphs = list(map(packer.graph, packer.graphs))
    model.buffers, model.operatorCodes = packer.buffers, list(packer.codes.values())
    first = model.subgraphs[0]
    model.signatureDefs = [
        schema.SignatureDefT(
            _ports(main.inputs, first.inputs, inputs), _ports(main.outputs, first.outputs, outputs), key
        )
        for key, (inputs, outputs) in (metadata.signatures or {"serving_default": ({}, {})}).items()
    ]
    named = (item for item in metadata.entries.items() if not item[0].startswith(FILE_PREFIX))
    model.metadata = [schema.MetadataT(name, packer.buffer(data)) for name, data in named] or None
    if (size := sum(buffer.data.size for buffer in packer.buffers[1:])) > _MOST_BYTES:
        raise BridgeError(f"the weights take {size} bytes, and a TFLite flatbuffer holds less than 2 GB")
    builder = flatbuffers.Builder(size + (1 << 16))
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return with_files(bytes(builder.Output()), metadata.entries)


def _ports(tensors: Sequence[Tensor], indices: Sequence[int], aliases: Mapping[str, str]) -> list[Any]:
    """A tensor that the source's signature did not name goes by its own name."""
    places = {tensor.name: index for tensor, index in zip(tensors, indices, strict=True)}
    named = {alias: places[name] for alias, name in aliases.items() if name in places}
    namer = Namer(named)
    named |= {namer.unique(name): index for name, index in places.items() if name not in aliases.values()}
    return [schema.TensorMapT(name, index) for name, index in named.items()]


class _Packer:
    def __init__(self, graphs: list[Graph]) -> None:
        self.graphs, self.buffers = graphs, [schema.BufferT()]
        self.codes: dict[str, Any] = {}
        self._contents: dict[bytes, int] = {}  # equal constants share a buffer

    def graph(self, graph: Graph) -> Any:
        ports = [*graph.inputs, *graph.outputs]
        used = (
            t for o in graph.operators for t in (*o.inputs, *o.outputs, *o.intermediates) if t is not None
        )
        indices: dict[Any, int] = {tensor: i for i, tensor in enumerate(dict.fromkeys([*ports, *used]))}
        namer = Namer()
        tensors = [self._tensor(tensor, namer.unique(tensor.name or "tensor")) for tensor in indices]
        indices[None] = -1
        return schema.SubGraphT(
            tensors=tensors,
            inputs=[indices[tensor] for tensor in graph.inputs],
            outputs=[indices[tensor] for tensor in graph.outputs],
            operators=[self._operator(operator, indices, tensors) for operator in graph.operators],
            name="main" if graph is self.graphs[0] else f"subgraph_{self.graphs.index(graph)}",
        )

    def _tensor(self, tensor: Tensor, name: str) -> Any:
        packed = schema.TensorT(shape=list(tensor.shape), type=_TYPES[tensor.dtype], name=name, hasRank=True)
        packed.isVariable = tensor.variable
        packed.shapeSignature = list(tensor.signature) if -1 in tensor.signature else None
        if tensor.scales:
            packed.quantization = schema.QuantizationParametersT(
                scale=list(tensor.scales),
                zeroPoint=[tensor.zero] * len(tensor.scales),
                quantizedDimension=tensor.axis,
            )
        if tensor.data is not None and tensor.data.numel():
            flat = tensor.data.new_empty(tensor.data.numel()).copy_(tensor.data.flatten())
            packed.buffer = self.buffer(flat.view(torch.uint8).numpy().tobytes())
        return packed

    def buffer(self, content: bytes) -> int:
        if (index := self._contents.setdefault(content, len(self.buffers))) == len(self.buffers):
            self.buffers.append(_AlignedBuffer(data=np.frombuffer(content, np.uint8)))
        return index

    def _operator(self, operator: Operator, indices: dict[Any, int], tensors: list[Any]) -> Any:
        number = getattr(schema.BuiltinOperator, operator.type)
        old = min(number, schema.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES)
        code = self.codes.setdefault(operator.type, schema.OperatorCodeT(old, builtinCode=number))
        packed = schema.OperatorT(
            opcodeIndex=list(self.codes).index(operator.type),
            inputs=[indices[tensor] for tensor in operator.inputs],
            outputs=[indices[tensor] for tensor in operator.outputs],
            intermediates=[indices[tensor] for tensor in operator.intermediates] or None,
        )
        if table := _OPTIONS.get(operator.type.replace("_", "")):
            options = {
                name: self.graphs.index(value) if isinstance(value, Graph) else value
                for name, value in operator.options.items()
            }
            packed.builtinOptionsType = getattr(schema.BuiltinOptions, table)
            packed.builtinOptions = getattr(schema, f"{table}T")(**options)
        code.version = max(code.version, version(operator.type, packed, tensors))
        return packed
