"""Weights that stay apart, for a back end that trains them."""

import torch

from bridge._builder.graph.nodes import Type, Value
from bridge._builder.recorder.record import SIMPLIFICATIONS, add_node
from bridge._builder.vocabulary.rules import types


def variable(initial: torch.Tensor, name: str, trainable: bool) -> torch.Tensor:
    """A constant that may change after export, so nothing is folded into it or out of it."""
    return initial


@types(variable)
def _variable(initial: Value, name: str, trainable: bool) -> Type:
    return initial.type


SIMPLIFICATIONS[variable] = lambda *args: add_node(variable, args, {}, _variable(*args))  # before folding
