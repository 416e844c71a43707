"""The `tf.Module` that an export returns."""

import inspect
import keyword
import re
from collections import ChainMap
from collections.abc import Callable, Sequence
from typing import Any

from bridge._builder import Constant
from bridge._builder.operations.variables import variable
from bridge._builder.programs.names import Namer
from bridge._builder.programs.program import Program, State
from bridge._errors import BridgeError, Unsupported
from bridge._exporters.tensorflow.tensors import Tensor, array_of, dtype_of, ints, static, tf
from bridge._exporters.tensorflow.writer import Writer, legalised


class Model(tf.Module):
    """Called as its torch module is. `weights` holds its variables by name."""

    # tf.Module computes these, and a loaded SavedModel has only what was stored.
    variables: Any = None
    trainable_variables: Any = None

    def __init__(self, program: Program) -> None:
        super().__init__("model")
        graph = _Graph(legalised(program))
        self.__call__ = graph.call  # type: ignore[method-assign]
        self.reset_state = tf.function(graph.reset, input_signature=[], autograph=False)
        self.weights = dict(graph.weights.values())
        self.variables = [*self.weights.values(), *graph.state]
        self.trainable_variables = [x for x in self.variables if x.trainable]
        self._graph = graph

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        graph = self._graph
        return graph.call(*args, **{graph.arguments.get(key, key): x for key, x in named.items()})


class _Graph:
    def __init__(self, program: Program) -> None:
        self.program, explicit = program, () if program.keeps_state else program.state
        inputs = [*(port.name for port in program.signature.inputs), *(slot.name for slot in explicit)]
        self.arguments = dict(zip(inputs, _identifiers(inputs), strict=True))
        self.outputs = [*program.signature.outputs, *(f"{slot.name}_next" for slot in explicit)]
        self.weights: dict[Any, tuple[str, Any]] = {}
        self._names = Namer(node.args[1] for node in program.body.walk() if node.op is variable)
        self._kept = program.state if program.keeps_state else ()
        self.state = [_variable(_fresh(slot), slot.name, False, static(slot.shape)) for slot in self._kept]
        self.call = self.function(self._run)

    def function(self, run: Callable[..., Any]) -> Any:
        """`run`, traced as a function of the inputs."""

        def function(*inputs: Tensor) -> Any:
            return run(*inputs)

        names, kind = self.arguments.values(), inspect.Parameter.POSITIONAL_OR_KEYWORD
        function.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in names])  # type: ignore[attr-defined]
        try:
            pairs = zip(self.program.body.params, names, strict=False)
            specs = [tf.TensorSpec(static(x.dims), dtype_of(x.dtype), name) for x, name in pairs]
        except Unsupported as error:
            raise BridgeError(f"cannot write the inputs: {error}") from error
        traced = tf.function(function, input_signature=specs, autograph=False)
        traced.get_concrete_function()
        return traced

    def _run(self, *inputs: Tensor) -> Any:
        writer, body, count = Writer(self._stored, ChainMap()), self.program.body, len(self.outputs)
        writer.written.update(zip(body.params, inputs, strict=False))
        pairs = zip(self._kept, self.state, strict=True)
        results = writer.run(
            body, [*inputs, *(_read(slot, x, writer.tensors(slot.shape)) for slot, x in pairs)]
        )
        for x, following in zip(self.state, results[count:], strict=True):
            x.assign(following, read_value=False)
        return results[0] if count == 1 else tuple(results[:count])

    def _stored(self, initial: Constant, name: str, trainable: bool) -> Any:
        if (key := name or initial) not in self.weights:
            name = name or self._names.unique(initial.name or "weight")
            self.weights[key] = name, _variable(array_of(initial.tensor), name, trainable)
        return self.weights[key][1]

    def reset(self) -> None:
        for slot, x in zip(self._kept, self.state, strict=True):
            x.assign(_fresh(slot), read_value=False)


def _identifiers(names: Sequence[str]) -> list[str]:
    """Spelled as TensorFlow respells a keyword argument. Its graphs take names that differ in case as one."""
    namer, identifiers = Namer(["self"]), []
    for name in names:
        text = re.sub(r"[^A-Za-z0-9]", "_", name)
        text = text if text[:1].isalpha() and not keyword.iskeyword(text) else f"arg_{text}"
        identifiers.append(text + namer.unique(text.lower())[len(text) :])
    return identifiers


def _variable(initial: Any, name: str, trainable: bool, shape: Any = None) -> Any:
    with tf.init_scope():
        name = re.sub(r"[^A-Za-z0-9_./-]", "_", name).lstrip("_/-") or "weight"
        return tf.Variable(initial, trainable, name=name, shape=shape)


def _fresh(slot: State) -> Any:
    """State of a dynamic size starts empty, and the first call sizes it."""
    return array_of(slot.start()[tuple(slice(None if isinstance(dim, int) else 0) for dim in slot.shape)])


def _read(slot: State, x: Any, shape: Sequence[Any]) -> Tensor:
    if x.shape.is_fully_defined():
        return x.value()
    value, message = (
        x.value(),
        f"state {slot.name!r} has another shape: call reset_state() before changing it",
    )
    fresh, shape = tf.equal(tf.size(value), 0), ints(shape)
    fits = fresh | tf.reduce_all(tf.equal(tf.shape(value, tf.int64), shape))
    with tf.control_dependencies([tf.raw_ops.Assert(condition=fits, data=[message])]):
        value = tf.cond(fresh, lambda: tf.broadcast_to(array_of(slot.start()), shape), lambda: value)
    return tf.ensure_shape(value, x.shape)
