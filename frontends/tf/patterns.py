"""Puts back together what TensorFlow's Python API spelled in parts."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from bridge.frontends.tf import protos
from bridge.frontends.tf.graph import MARK, Node, Nodes, Ref
from bridge.frontends.tf.tensorflow import tf

# Ops and outputs that only we have.
BATCH_NORMALIZATION = "tf.nn.batch_normalization"
LAYER_NORMALIZATION = "bridge.layer_normalization"
INTEGER_BUCKET = "bridge.integer_bucket"
NET_PADDING = "tf.nn.with_space_to_batch"
LAST_CELL_STATE = 7  # of BlockLSTM

_NOTHING = Ref("")
_NEW_AXES: tuple[list[int], ...] = ([], [1, 1], [-3, -3])  # of ExpandDims and Squeeze, where they are used


def simplified(nodes: Nodes, given: Collection[Ref]) -> Nodes:
    finder = _Finder(nodes, set(given))
    result: Nodes = {}
    for node in nodes.values():
        whole = finder.batch_norm(node) or finder.layer_norm(node) or finder.last_cell_state(node)
        whole = whole or finder.fixed_bins(node) or finder.integer_bucket(node) or finder.total(node)
        parts = finder.dilated_conv(node) or [whole or node]
        result |= {part.name: part for part in parts}
    return result


def with_layer_norms(nodes: Nodes) -> Nodes:
    """For a loop's body, where a cell is fused only if its layer norm is one call."""
    finder = _Finder(nodes, set())
    return {name: finder.layer_norm(node) or node for name, node in nodes.items()}


