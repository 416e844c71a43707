"""Finds what a SavedModel does in training, from Keras 2's layer configs and the functions that it saved."""

import json
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from bridge._errors import Unsupported
from bridge.frontends.tf import keras_layers
from bridge.frontends.tf.graph import MARK, Node, reachable
from bridge.frontends.tf.marks import BatchNorm, Dropout, Training
from bridge.frontends.tf.model import Model
from bridge.frontends.tf.tensorflow import tf

_CONDUITS = (
    *("Functional", "Model", "Sequential", "Bidirectional", "TimeDistributed"),
    *("MultiHeadAttention", "StackedRNNCells"),
)
_NOISE = re.compile(r"Gaussian(Noise|Dropout)|AlphaDropout|Random(?!Fourier).*|SpectralNormalization")
_PLUMBING = ("Identity", "IdentityN", "NoOp", "Placeholder", "PartitionedCall", "StatefulPartitionedCall")
_UNCLEAR = "cannot be told apart in the signature's graph"
_MODE = re.compile(r"bool_value: \w+")


class _Layer(NamedTuple):
    id: int  # in the object graph
    name: str
    kind: str
    config: dict[str, Any]
    trainable: bool
    takes_mode: bool


def mark(model: Model, meta: Any, folder: Path | None) -> None:
    """Marks the model's nodes, and fills in its `training`."""
    objects = meta.object_graph_def
    try:
        layers = list(_layers(objects, folder))
        if layers:
            _Marker(model, objects, layers).run()
    except (DecodeError, ValueError, TypeError, LookupError, AttributeError, RecursionError):
        model.training = Training(refused={"model": "has Keras metadata that cannot be read"})
        return
    if objects.nodes and all(layer.id for layer in layers) and _trains(objects, model.graph_def, 0):
        model.training.refused["model"] = "has a training function, and no Keras metadata that explains it"


def of_loaded(source: Any) -> Training:
    """A loaded SavedModel has left its Keras metadata behind."""
    traces = getattr(getattr(source, "__call__", None), "concrete_functions", ())  # noqa: B004
    ops = defaultdict(list)
    for trace in traces:
        graph = trace.graph.as_graph_def()
        key = re.sub(r"True|False|name='[^']*'", "", str(trace.structured_input_signature))
        ops[key].append(_ops(graph.node, {f.signature.name: f for f in graph.library.function}))
    if any(counts != group[0] for group in ops.values() for counts in group):
        return Training(refused={"model": "has a training function; convert the SavedModel's folder instead"})
    return Training()


def _layers(objects: Any, folder: Path | None) -> Iterator[_Layer]:
    texts = {i: node.user_object.metadata for i, node in enumerate(objects.nodes)}  # up to TensorFlow 2.4
    if folder and (path := folder / "keras_metadata.pb").is_file():
        from tf_keras.protobuf.saved_metadata_pb2 import SavedMetadata

        texts |= {node.node_id: node.metadata for node in SavedMetadata.FromString(path.read_bytes()).nodes}
    for i, text in texts.items():
        if text and "name" in (entry := json.loads(text, object_hook=_untupled)) and "class_name" in entry:
            config = entry.get("config") or {}
            flags = entry.get("trainable", True), entry.get("expects_training_arg", False)
            yield _Layer(i, entry["name"], entry["class_name"], config, *flags)


def _untupled(entry: dict[str, Any]) -> Any:
    return entry["items"] if entry.get("class_name") in ("__tuple__", "TensorShape") else entry


