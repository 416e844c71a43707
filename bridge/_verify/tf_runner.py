"""Runs graphs and SavedModels in a TensorFlow session, and Keras models as Keras calls them."""

import copy
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bridge._runtime.signature import Signature
from bridge._verify.runner import Arrays, Calls, CannotCheck, Inner, Runner
from bridge._verify.tf_safety import check_harmless
from bridge.frontends.request import Request
from bridge.frontends.tf import keras_models, sources, tables
from bridge.frontends.tf.checkpoints import Checkpoint
from bridge.frontends.tf.graph import Ref, reachable
from bridge.frontends.tf.model import Model
from bridge.frontends.tf.saved_models import choose_signature
from bridge.frontends.tf.tensorflow import quietly, tf

_SQUASHES = ("Softmax", "Sigmoid")


def opened(model: Any, request: Request) -> Any:
    """A Keras file as its model, so that it is loaded only once."""
    if not isinstance(model, Path | bytes):
        return model
    with quietly(), tf.device("CPU"):
        return found if keras_models.is_model(found := sources.open_file(model, request)) else model


def stand_in(model: Any) -> str | None:
    """What runs a model whose own runtime is not a Python library."""
    is_tfjs = isinstance(model, Path) and sources.is_tfjs(model)
    return "TensorFlow (not TensorFlow.js)" if is_tfjs else None


def as_source(model: Any, request: Request, signature: Signature) -> Runner:
    with quietly():
        if (
            isinstance(model, tf.Graph)
            and getattr(tf.compat.v1.get_default_session(), "graph", None) is model
        ):
            model = tf.compat.v1.get_default_session()
        graphs = (tf.Graph, tf.compat.v1.GraphDef, tf.compat.v1.Session, tf.compat.v1.InteractiveSession)
        if isinstance(model, (Path, bytes, *graphs)):
            return _Session(model, sources.load(model, request), signature)
        if request.inputs is not None or request.outputs is not None:
            raise CannotCheck("TensorFlow cannot run part of a Keras model or a function")
        return _Function(_concrete(model, request, signature))


class _Session(Runner):
    """Unlike `tf.saved_model.load`, a session runs only the nodes that it is asked for."""

    runtime = "TensorFlow"

    def __init__(self, source: Any, model: Model, signature: Signature) -> None:
        feeds = [(model.inputs or {}).get(port.name) or Ref.parse(port.name) for port in signature.inputs]
        fetches = [(model.outputs or {}).get(name) or Ref.parse(name) for name in signature.outputs]
        graph_def = _runnable(model, [*feeds, *fetches])
        with tf.Graph().as_default() as self._graph:
            tf.import_graph_def(graph_def, name="")
            self._restores, self._initial = self._restoration(source, model)
            fills = list(tables.initialisers(self._graph, model.nodes, model.assets))
        self._feeds, self._fetches = list(map(self._tensor, feeds)), list(map(self._tensor, fetches))
        self._reached = _reached([x.op for x in self._fetches], {x.name for x in self._feeds})
        check_harmless([op.node_def for op in (*self._reached, *_reached(self._restores))], graph_def.library)
        config = tf.compat.v1.ConfigProto(device_count={"GPU": 0}, allow_soft_placement=True)
        self._session = tf.compat.v1.Session(graph=self._graph, config=config)
        self._session.run(fills)

    def _restoration(self, source: Any, model: Model) -> tuple[list[Any], dict[Any, Any]]:
        """The ops that give the variables their first values, and what those ops are fed."""
        if not model.variables:
            return [], {}
        if model.saver is not None:
            self._checkpoint = Checkpoint(
                (source if source.is_dir() else source.parent) / "variables/variables"
            )
            restore = self._graph.get_operation_by_name(model.saver.restore_op_name)
            return [restore], {model.saver.filename_tensor_name: self._checkpoint.path}
        assignments = []
        for node in (node for node in self._graph.get_operations() if node.name in model.variables):
            target, value = node.outputs[0], model.variables[node.name].load().numpy()
            if target.dtype == tf.resource:
                assignments.append(tf.raw_ops.AssignVariableOp(resource=target, value=value))
            else:
                assignments.append(tf.raw_ops.Assign(ref=target, value=value).op)
        return assignments, {}

    def _tensor(self, ref: Ref) -> Any:
        return self._graph.get_operation_by_name(ref.node).outputs[ref.port]

    def sample_rates(self) -> Sequence[int]:
        rates = {op.inputs[1].name for op in self._reached if op.type == "Mfcc"}
        return [i for i, x in enumerate(self._feeds) if x.name in rates]

    def reset(self) -> None:
        self._session.run(self._restores, self._initial)

    def close(self) -> None:
        self._session.close()

    def __call__(self, inputs: Arrays) -> Arrays:
        return self._results(self._fetches, inputs)

    def _results(self, fetches: Sequence[Any], inputs: Arrays) -> Arrays:
        feeds = {x.name: value for x, value in zip(self._feeds, inputs, strict=True)}
        return [np.array(x) for x in self._session.run(fetches, feeds)]

    def inner_tensors(self, calls: Calls) -> Sequence[Inner]:
        tensors = _numeric(self._fetchable())
        self.run(calls[:-1])
        return _named(tensors, self._results(tensors, calls[-1]))

    def squashed(self, calls: Calls) -> Sequence[Mapping[str, np.ndarray]]:
        if not (operands := {op.name: op.inputs[0] for op in self._fetchable() if op.type in _SQUASHES}):
            return ()
        self.reset()
        fetches = [*operands.values(), *self._fetches]  # the outputs advance the state
        return [dict(zip(operands, self._results(fetches, inputs), strict=False)) for inputs in calls]

    def _fetchable(self) -> list[Any]:
        return _outside_control_flow(op for op in self._graph.get_operations() if op in self._reached)