class _Finder:
    def __init__(self, nodes: Nodes, given: set[Ref]) -> None:
        self.nodes, self.given = nodes, given

    def operands(self, ref: Ref, count: int, *ops: str) -> list[Ref]:
        """The inputs of the node that makes `ref`, if it is one of `ops`. Otherwise refs to nothing."""
        node = self.nodes.get(ref.node)
        if node and node.op in ops and len(node.inputs) == count and ref not in self.given and not node.after:
            return list(node.inputs)
        return [_NOTHING] * count

    def integers(self, ref: Ref) -> Any:
        node = self.nodes.get(ref.node)
        is_constant = node and node.op == "Const" and ref not in self.given
        return protos.integers(node.attr("value")) if node and is_constant else None

    def dilated_conv(self, node: Node) -> list[Node]:
        """A convolution between SpaceToBatchND and BatchToSpaceND. One of 1-D has an axis added around it."""
        y, block, crops = self.operands(Ref(node.name), 3, "BatchToSpaceND")
        (squeezed,) = self.operands(y, 1, "Squeeze")
        is_1d = squeezed != _NOTHING
        batched, w = self.operands(squeezed if is_1d else y, 2, "Conv2D", "DepthwiseConv2dNative")
        unexpanded, axis = self.operands(batched, 2, "ExpandDims") if is_1d else (batched, _NOTHING)
        x, same_block, pads = self.operands(unexpanded, 3, "SpaceToBatchND")
        rates = self.integers(block)
        if x == _NOTHING or not isinstance(rates, list) or rates != self.integers(same_block):
            return []
        conv = self.nodes[(squeezed if is_1d else y).node]
        form = [conv.attr(name) for name in ("padding", "data_format", "strides", "dilations")]
        axes = [self.integers(axis), *(self.nodes[y.node].attr("squeeze_dims") or ())] if is_1d else []
        if form != ["VALID", "NHWC", [1] * 4, [1] * 4] or len(rates) != 2 - is_1d or axes not in _NEW_AXES:
            return []
        dilations = tf.compat.v1.AttrValue(list={"i": [*[1] * (1 + is_1d), *rates, 1]})
        chain = [Node("", NET_PADDING, [x, pads, crops])]
        chain += [Node("", "ExpandDims", [axis])] * is_1d
        chain += [Node("", conv.op, [w], attrs={**conv.attrs, "dilations": dilations})]
        chain += [replace(self.nodes[y.node], inputs=[])] * is_1d
        names = [*(f"{node.name}/({part.op})" for part in chain[:-1]), node.name]
        return [
            replace(part, name=names[i], inputs=[*map(Ref, names[i - 1 : i]), *part.inputs])
            for i, part in enumerate(chain)
        ]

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
        marks = {MARK: node.attrs[MARK]} if MARK in node.attrs else {}
        return Node(node.name, BATCH_NORMALIZATION, inputs, node.after, scaled | marks)

    def layer_norm(self, node: Node) -> Node | None:
        """Of the last axis, as `to_tensorflow` spells it."""
        scaled, offset = self.operands(Ref(node.name), 2, "BiasAdd")
        normal, gain = self.operands(Ref(node.name) if offset == _NOTHING else scaled, 2, "Mul")
        centred, root = self.operands(normal, 2, "DivNoNan")
        variance, epsilon = self.operands(self.operands(root, 1, "Sqrt")[0], 2, "AddV2")
        x, mean = self.operands(centred, 2, "Sub")
        squares, same_x = (self._averaged(ref) for ref in (variance, mean))
        if x == _NOTHING or same_x != x or self.operands(squares, 1, "Square") != [centred]:
            return None
        inputs = [x, epsilon, gain, *([] if offset == _NOTHING else [offset])]
        return Node(node.name, LAYER_NORMALIZATION, inputs)

    def _averaged(self, ref: Ref) -> Ref:
        x, axis = self.operands(ref, 2, "Mean")
        return x if self.integers(axis) == -1 and self.nodes[ref.node].attr("keep_dims") else _NOTHING

    def integer_bucket(self, node: Node) -> Node | None:
        (text,) = self.operands(Ref(node.name), 1, "StringToHashBucketFast")
        if (number := self.operands(text, 1, "AsString")) == [_NOTHING]:
            return None
        attr = self.nodes[text.node].attr
        is_plain = (
            attr("T") in (tf.int8, tf.int16, tf.int32, tf.int64) and attr("width") == attr("precision") == -1
        )
        return Node(node.name, INTEGER_BUCKET, number, attrs=node.attrs) if is_plain else None

    def fixed_bins(self, node: Node) -> Node | None:
        """A `bincount` whose least length is its greatest, as in Keras's encodings, has that length."""
        at = {"DenseBincount": 1, "RaggedBincount": 2}.get(node.op, len(node.inputs))
        most, lengthened = self.operands(node.inputs[at] if node.inputs[at:] else _NOTHING, 2, "Minimum")
        count = self.integers(most)
        if not isinstance(count, int) or count != self.integers(self.operands(lengthened, 2, "Maximum")[0]):
            return None
        return replace(node, inputs=[*node.inputs[:at], most, *node.inputs[at + 1 :]])

    def total(self, node: Node) -> Node | None:
        """A reduction over `range(rank(x))` loses its axes, and so needs no rank."""
        x, axes = self.operands(Ref(node.name), 2, "All", "Any", "Sum", "Prod", "Mean", "Max", "Min")
        start, rank, step = self.operands(axes, 3, "Range")
        is_whole = self.operands(rank, 1, "Rank") == [x] and [*map(self.integers, (start, step))] == [0, 1]
        return replace(node, inputs=[x]) if is_whole and not node.attr("keep_dims") else None

    def last_cell_state(self, node: Node) -> Node | None:
        """cells[-1], which bridge::lstm returns without keeping the others."""
        if node.op != "StridedSlice" or len(node.inputs) != 4 or not self.given.isdisjoint(node.inputs):
            return None
        source = self.nodes.get(node.inputs[0].node)
        if not (source and source.op.startswith("BlockLSTM") and node.inputs[0].port == 1):
            return None
        masks = [node.attr(f"{kind}_mask") for kind in ("shrink_axis", "ellipsis", "new_axis")]
        if masks == [1, 0, 0] and self.integers(node.inputs[1]) == [-1]:
            return Node(node.name, "Identity", [Ref(source.name, LAST_CELL_STATE)], node.after)
        return None
