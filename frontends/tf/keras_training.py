"""Finds what a live Keras model does in training.

The model is traced again with `training=True`, while each layer that we can reproduce runs as at inference
and leaves a mark. Whatever else then differs between the two graphs is behaviour that we lack.
"""

import inspect
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from bridge._builder.programs.program import CellDropout
from bridge._errors import Unsupported
from bridge.frontends.request import Request
from bridge.frontends.tf import differences, keras_layers
from bridge.frontends.tf.graph import MARK
from bridge.frontends.tf.marks import BatchNorm, Dropout, Training
from bridge.frontends.tf.model import Model
from bridge.frontends.tf.tensorflow import tf

_RECURRENT = ("LSTM", "GRU", "RNN")
# These take `training` only to pass it on, or for a dropout that they may not have.
_CONDUITS = (
    *("Functional", "Sequential", "Bidirectional", "TimeDistributed", "StackedRNNCells", "SimpleRNN"),
    *("SimpleRNNCell", "MultiHeadAttention", *keras_layers.ATTENTIONS, *_RECURRENT, *keras_layers.CELLS),
)


def traced(model: Any, trace: Callable[[bool], Model], request: Request, is_keras_3: bool) -> Model:
    """`trace(training)`, as the inference graph with its marks."""
    if not any(map(_may_train, model._flatten_layers())):
        return trace(False)
    marker = _Marker(model, request, is_keras_3)
    with marker.watching():
        inference = trace(False)
    marker.is_marking = True
    try:
        with marker.watching():
            marked = trace(True)
    except Exception as error:  # a custom layer may raise anything, and inference does not depend on it
        cause = f"cannot be traced for training ({type(error).__name__}: {str(error)[-200:].strip()})"
        return replace(inference, training=Training(refused={model.name: cause}))
    if (place := differences.first(marked, inference, request)) is not None:
        return replace(inference, training=Training(refused={marker.layer_at(place): keras_layers.UNKNOWN}))
    marked.training, marked.inference = marker.training(), inference
    return marked


def _kind(layer: Any) -> str:
    """The name of its class, if that is one of Keras's own."""
    return type(layer).__name__ if type(layer).__module__.startswith(("keras.src.", "tf_keras.src.")) else ""


def _options(layer: Any) -> keras_layers.Options:
    return lambda key: getattr(layer, key, None)


def _may_train(layer: Any) -> bool:
    if (kind := _kind(layer)) in _CONDUITS:
        return keras_layers.drops(_options(layer))
    return not kind or "training" in inspect.signature(layer.call).parameters


def _cells_of(layer: Any) -> list[Any]:
    return list(layer.cell.cells) if _kind(layer.cell) == "StackedRNNCells" else [layer.cell]