class _Marker:
    def __init__(self, model: Model, objects: Any, layers: list[_Layer]) -> None:
        self._model, self._objects, self._layers = model, objects, {layer.id: layer for layer in layers}
        self._training = model.training
        self._by_scope: dict[str, list[Node]] = defaultdict(list)
        for node in reachable(model.nodes, (model.outputs or {}).values()).values():
            for part in set(node.name.split("/")[:-1]) if node.name not in model.variables else ():
                self._by_scope[part].append(node)
        self._has_masks = any(layer.kind == "Masking" or layer.config.get("mask_zero") for layer in layers)
        self._names = Counter(layer.name for layer in layers)
        self._own_modes: dict[str, set[bool]] = defaultdict(set)  # by layer: whether each call has one
        for name, is_fixed in (call for layer in layers for call in _calls(layer.config)):
            self._own_modes[name].add(is_fixed)
        # These, and the layers inside them, do in training just what the signature does.
        self._settled = {layer.name for layer in layers if self._is_settled(layer)}

    def run(self) -> None:
        cells = {cell.id for layer in self._layers.values() for cell in self._cells(layer)}
        owners = {self._child(layer.id, "cell"): layer.name for layer in self._layers.values()}
        for layer in self._layers.values():
            if layer.id not in cells:
                try:
                    self._visit(layer)
                except Unsupported as error:
                    self._training.refused[layer.name] = str(error)
                    if self._names[layer.name] == 1:
                        nodes = self._by_scope[owners.get(layer.id, layer.name)]
                        self._training.places[layer.name] = {node.name for node in nodes}

    def _is_settled(self, layer: _Layer) -> bool:
        if self._names[layer.name] > 1:
            return False
        is_custom = self._is_custom(layer) and bool(_functions(self._objects, layer.id))
        return self._own_modes[layer.name] == {True} or (is_custom and not self._may_train(layer))

    def _is_custom(self, layer: _Layer) -> bool:
        import tf_keras

        return layer.kind not in _CONDUITS and not hasattr(tf_keras.layers, layer.kind)

    def _visit(self, layer: _Layer) -> None:
        option = layer.config.get
        paths = (node.name.split("/") for node in self._by_scope[layer.name])
        settled = {not self._settled.isdisjoint(path[: path.index(layer.name)]) for path in paths}
        if layer.name in self._settled or (settled == {True} and self._names[layer.name] == 1):
            return
        if (True in settled or True in self._own_modes[layer.name]) and self._may_train(layer):
            raise Unsupported(
                "has a mode of its own in some calls, which only the Keras model can tell apart"
            )
        if layer.kind in keras_layers.DROPOUTS:
            if (dropout := keras_layers.dropout(layer.name, layer.kind, option)).rate:
                self._mark(dropout, self._found(layer, r"Identity(_\d+)?"))
        elif layer.kind in keras_layers.BATCH_NORMS:
            if layer.trainable:
                self._batch_norm(layer)
        elif layer.kind in keras_layers.ATTENTIONS:
            if rate := keras_layers.rate(option("dropout") or 0):
                self._mark(Dropout(layer.name, rate), self._found(layer, r"Softmax(_\d+)?"))
        elif cells := self._cells(layer):
            for cell in cells:
                self._recurrent(layer, cell)
        elif layer.kind not in _CONDUITS and self._may_train(layer):
            raise Unsupported(keras_layers.UNKNOWN)

    def _may_train(self, layer: _Layer) -> bool:
        noisy = _NOISE.fullmatch(layer.kind) or keras_layers.drops(layer.config.get)
        if not _functions(self._objects, layer.id):  # it was saved without traces
            known = layer.kind in (*_CONDUITS, *keras_layers.DROPOUTS, *keras_layers.BATCH_NORMS)
            return bool(noisy) or known or (layer.takes_mode and self._is_custom(layer))
        return bool(noisy) or _trains(self._objects, self._model.graph_def, layer.id)

    def _cells(self, layer: _Layer) -> list[_Layer]:
        """Those of a recurrent layer, if they are all LSTMs and GRUs."""
        if layer.kind not in ("LSTM", "GRU", "RNN") or (own := self._child(layer.id, "cell")) is None:
            return []
        if layer.kind != "RNN":
            return [layer._replace(id=own)]
        stack = self._child(own, "cells")
        ids = [own] if stack is None else [child.node_id for child in self._objects.nodes[stack].children]
        cells = [self._layers[i] for i in ids if i in self._layers]
        is_plain = stack is None or (own in self._layers and self._layers[own].kind == "StackedRNNCells")
        return (
            cells if is_plain and sum(cell.kind in keras_layers.CELLS for cell in cells) == len(ids) else []
        )

    def _child(self, parent: int | None, name: str) -> int | None:
        children = () if parent is None else self._objects.nodes[parent].children
        return next((child.node_id for child in children if child.local_name == name), None)

    def _found(self, layer: _Layer, pattern: str) -> list[Node]:
        """The nodes in the layer's own scope that have such a name."""
        wanted = re.compile(rf"(.*/)?{re.escape(layer.name)}/({pattern})")
        nodes = [node for node in self._by_scope[layer.name] if wanted.fullmatch(node.name)]
        if not nodes or self._names[layer.name] > 1:
            raise Unsupported(_UNCLEAR)
        return nodes

    def _mark(self, mark: Dropout | BatchNorm, nodes: Iterable[Node]) -> None:
        for node in nodes:
            node.attrs = {**node.attrs, MARK: tf.compat.v1.AttrValue(i=len(self._training.marks))}
        self._training.marks.append(mark)

    def _batch_norm(self, layer: _Layer) -> None:
        nodes = self._found(layer, r"FusedBatchNorm(V\d)?(_\d+)?|batchnorm(_\d+)?/add_1")
        is_fused = nodes[0].op.startswith("Fused")
        # After pooling or a last step there is no mask, and the channels are axis 1.
        if self._has_masks and not is_fused and tf.nest.flatten(layer.config["axis"]) != [1]:
            specs = [str(function.function_spec) for function in _functions(self._objects, layer.id)]
            if not specs or any('"mask"' in spec for spec in specs):  # it takes none before Keras 2.12
                raise Unsupported("may take a mask, which the signature's graph does not show")
        self._mark(keras_layers.batch_norm(layer.name, layer.config.get, is_fused), nodes)

    def _recurrent(self, layer: _Layer, cell: _Layer) -> None:
        option, kernel = cell.config.get, self._child(cell.id, "recurrent_kernel")
        if not keras_layers.drops(option) or kernel is None:  # Bidirectional keeps one that is never built
            return
        name = self._objects.nodes[kernel].variable.name
        if sum(node.variable.name == name for node in self._objects.nodes) > 1:
            raise Unsupported(_UNCLEAR)
        usual = [option("activation"), option("recurrent_activation")] == ["tanh", "sigmoid"]
        drops_ahead = usual and option("use_bias") and option("reset_after", True) and not option("unroll")
        found = keras_layers.cell_dropout(layer.name, name, option, bool(drops_ahead) and layer.kind != "RNN")
        # A loop fuses whole or not at all, so only unrolled steps can take more calls than the layer has.
        self._training.cells.append(
            found if layer.config.get("unroll") else found._replace(calls=sys.maxsize)
        )


