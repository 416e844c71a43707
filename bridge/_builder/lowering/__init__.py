"""Calls taken apart into simpler ones, for the back ends that lack them."""

from bridge._builder.lowering import (  # noqa: F401  (they register decompositions)
    elementwise,
    fixed_point,
    gradients,
    integers,
    layers,
    movement,
    products,
    quantization,
    recurrent_loops,
    reductions,
    sampling,
    slopes,
    spectral,
)
from bridge._builder.lowering.table import DECOMPOSITIONS, decomposed, lowered
from bridge._builder.lowering.widening import widened

__all__ = ["DECOMPOSITIONS", "decomposed", "lowered", "widened"]
