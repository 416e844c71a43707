"""Calls taken apart into simpler ones, for the back ends that lack them."""

from bridge._builder.lowering import (  # noqa: F401  (they register decompositions)
    elementwise,
    gradients,
    layers,
    movement,
    products,
    recurrent_loops,
    reductions,
    roundings,
    spectral,
)
from bridge._builder.lowering.table import DECOMPOSITIONS, decomposed, lowered, widened

__all__ = ["DECOMPOSITIONS", "decomposed", "lowered", "widened"]
