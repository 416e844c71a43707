"""What `quantize` returns when it is given calibration data."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, fx

from bridge._errors import BridgeError
from bridge._runtime import quantization
from bridge._runtime.fixed_point import fixed_point
from bridge._runtime.module import ConvertedModule, restore
from bridge._runtime.state import State

_ROUNDINGS = (quantization.quantize, quantization.dequantize, quantization.fake_quantize)
_LSTM_GRIDS = ("integers", "cell_clip")


class Layer(NamedTuple):
    """Signal-to-noise ratios against the float model, in dB."""

    name: str
    snr: float
    alone: float  # if its inputs were exact, but for their own rounding


class Report(NamedTuple):
    """Pickles hold it, so fields may only be added, with defaults."""

    layers: tuple[Layer, ...]  # worst first
    outputs: Mapping[str, float]  # each one's ratio
    # The scale and zero point of each input and output that has become an integer.
    input_grids: Mapping[str, tuple[float, int]]
    output_grids: Mapping[str, tuple[float, int]]

    def __str__(self) -> str:
        lines = ["SNR, dB   Alone  Layer"]
        lines += [f"{layer.snr:7.1f} {layer.alone:7.1f}  {layer.name!r}" for layer in self.layers]
        lines += [f"Output {name!r}: {snr:.1f} dB" for name, snr in self.outputs.items()]
        for side, grids in (("Input", self.input_grids), ("Output", self.output_grids)):
            lines += [
                f"{side} {name!r}: scale {scale!r}, zero point {zero}"
                for name, (scale, zero) in grids.items()
            ]
        return "\n".join(lines)


class CalibratedModule(ConvertedModule):
    """The grids of its activations are in its graph. `state_dict()` has them too, as the bytes of JSON."""

    calibration_report: Report

    @classmethod
    def of(cls, module: ConvertedModule) -> Self:
        return restore(cls, module._fields(), module.graph)

    def _fields(self) -> dict[str, Any]:
        return super()._fields() | {"calibration_report": self.calibration_report}

    def get_extra_state(self) -> Tensor:
        grids = [_grids(graph, node) for graph, node in self._calls_with_grids()]
        starts = [holder.initial.tolist() for holder in self._integer_states()]
        text = json.dumps({"grids": grids, "starts": starts, "report": self.calibration_report})
        return torch.tensor(list(text.encode()), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        stored, calls = json.loads(bytes(state.tolist())), list(self._calls_with_grids())
        if [node.name for _, node in calls] != [name for name, *_ in stored["grids"]]:
            raise BridgeError("the state_dict is of another model, or of one calibrated with other options")
        for (graph, node), grids in zip(calls, stored["grids"], strict=True):
            if grids != _grids(graph, node):
                _set_grids(graph, node, *grids[1:])
        for graph in dict.fromkeys(graph for graph, _ in calls):
            graph.recompile()
        for holder, start in zip(self._integer_states(), stored["starts"], strict=True):
            holder.exported.copy_(holder.initial.copy_(torch.tensor(start)))
        layers, outputs, *sides = stored["report"]
        sides = [{name: tuple(grid) for name, grid in side.items()} for side in sides]
        self.calibration_report = Report(tuple(Layer(*layer) for layer in layers), outputs, *sides)

    def _calls_with_grids(self) -> Iterator[tuple[fx.GraphModule, fx.Node]]:
        for graph in (part for part in self.modules() if isinstance(part, fx.GraphModule)):
            for node in graph.graph.nodes:
                rounds = (
                    node.target in _ROUNDINGS and node.args[1].target in graph._non_persistent_buffers_set
                )
                if rounds or node.target is fixed_point or "integers" in node.kwargs:
                    yield graph, node

    def _integer_states(self) -> list[State]:
        return [
            part for part in self.children() if isinstance(part, State) and part.initial.dtype == torch.int8
        ]


def _grids(graph: fx.GraphModule, node: Any) -> list[Any]:
    if node.target is fixed_point:
        return [node.name, node.args[3]]
    if node.target not in _ROUNDINGS:
        return [node.name, *map(node.kwargs.get, _LSTM_GRIDS)]
    scale, zero = (x and graph.get_buffer(x.target).item() for x in (*node.args, None)[1:3])
    return [node.name, scale, zero or 0]


def _set_grids(graph: fx.GraphModule, node: Any, *grids: Any) -> None:
    if node.target is fixed_point:
        node.update_arg(3, *grids)
    elif node.target not in _ROUNDINGS:
        node.kwargs = {**node.kwargs, **dict(zip(_LSTM_GRIDS, grids, strict=True))}
    else:
        like, operands = graph.get_buffer(node.args[1].target), []
        for part, number, dtype in zip(("scale", "zero"), grids, (like.dtype, torch.int8), strict=True):
            graph.register_buffer(name := f"_{node.name}_{part}", like.new_tensor(number, dtype=dtype), False)
            with graph.graph.inserting_before(node):
                operands.append(graph.graph.get_attr(name) if number else None)
        node.args = (node.args[0], *operands, *node.args[3:])
