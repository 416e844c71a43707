"""Puts back together what TensorFlow's Python API spelled in parts."""

from collections.abc import Collection

from bridge.frontends.tf import protos
from bridge.frontends.tf.graph import Node, Nodes, Ref
from bridge.frontends.tf.tensorflow import tf

# Ops and outputs that only we have.
BATCH_NORMALIZATION = "tf.nn.batch_normalization"
LAST_CELL_STATE = 7  # of BlockLSTM

_NOTHING = Ref("")


def simplified(nodes: Nodes, given: Collection[Ref]) -> Nodes:
    finder = _Finder(nodes, set(given))
    return {name: finder.batch_norm(n) or finder.last_cell_state(n) or n for name, n in nodes.items()}


class _Finder:
    def __init__(self, nodes: Nodes, given: set[Ref]) -> None:
        self.nodes, self.given = nodes, given

    def operands(self, ref: Ref, count: int, *ops: str) -> list[Ref]:
        """The inputs of the node that makes `ref`, if it is one of `ops`. Otherwise refs to nothing."""
        node = self.nodes.get(ref.node)
        if node and node.op in ops and len(node.inputs) == count and ref not in self.given and not node.after:
            return list(node.inputs)
        return [_NOTHING] * count

    def batch_norm(self, node: Node) -> Node | None:
        """x * gain + (offset - mean * gain), which folding would reduce to two constants."""
        if node.op not in ("Add", "AddV2") or len(node.inputs) != 2:
            return None
        x, gain = self.operands(node.inputs[0], 2, "Mul")
        offset, shift = self.operands(node.inputs[1], 2, "Sub")
        mean, same_gain = self.operands(node.inputs[1] if offset == _NOTHING else shift, 2, "Mul")
        (mean,) = self.operands(mean, 1, "Neg") if offset == _NOTHING else (mean,)
        root, scale = self.operands(gain, 2, "Mul")
        (total,) = self.operands(gain if scale == _NOTHING else root, 1, "Rsqrt")
        variance, epsilon = self.operands(total, 2, "Add", "AddV2")
        if _NOTHING in (x, mean, variance) or gain != same_gain:
            return None
        inputs = [x, mean, variance, epsilon, *(ref for ref in (scale, offset) if ref != _NOTHING)]
        scaled = {"scaled": tf.compat.v1.AttrValue(b=scale != _NOTHING)}
        return Node(node.name, BATCH_NORMALIZATION, inputs, node.after, scaled)

    def last_cell_state(self, node: Node) -> Node | None:
        """cells[-1], which bridge::lstm returns without keeping the others."""
        if node.op != "StridedSlice" or len(node.inputs) != 4 or not self.given.isdisjoint(node.inputs):
            return None
        source, begin = (self.nodes.get(ref.node) for ref in node.inputs[:2])
        if not (source and source.op.startswith("BlockLSTM") and node.inputs[0].port == 1):
            return None
        masks = [node.attr(f"{kind}_mask") for kind in ("shrink_axis", "ellipsis", "new_axis")]
        if (
            masks == [1, 0, 0]
            and begin
            and begin.op == "Const"
            and protos.integers(begin.attr("value")) == [-1]
        ):
            return Node(node.name, "Identity", [Ref(source.name, LAST_CELL_STATE)], node.after)
        return None
