"""Calls taken apart into simpler ones, for the back ends that lack them."""

from bridge._builder.lowering import gradients, layers  # noqa: F401  (they register decompositions)
from bridge._builder.lowering.table import DECOMPOSITIONS, decomposed

__all__ = ["DECOMPOSITIONS", "decomposed"]
