"""Rewrites of a graph that put back together what TensorFlow's Python API spelled in parts."""

from collections.abc import Sequence

from bridge.frontends.tf.graph import Nodes, Ref


def simplified(nodes: Nodes, given: Sequence[Ref]) -> Nodes:
    return nodes