def _calls(config: dict[str, Any]) -> Iterator[tuple[str, bool]]:
    """The layer of each call in a model, and whether the call gives it a mode."""
    for entry in config.get("layers") or ():
        name = entry.get("config", {}).get("name", "") if isinstance(entry, dict) else ""
        for call in entry.get("inbound_nodes", [()]) if name else ():  # a Sequential lists no calls
            yield name, bool(re.search(r'"training": (true|false)', json.dumps(call)))


def _functions(objects: Any, owner: int) -> list[Any]:
    ids = (child.node_id for child in objects.nodes[owner].children)
    found = (objects.nodes[i].function for i in ids if 0 <= i < len(objects.nodes))
    return [function for function in found if function.concrete_functions]


def _trains(objects: Any, graph_def: Any, owner: int) -> bool:
    """Whether a function of the object has traces that differ in a flag, and in what they compute."""
    library = {function.signature.name: function for function in graph_def.library.function}
    for saved in _functions(objects, owner):
        groups = defaultdict(list)
        for name in saved.concrete_functions if "training" in str(saved.function_spec) else ():
            if name in library:
                signature = str(objects.concrete_functions[name].canonicalized_input_signature)
                groups[_MODE.sub("", signature)].append(_ops(library[name].node_def, library))
        if any(counts != group[0] for group in groups.values() for counts in group):
            return True
    return False


def _ops(messages: Iterable[Any], library: Mapping[str, Any]) -> Counter[str]:
    counts: Counter[str] = Counter()
    pending, seen = list(messages), set()
    for message in pending:  # grows as functions are met
        counts[message.op] += message.op not in _PLUMBING
        for name in (message.attr[key].func.name for key in message.attr):
            pending += library[name].node_def if name in library and name not in seen else ()
            seen.add(name)
    return +counts
