"""What a model does in training, as notes on its inference graph, and the calls that they become."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from bridge._builder import Constant, T, Value, call
from bridge._builder.programs.program import CellDropout, Program
from bridge._errors import Unsupported
from bridge._runtime import training
from bridge.frontends.tf.graph import MARK, Node

_AROUND_BATCH_NORM = (torch.permute, Tensor.to, Tensor.type_as)


class Dropout(NamedTuple):
    layer: str
    rate: float
    noise_shape: Sequence[int | None] = ()  # 1 on each axis that shares a draw; missing first axes share too

    def applied(self, x: Value, mask: None) -> Value:
        if isinstance(x, Constant):
            raise Unsupported("drops elements of a weight")
        shape = [*[1] * (x.ndim - len(self.noise_shape)), *self.noise_shape] if self.noise_shape else []
        return call(training.dropout, x, self.rate, [axis for axis, size in enumerate(shape) if size == 1])


class BatchNorm(NamedTuple):
    layer: str
    momentum: float
    unbiased: bool

    def applied(self, y: Value, mask: Value | None) -> Value:
        if y.op in _AROUND_BATCH_NORM:
            return call(y.op, self.applied(y.args[0], mask), *y.args[1:], **y.kwargs)
        if y.op is not functional.batch_norm:
            raise Unsupported("does not normalise its input along one axis")
        options = {"eps": y.kwargs["eps"], "momentum": self.momentum, "unbiased": self.unbiased}
        counted = None if mask is None else T.unsqueeze(mask, 1)
        return call(training.batch_norm, *y.args[:5], counted, **options)


@dataclass
class Training:
    """A marked node's first output is a layer's result. An IdentityN's second input is the layer's mask."""

    marks: list[Dropout | BatchNorm] = field(default_factory=list)  # a node's MARK is an index into these
    cells: list[CellDropout] = field(default_factory=list)
    refused: dict[str, str] = field(default_factory=dict)  # why, by layer
    places: dict[str, set[str]] = field(default_factory=dict)  # the nodes of a refused layer, where known

    def within(self, nodes: Collection[str], variables: Iterable[str]) -> "Training":
        """For a cut that has these nodes and reads these variables."""
        folders = {name.rpartition("/")[0] for name in variables}
        outside = {layer for layer, own in self.places.items() if own and own.isdisjoint(nodes)}
        return replace(
            self,
            cells=[cell for cell in self.cells if cell.kernel.rpartition("/")[0] in folders],
            refused={layer: cause for layer, cause in self.refused.items() if layer not in outside},
        )

    def noted_on(self, program: Program) -> Program:
        return replace(program, cell_dropouts=tuple(self.cells), untrainable=tuple(self.refused.items()))

    def applied(self, node: Node, results: Sequence[Any]) -> Sequence[Any]:
        if MARK not in node.attrs or not 0 <= node.attrs[MARK].i < len(self.marks):
            return results
        mark, (y, *rest) = self.marks[node.attrs[MARK].i], results
        try:
            return [mark.applied(y, rest[0] if rest and node.op == "IdentityN" else None), *rest]
        except Unsupported as error:
            self.refused[mark.layer] = str(error)
            return results
