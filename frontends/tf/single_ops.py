"""Converts one TensorFlow node that another format holds, as TFLite does with its Flex ops."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

from google.protobuf.message import DecodeError

from bridge._errors import Invalid, Unsupported
from bridge.frontends.tf.constants import Constants
from bridge.frontends.tf.graph import BRANCHES, WHILES, Graph, Node, Ref
from bridge.frontends.tf.lists import RaggedList
from bridge.frontends.tf.tensorflow import tf
from bridge.frontends.tf.translator import Abandoned, Translator
from bridge.frontends.tf.variables import Store


def converted(node_def: bytes, name: str, inputs: Sequence[Any], ports: Collection[int]) -> dict[int, Any]:
    """The results at these ports. If an input is None there are none, and the node is only checked."""
    try:
        message = tf.compat.v1.NodeDef.FromString(node_def)
    except DecodeError as error:
        raise Invalid("its TensorFlow node is damaged") from error
    if message.op in (*WHILES, *BRANCHES):
        raise Unsupported("it calls TensorFlow functions, which the file does not hold")
    params = [Ref("", i) for i in range(len(inputs))]
    node = Node(name, message.op, params, attrs=message.attr)
    translator, results = Translator(Store({}), Constants(frozen=True)), {}
    with suppress(Abandoned):
        graph = Graph({name: node}, params, [Ref(name, port) for port in ports])
        results = dict(zip(ports, translator.run(graph, inputs, range(len(ports))), strict=True))
    for _, cause in translator.problems.nodes:
        raise Unsupported(cause)
    if any(isinstance(x, RaggedList) for x in results.values()):
        raise Unsupported("a list of ragged rows is not supported here; convert the file's source instead")
    return results
