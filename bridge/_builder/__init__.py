"""Typed values, constant folding, and the operations that formats share.

Frontends, passes and exporters all work on a `Program`: a pure dataflow graph of torch calls.
`emit.to_module` writes one out as an fx graph, and `lift.to_program` reads it back.
"""

from bridge._builder.graph.nodes import Block, Constant, Dim, Kind, Node, Size, Value
from bridge._builder.operations import fixed_point, simplify  # noqa: F401  (they register rules)
from bridge._builder.recorder.record import FFT, F, T, call

__all__ = ["FFT", "Block", "Constant", "Dim", "F", "Kind", "Node", "Size", "T", "Value", "call"]
