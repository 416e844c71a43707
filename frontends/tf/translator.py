"""Walks TensorFlow graphs and hands each node to its op."""

import inspect
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from bridge._builder import Value
from bridge._builder.graph import scope
from bridge._errors import Invalid, Unsupported
from bridge.frontends.registry import Op
from bridge.frontends.request import Problems
from bridge.frontends.tf import protos
from bridge.frontends.tf.constants import Constants
from bridge.frontends.tf.graph import BRANCHES, WHILES, Graph, Node, Ref
from bridge.frontends.tf.lists import TensorList
from bridge.frontends.tf.marks import Training
from bridge.frontends.tf.ops import op
from bridge.frontends.tf.variables import Store, Variable

# These choose among kernels or checks, and leave the result as it is.
_HINTS = {"use_cudnn_on_gpu", "use_locking", "validate_indices", "validate_shape", "grad_a", "grad_b"}
_HINTS |= {"grad_x", "grad_y", "message", "seed", "seed2", "clear_after_read", "tensor_array_name"}
_HINTS |= {"identical_element_shapes", "a_is_sparse", "b_is_sparse", "bad_indices_policy"}


class Abandoned(Exception):
    """A graph could not be converted, and its problems have been noted."""


class Translator:
    def __init__(self, store: Store, constants: Constants, training: Training | None = None) -> None:
        self.store, self.constants, self.problems = store, constants, Problems()
        self._training, self._branch_depth = training or Training(), 0

    def run(self, graph: Graph, arguments: Sequence[Any], wanted: Iterable[int]) -> list[Any]:
        """The graph's results, with None for those that are not wanted."""
        wanted = set(wanted)
        values = self.values(graph, arguments, wanted)
        results = [values.get(ref) if i in wanted else None for i, ref in enumerate(graph.results)]
        for i in wanted:
            self._check_made(graph.results[i], values, "output")
        if any(results[i] is None for i in wanted):
            raise Abandoned
        return results

    def try_run(self, graph: Graph, arguments: Sequence[Any]) -> Any:
        """The first result or None, leaving no trace in the problems or the assertions."""
        effects = scope.current.get().effects
        count = len(effects)
        values = Translator(self.store, self.constants).values(graph, arguments, [0])
        del effects[count:]
        return values.get(graph.results[0])

    def values(self, graph: Graph, arguments: Sequence[Any], wanted: Iterable[int]) -> dict[Ref, Any]:
        """Each tensor on the way to the wanted results: None if it could not be converted."""
        values = dict(zip(graph.params, arguments, strict=True))
        self.constants.enter(graph)
        for node, used, ports in graph.plan(wanted).steps:
            for i in used:
                self._check_made(node.inputs[i], values, node.op)
            inputs = [None] * len(node.inputs)
            for i in used:
                inputs[i] = values.get(node.inputs[i])
            blocked = any(inputs[i] is None for i in used)
            if blocked:
                self._check_bodies(node, used, ports)
            attributes = self._check(node)
            results = () if blocked or attributes is None else self._guarded(node, inputs, attributes, ports)
            values.update((Ref(node.name, port), results[port] if results else None) for port in ports)
        return values

    def as_carried(self, x: Any) -> Value | TensorList:
        """`x`, as it comes out of a branch or goes round a loop."""
        if isinstance(x, Variable) and not x.is_tensor:
            raise Unsupported("it chooses among variables at run time")
        return self.store.read(x) if isinstance(x, Variable) else x

    def _check_made(self, ref: Ref, values: dict[Ref, Any], reader: str) -> None:
        if ref not in values:
            self.problems.add(reader, "nothing makes this tensor, and it is not among the inputs", str(ref))

    def _guarded(
        self, node: Node, inputs: list[Any], attributes: dict[str, Any], ports: Collection[int]
    ) -> Any:
        is_branch = node.op in BRANCHES
        self._branch_depth += is_branch
        try:
            with scope.labelled(node.name):
                return self._node(node, inputs, attributes, ports)
        except Unsupported as error:
            if isinstance(error, Invalid) and self._branch_depth > is_branch:  # the If rules this branch out
                raise Invalid(f"{node.op} at {node.name!r}: {error}") from error
            self.problems.add(node.op, str(error), node.name)
        except Abandoned:
            pass
        finally:
            self._branch_depth -= is_branch
        return ()

    def _node(self, node: Node, inputs: list[Any], attributes: dict[str, Any], ports: Collection[int]) -> Any:
        function: Any = op.get(node.op)
        context = {"node": node, "ports": ports, "translator": self, "store": self.store}
        results = function(self._adapted(function, inputs), attributes, **context)
        for port in ports:
            if port >= len(results) or results[port] is None:
                raise Unsupported(f"its output {port} is not supported")
        return self._training.applied(node, results)

    def _adapted(self, function: Op, inputs: list[Any]) -> list[Any]:
        """Reads the TF1 variables among the inputs, and keeps handles and tensors from being confused."""
        slots = [p for p in function.signature.parameters.values() if p.kind < inspect.Parameter.KEYWORD_ONLY]
        adapted = []
        for i, x in enumerate(inputs if slots else ()):
            wanted = slots[min(i, len(slots) - 1)].annotation
            if wanted is not Any and x is not None:
                wanted = wanted if wanted in (Variable, TensorList) else Value
                if wanted is Value and isinstance(x, Variable) and x.is_tensor:
                    x = self.store.read(x)
                if not isinstance(x, wanted):
                    raise Unsupported(f"its input {i} is a {type(x).__name__}, which is not supported there")
            adapted.append(x)
        return adapted

    def _check(self, node: Node) -> dict[str, Any] | None:
        """The attributes for the node's op, unless something is wrong with it whatever its inputs."""
        if (function := op.get(node.op)) is None:
            self.problems.add(node.op, "the op is not supported", node.name)
            return None
        attributes = _attributes(node, function)
        causes = function.check(attributes)
        for cause in causes:
            self.problems.add(node.op, cause, node.name)
        return None if causes else attributes

    def _check_bodies(self, node: Node, used: Collection[int], ports: Collection[int]) -> None:
        """Bodies that cannot be translated for want of an input still have their problems listed."""
        wanted = [[0], used] if node.op in WHILES else [ports] * len(node.bodies)
        for body, results in zip(node.bodies, wanted, strict=True):
            for step in body.plan(i for i in results if i < len(body.results)).steps:
                self._check(step[0])
                self._check_bodies(*step)


def _attributes(node: Node, function: Op) -> dict[str, Any]:
    """Those that the op takes, and any other that could change its meaning."""
    parameters, defaults = function.signature.parameters, protos.defaults(node.op)
    if "_node" in parameters and not any(
        p.kind is p.KEYWORD_ONLY and p.name[0] != "_" for p in parameters.values()
    ):
        return {}  # it reads them itself
    attributes = {name: value for name, value in defaults.items() if name in parameters}
    for name, message in node.attrs.items():
        value = None if name.startswith("_") else protos.attribute(message)
        idle = name in _HINTS or name in protos.inferred(node.op) or defaults.get(name, message) == value
        if not name.startswith("_") and (name in parameters or not idle):
            attributes[name] = value
    return attributes
