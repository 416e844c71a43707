"""A TFLite model as objects that point at each other, between the rules and the flatbuffer."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from bridge._builder.operations.quantization import Grid

# The positions of the input, the weight and the bias, and the weight's axis of output channels.
LAYERS = {"CONV_2D": (0, 1, 2, 0), "DEPTHWISE_CONV_2D": (0, 1, 2, 3), "FULLY_CONNECTED": (0, 1, 2, 0)}
LAYERS |= {"TRANSPOSE_CONV": (2, 1, 3, 0)}


@dataclass(eq=False)
class Tensor:
    dtype: torch.dtype | None  # None for a resource
    shape: tuple[int, ...]  # for the example
    signature: tuple[int, ...]  # -1 where a size is dynamic
    name: str = ""
    data: torch.Tensor | None = None
    scales: tuple[float, ...] = ()  # one, or one for each index of `axis`
    zero: int = 0
    axis: int = 0
    variable: bool = False
    producer: "Operator | None" = None

    @classmethod
    def holding(cls, data: torch.Tensor, name: str = "", **quantization: Any) -> "Tensor":
        return cls(data.dtype, tuple(data.shape), tuple(data.shape), name, data, **quantization)

    @property
    def grid(self) -> Grid | None:
        return Grid(self.dtype, self.scales[0], self.zero) if self.dtype and len(self.scales) == 1 else None

    def like(self, grid: Grid | None = None) -> "Tensor":
        """A tensor of this shape that nothing makes yet."""
        blank = replace(self, data=None, producer=None, variable=False)
        return replace(blank, dtype=grid.dtype, scales=(grid.scale,), zero=grid.zero) if grid else blank


@dataclass(eq=False)
class Operator:
    type: str
    inputs: list[Any]  # of Tensor, or None for one that is left out
    outputs: list[Tensor]
    options: dict[str, Any] = field(default_factory=dict)  # under the schema's names; a subgraph is a Graph
    intermediates: list[Tensor] = field(default_factory=list)


@dataclass(eq=False)
class Graph:
    inputs: list[Tensor] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    operators: list[Operator] = field(default_factory=list)
    effects: list[Tensor] = field(default_factory=list)  # computed although nothing reads them

    def add(self, operator: Operator) -> Operator:
        self.operators.append(operator)
        for tensor in operator.outputs:
            tensor.producer = operator
        return operator

    def readers(self) -> Counter[Tensor]:
        return Counter(
            [*self.outputs, *(tensor for operator in self.operators for tensor in operator.inputs)]
        )

    def with_subgraphs(self) -> list["Graph"]:
        options = (value for operator in self.operators for value in operator.options.values())
        return [self, *(g for value in options if isinstance(value, Graph) for g in value.with_subgraphs())]