class _Function(Runner):
    runtime = "TensorFlow"

    def __init__(self, function: Any) -> None:
        self._function = function
        self._first = [(variable, variable.numpy().copy()) for variable in function.variables]

    def reset(self) -> None:
        for variable, value in self._first:
            variable.assign(value)

    close = reset

    def __call__(self, inputs: Arrays) -> Arrays:
        with tf.device("CPU"):  # a GPU may multiply in TF32
            results = self._function._call_flat(
                list(map(tf.constant, inputs)), self._function.captured_inputs
            )
        return [np.array(x) for x in tf.nest.flatten(results) if x is not None]

    def inner_tensors(self, calls: Calls) -> Sequence[Inner]:
        tensors = _numeric(self._function.graph.get_operations())
        return _named(tensors, self._showing(tensors)(calls))

    def squashed(self, calls: Calls) -> Sequence[Mapping[str, np.ndarray]]:
        ops = self._function.graph.get_operations()
        if not (operands := {op.name: op.inputs[0] for op in ops if op.type in _SQUASHES}):
            return ()
        show = self._showing(list(operands.values()))
        return [dict(zip(operands, show(calls[: i + 1]), strict=True)) for i in range(len(calls))]

    def _showing(self, tensors: Sequence[Any]) -> Callable[[Calls], Arrays]:
        """A function that gives the values of `tensors` during the last of its calls."""
        function = self._function

        @tf.function(autograph=False)
        def inner(*inputs: Any) -> Any:
            given = [*inputs, *map(tf.identity, function.captured_inputs)]
            mapped = {x.name: value for x, value in zip(function.inputs, given, strict=True)}
            return tf.import_graph_def(function.graph.as_graph_def(), mapped, [x.name for x in tensors])

        def show(calls: Calls) -> Arrays:
            self.run(calls[:-1])
            with quietly(), tf.device("CPU"):
                return [x.numpy() for x in inner(*map(tf.constant, calls[-1]))]

        return show


def _runnable(model: Model, tensors: Sequence[Ref]) -> Any:
    """The graph on any device. What only trains it may need ops that TensorFlow no longer has."""
    graph_def = copy.deepcopy(model.graph_def)
    kept = model.nodes if model.saver else reachable(model.nodes, tensors)
    for i, node in reversed(list(enumerate(graph_def.node))):
        node.ClearField("device")
        node.attr.pop("_class", None)
        node.input[:] = [text for text in node.input if text[:1] != "^" or text[1:] in kept]
        if node.name not in kept:
            del graph_def.node[i]
    return graph_def


def _concrete(model: Any, request: Request, signature: Signature) -> Any:
    if keras_models.is_model(model) and request.signature is None:
        declared = getattr(model, "_inputs_struct", getattr(model, "_nested_inputs", None))
        structure = declared if tf.nest.is_nested(declared) else [0] * len(signature.inputs)
        lone = len(signature.inputs) == 1 and not tf.nest.is_nested(declared)

        def infer(*inputs: Any) -> Any:
            return model(inputs[0] if lone else tf.nest.pack_sequence_as(structure, inputs), training=False)

        specs = (
            tf.TensorSpec(port.dims, str(port.dtype).removeprefix("torch.")) for port in signature.inputs
        )
        return tf.function(infer).get_concrete_function(*specs)
    if isinstance(signatures := getattr(model, "signatures", None), Mapping):
        return signatures[choose_signature(signatures, request.signature)]
    if isinstance(model, tf.types.experimental.ConcreteFunction):
        return model
    return model.get_concrete_function() if model.input_signature else model._list_all_concrete_functions()[0]


def _reached(ops: Iterable[Any], fed: Collection[str] = ()) -> set[Any]:
    reached, pending = set(), list(ops)
    while pending:
        if (op := pending.pop()) not in reached:
            reached.add(op)
            pending += [*(x.op for x in op.inputs if x.name not in fed), *op.control_inputs]
    return reached


def _outside_control_flow(ops: Iterable[Any]) -> list[Any]:
    """A session cannot fetch from inside a TF1 loop or branch."""
    ops = list(ops)
    inside: set[Any] = set()
    pending = [op for op in ops if op.type in ("Enter", "Switch")]
    readers: dict[Any, list[Any]] = {}
    for op in ops:
        for before in (*(x.op for x in op.inputs), *op.control_inputs):
            readers.setdefault(before, []).append(op)
    while pending:
        if (op := pending.pop()) not in inside and op.type != "Exit":
            inside.add(op)
            pending += readers.get(op, ())
    return [op for op in ops if op not in inside]


def _numeric(ops: Iterable[Any]) -> list[Any]:
    """Each op's first output. Some leave the others unset when they are not training."""
    firsts = [op.outputs[0] for op in ops if op.inputs and op.outputs and op.type != "ReadVariableOp"]
    return [x for x in firsts if x.dtype.is_floating or x.dtype.is_integer]


def _named(tensors: Sequence[Any], values: Arrays) -> list[Inner]:
    return [Inner(x.name, x.op.name, np.asarray(value)) for x, value in zip(tensors, values, strict=True)]
