"""What every kind of source is read into."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from bridge.frontends.tf import functions, gradient_functions
from bridge.frontends.tf.graph import Nodes, Ref
from bridge.frontends.tf.marks import Training
from bridge.frontends.tf.tables import Assets
from bridge.frontends.tf.variables import Variable


@dataclass
class Model:
    graph_def: Any
    inputs: dict[str, Ref] | None = None  # None where the source does not say
    outputs: dict[str, Ref] | None = None
    variables: dict[str, Variable] = field(default_factory=dict)  # by node
    targets: Sequence[str] = ()  # nodes that run with every call
    aliases: dict[str, Ref] = field(default_factory=dict)  # other names at which it can be cut
    declared: dict[Ref, Any] = field(default_factory=dict)  # a signature's shapes, as messages
    saver: Any = None  # a SavedModel's SaverDef, with which TensorFlow itself can restore it
    signature: str | None = None  # the key of the one that was chosen
    find_gradient: gradient_functions.Finder | None = None
    training: Training = field(default_factory=Training)
    assets: Assets = field(default_factory=Assets)
    inference: "Model | None" = None  # of a marked trace, which matches it only inside the requested cut

    @cached_property
    def nodes(self) -> Nodes:
        return functions.nodes_of(self.graph_def, self.find_gradient)
