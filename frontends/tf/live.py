"""Reads the objects of a running TensorFlow: graphs, sessions, functions and loaded SavedModels."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from bridge._builder.graph.constants import from_numpy
from bridge._builder.programs.names import Namer
from bridge._errors import BridgeError
from bridge.frontends.request import Request
from bridge.frontends.tf import functions, gradient_functions, saved_training, tables
from bridge.frontends.tf.graph import Ref
from bridge.frontends.tf.model import Model
from bridge.frontends.tf.saved_models import choose_signature
from bridge.frontends.tf.tensorflow import tf
from bridge.frontends.tf.variables import Variable, kind_of


def load(source: Any, request: Request) -> Model:
    if isinstance(signatures := getattr(source, "signatures", None), Mapping):
        if (name := choose_signature(signatures, request.signature)) is None:
            raise BridgeError("it was saved without signatures; pass one of its functions instead")
        model = from_function(signatures[name], getattr(source, "trainable_variables", None))
        return replace(model, signature=name, training=saved_training.of_loaded(source))
    if request.signature is not None:
        raise BridgeError("only a SavedModel has signatures; choose tensors with inputs= and outputs=")
    if isinstance(source, tf.compat.v1.GraphDef):
        if not source.node:
            raise BridgeError("it is not a TensorFlow model: it holds no graph")
        return Model(source)
    if isinstance(source, tf.Graph):
        session = tf.compat.v1.get_default_session()
        return _from_session(session) if session and session.graph is source else _from_graph(source)
    if isinstance(source, tf.compat.v1.Session | tf.compat.v1.InteractiveSession):
        return _from_session(source)
    if isinstance(source, tf.types.experimental.ConcreteFunction):
        return from_function(source)
    if hasattr(source, "get_concrete_function"):
        return from_function(_traced(source, request))
    raise BridgeError(f"a {type(source).__name__} is not a model; pass a tf.function that calls it")


def _traced(function: Any, request: Request) -> Any:
    if function.input_signature is not None:
        return function.get_concrete_function()
    if len(traces := function._list_all_concrete_functions()) == 1:
        return traces[0]
    raise BridgeError(
        f"the tf.function has no input_signature and {len(traces)} traces; "
        "pass function.get_concrete_function(tf.TensorSpec(...)) instead"
    )


def _copied(read: Any) -> Tensor:
    return from_numpy(np.array(read()))


def _from_graph(graph: Any) -> Model:
    return Model(graph.as_graph_def(), find_gradient=gradient_functions.registered)


def _from_session(session: Any) -> Model:
    graph, keys = session.graph, tf.compat.v1.GraphKeys
    model = _from_graph(graph)
    trainable = {variable.op.name for variable in graph.get_collection(keys.TRAINABLE_VARIABLES)}
    for variable in (
        *graph.get_collection(keys.GLOBAL_VARIABLES),
        *graph.get_collection(keys.LOCAL_VARIABLES),
    ):
        name, read = variable.op.name, partial(_copied, partial(_initialised, session, variable))
        is_tensor = variable.op.type != "VarHandleOp"
        model.variables[name] = Variable(name, read, kind_of(name, name in trainable), is_tensor)
    return model


def _initialised(session: Any, variable: Any) -> Any:
    try:
        return session.run(variable)
    except tf.errors.OpError as error:
        raise BridgeError(f"variable {variable.op.name!r} has not been initialised in the session") from error


def from_function(function: Any, trainable: Sequence[Any] | None = None, names: Any = None) -> Model:
    """`trainable` overrides what the variables say of themselves. `names` is by id of the handle."""
    graph, count = function.graph, len(function.inputs) - len(function.captured_inputs)
    model = _from_graph(graph)
    model.targets = [node.name for node in graph.control_outputs]
    model.inputs = named(_argument_names(function, count), function.inputs[:count])
    names_of_results = _result_names(function)
    model.outputs = named(names_of_results, function.outputs[: len(names_of_results)])
    variables = {id(variable.handle): variable for variable in function.variables}
    trained = {
        id(variable.handle) for variable in (function.trainable_variables if trainable is None else trainable)
    }
    constants, resources = {}, {}
    for outer, inner in zip(function.captured_inputs, function.inputs[count:], strict=True):
        if (variable := variables.get(id(outer))) is not None:
            name = (names or {}).get(id(outer)) or variable.name.removesuffix(":0")
            kind = kind_of(name, id(outer) in trained)
            model.variables[inner.op.name] = Variable(name, partial(_copied, variable.numpy), kind)
        elif outer.dtype not in (tf.resource, tf.variant):
            constants[inner.op.name] = outer
        elif outer.dtype == tf.resource:
            resources[inner.op.name] = outer
    for node in (node for node in model.graph_def.node if node.name in constants):
        node.op = "Const"  # as TensorFlow itself does with the small ones
        node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(constants[node.name].numpy()))
    if resources:
        _freeze_tables(model.graph_def, resources)
    return model


def _freeze_tables(graph_def: Any, handles: dict[str, Any]) -> None:
    """Each captured table becomes a node and its initialiser, as in a frozen graph."""
    nodes = functions.nodes_of(graph_def, None)
    for table in [node for node in graph_def.node if node.name in handles]:
        finds = [node for node in tables.uses(nodes, Ref(table.name)) if node.op == "LookupTableFindV2"]
        if not finds:
            continue
        table.op, table.attr["key_dtype"].type = "HashTableV2", finds[0].attr("Tin")
        table.attr["value_dtype"].type = finds[0].attr("Tout")
        try:
            with tf.init_scope(), tf.device("CPU"):
                parts = tf.raw_ops.LookupTableExportV2(
                    table_handle=handles[table.name],
                    Tkeys=finds[0].attr("Tin"),
                    Tvalues=finds[0].attr("Tout"),
                )
        except tf.errors.OpError:  # it was never filled, which is a problem only if the cut needs it
            continue
        fill = graph_def.node.add(name=f"{table.name}/fill", op="LookupTableImportV2", input=[table.name])
        for name, part in zip(("keys", "values"), parts, strict=True):
            fill.input.append(f"{table.name}/{name}")
            constant = graph_def.node.add(name=fill.input[-1], op="Const")
            constant.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(part.numpy(), part.dtype))


def named(names: Sequence[str], tensors: Sequence[Any]) -> dict[str, Ref]:
    namer = Namer()
    return {namer.unique(name): Ref.parse(x.name) for name, x in zip(names, tensors, strict=True)}


def _argument_names(function: Any, count: int) -> list[str]:
    positional, keywords = function.structured_input_signature or ((), {})
    if (
        not positional
        and len(keywords) == count
        and all(isinstance(x, tf.TensorSpec) for x in keywords.values())
    ):
        return sorted(keywords)  # a signature's keys
    specs = [x for x in tf.nest.flatten((positional, keywords)) if isinstance(x, tf.TensorSpec)]
    names = [spec.name for spec in specs] if len(specs) == count else [None] * count
    return [name or x.op.name for name, x in zip(names, function.inputs, strict=False)]


def _result_names(function: Any) -> list[str]:
    """Once a function has been differentiated, its graph has more outputs than these."""
    results = function.structured_outputs
    count = sum(x is not None for x in tf.nest.flatten(results, expand_composites=True))
    if isinstance(results, Mapping) and len(results) == len(tf.nest.flatten(results)) == count:
        return list(map(str, sorted(results)))
    return [f"output_{i}" for i in range(count or len(function.outputs))]