class _Marker:
    def __init__(self, model: Any, request: Request, is_keras_3: bool) -> None:
        self.is_marking = False
        self._model, self._is_keras_3, self._is_cut = model, is_keras_3, request.inputs is not None
        self._weight_names = keras_layers.weight_names(model)
        self._modes: dict[int, list[Any]] = defaultdict(list)  # by layer: each call's `training` at inference
        self._marks: list[Dropout | BatchNorm] = []
        self._cells: dict[int, CellDropout] = {}
        self._unmarked: set[int] = set()  # cells with a call that drops nothing
        self._in_cells: set[int] = set()
        self._in_steps: set[int] = set()
        for layer in model._flatten_layers():
            if hasattr(layer, "cell") and hasattr(layer, "go_backwards"):
                self._in_cells.update(map(id, layer._flatten_layers(include_self=False)))
            elif is_keras_3 and _kind(layer) == "TimeDistributed":  # we trace its steps as one batch
                self._in_steps.update(map(id, layer._flatten_layers()))

    def training(self) -> Training:
        mixed = (cell.layer for key, cell in self._cells.items() if key in self._unmarked)
        refused = dict.fromkeys(mixed, "has dropout in only some of its calls")
        return Training(self._marks, list(self._cells.values()), refused)

    def layer_at(self, node: str) -> str:
        """The innermost layer in a node's name. Keras 3 numbers each scope."""
        names = {layer.name for layer in self._model._flatten_layers() if id(layer) not in self._in_cells}
        for part in reversed(node.split("/")[:-1]):
            spellings = [part, re.sub(r"_\d+$", "", part)][:: -1 if self._is_keras_3 else 1]
            if found := [name for name in spellings if name in names]:
                return found[0]
        return self._model.name

    @contextmanager
    def watching(self) -> Iterator[None]:
        watched = []
        try:
            for layer in self._model._flatten_layers():
                if id(layer) not in self._in_cells and (handler := self._handler(layer)):
                    method = "_apply_scores" if _kind(layer) in keras_layers.ATTENTIONS else "call"
                    watched.append((layer, method, vars(layer).get(method)))
                    vars(layer)[method] = self._wrapped(layer, getattr(layer, method), handler)
            yield
        finally:
            for layer, method, own in watched:
                del vars(layer)[method]
                vars(layer).update({method: own} if own else {})

    def _handler(self, layer: Any) -> Callable[..., Any] | None:
        kind = _kind(layer)
        if kind in keras_layers.DROPOUTS:
            return self._dropout
        if kind in keras_layers.BATCH_NORMS and layer.trainable:
            return self._batch_norm
        if kind in keras_layers.ATTENTIONS and layer.dropout:
            return self._attention
        is_known = kind in _RECURRENT and all(_kind(cell) in keras_layers.CELLS for cell in _cells_of(layer))
        return self._recurrent if is_known and any(map(_may_train, _cells_of(layer))) else None

    def _wrapped(self, layer: Any, method: Any, handler: Callable[..., Any]) -> Callable[..., Any]:
        signature, modes = inspect.signature(method), self._modes[id(layer)]

        @tf.autograph.experimental.do_not_convert
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            given = dict(zip(signature.parameters, args, strict=False)) | kwargs
            mode = given.get("training")
            if not self.is_marking:
                modes.append(mode)
                return method(*args, **kwargs)
            # A caller may fix the mode, as for a frozen backbone or for Monte Carlo dropout.
            was_off = bool(modes) and not tf.is_tensor(before := modes.pop(0)) and not before
            if was_off and not tf.is_tensor(mode) and mode:
                try:
                    return handler(layer, given, partial(self._inferred, layer, method, given))
                except Unsupported:
                    pass  # it trains as Keras has it, and so shows up as a difference
            self._unmarked.update(map(id, layer._flatten_layers()))
            return method(*args, **kwargs)

        vars(wrapper)["__signature__"] = signature  # Keras looks for a `mask` and a `training` parameter
        return wrapper

    def _inferred(self, layer: Any, method: Any, given: dict[str, Any]) -> Any:
        """Keras 3 hands the last mode that any layer was given, such as our cell's, to all later layers."""
        context = vars(layer._get_call_context()) if self._is_keras_3 else {}
        before = dict(context)
        result = method(**given | {"training": False})
        context.update(before)
        return result

    def _marked(self, mark: Dropout | BatchNorm, y: Any, mask: Any = None) -> Any:
        copy = tf.identity_n([y] if mask is None else [y, mask], name="training")[0]
        copy.op._set_attr(MARK, tf.compat.v1.AttrValue(i=len(self._marks)))
        self._marks.append(mark)
        return copy

    def _dropout(self, layer: Any, given: dict[str, Any], infer: Callable[[], Any]) -> Any:
        mark, x = keras_layers.dropout(layer.name, _kind(layer), _options(layer)), given["inputs"]
        if not mark.rate:
            return infer()
        if not isinstance(x, tf.Tensor):
            raise Unsupported
        is_short = 0 < len(mark.noise_shape) < len(x.shape)
        if is_short and None in mark.noise_shape:  # Keras then reads sizes from the wrong end
            raise Unsupported
        if id(layer) in self._in_steps and (is_short or mark.noise_shape[:1] == (1,)):
            raise Unsupported
        return self._marked(mark, infer())

    def _batch_norm(self, layer: Any, given: dict[str, Any], infer: Callable[[], Any]) -> Any:
        is_fused, x = bool(getattr(layer, "fused", False)), given["inputs"]
        mark = keras_layers.batch_norm(layer.name, _options(layer), is_fused)
        mask = None if is_fused else given.get("mask")
        if id(layer) in self._in_steps:
            raise Unsupported
        if mask is not None:
            is_last = tf.nest.flatten(layer.axis)[0] in (-1, len(x.shape) - 1)
            if self._is_cut or not is_last or mask.dtype != tf.bool or len(mask.shape) != len(x.shape) - 1:
                raise Unsupported
        return self._marked(mark, infer(), mask)

    def _attention(self, layer: Any, given: dict[str, Any], infer: Callable[[], Any]) -> Any:
        weights = self._marked(Dropout(layer.name, keras_layers.rate(layer.dropout)), infer()[1])
        return tf.matmul(weights, given["value"]), weights

    def _recurrent(self, layer: Any, given: dict[str, Any], infer: Callable[[], Any]) -> Any:
        drops_ahead = getattr(layer, "_could_use_gpu_kernel", False)
        for cell in filter(_may_train, _cells_of(layer)):
            kernel = self._weight_names[id(cell.recurrent_kernel)]
            found = keras_layers.cell_dropout(layer.name, kernel, _options(cell), drops_ahead)
            earlier = self._cells.get(id(cell))
            self._cells[id(cell)] = found._replace(calls=earlier.calls + 1) if earlier else found
        return infer()
