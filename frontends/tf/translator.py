"""Walks TensorFlow graphs and hands each node to its op."""

import inspect
import warnings
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import is_dataclass
from typing import Any

from bridge._builder import Dim, Value
from bridge._builder.graph import scope
from bridge._builder.operations import control
from bridge._errors import Invalid, Unsupported
from bridge.frontends.registry import Op
from bridge.frontends.request import CannotConvert, Problems
from bridge.frontends.tf import custom_gradients, protos
from bridge.frontends.tf.constants import Constants
from bridge.frontends.tf.graph import BRANCHES, CHECKS, WHILES, Graph, Node, Ref
from bridge.frontends.tf.lists import TensorList
from bridge.frontends.tf.marks import Training
from bridge.frontends.tf.ops import op, variants
from bridge.frontends.tf.tensorflow import tf
from bridge.frontends.tf.variables import Store, Variable

# These choose among kernels or checks, and leave the result as it is.
_HINTS = {"use_cudnn_on_gpu", "use_locking", "validate_indices", "validate_shape", "grad_a", "grad_b"}
_HINTS |= {"grad_x", "grad_y", "message", "seed", "seed2", "clear_after_read", "tensor_array_name"}
_HINTS |= {"identical_element_shapes", "a_is_sparse", "b_is_sparse"}
_UNMADE = "nothing makes this tensor, and it is not among the inputs"


class Abandoned(Exception):
    """A graph could not be converted, and its problems have been noted."""


class Translator:
    def __init__(self, store: Store, constants: Constants, training: Training | None = None) -> None:
        self.store, self.constants, self.problems = store, constants, Problems()
        self._training, self._branch_depth = training or Training(), 0
        self.outermost: Graph | None = None  # its results may have a rank that is decided at run time
        self._forks = 0

    def aside(self) -> "Translator":
        """For what no output needs. Its problems are its own, and its constants stay out of `state_dict`."""
        return Translator(self.store, Constants(frozen=False, stored=False))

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
        values = Translator(self.store, self.constants).values(graph, arguments, [0], checked=False)
        del effects[count:]
        return values.get(graph.results[0])

    def values(
        self, graph: Graph, arguments: Sequence[Any], wanted: Collection[int], checked: bool = True
    ) -> dict[Ref, Any]:
        """Each tensor on the way to the wanted results: None if it could not be converted."""
        self.constants.enter(graph)
        return self._steps(graph, wanted, checked, 0, dict(zip(graph.params, arguments, strict=True)))

    def _steps(
        self, graph: Graph, wanted: Collection[int], checked: bool, first: int, values: dict[Ref, Any]
    ) -> dict[Ref, Any]:
        needed, aside = {step[0]: step for step in graph.plan(wanted, checked=False).steps}, self.aside()
        for i, (node, used, ports) in enumerate(graph.plan(wanted, checked).steps[first:], first):
            may_fork = graph is self.outermost and node in needed and self._forks < control.MOST_FORKS
            if may_fork and (size := _undecided_size(node, values)) is not None:
                with scope.labelled(node.name):
                    values |= zip(graph.results, self._forked(graph, i, values, size), strict=False)
                break
            if node in needed and (node.writes or ports == needed[node][2]):
                values |= self._step(node, used, ports, values)
            elif node in needed:
                values |= self._step(*needed[node], values)
                values = aside._step(node, used, ports, values) | values
            else:  # a check that is sure to fail is a problem, and one that cannot be converted is not
                is_ready = node.op in CHECKS and all(values.get(ref) is not None for ref in node.inputs[:1])
                values |= (self if is_ready else aside)._step(node, used, ports, values)
        _warn_of_lost_checks(aside.problems)
        return values

    def _forked(self, graph: Graph, first: int, values: dict[Ref, Any], size: Dim) -> Sequence[Value]:
        """The results, from the remaining steps in one branch where `size` is 1 and one where it is not."""
        failures: list[Problems] = []

        def rest() -> Sequence[Value]:
            inner = Translator(self.store, self.constants, self._training)
            inner.outermost, inner._forks = graph, self._forks + 1
            with self.store.restored(), suppress(Abandoned):
                found = inner._steps(graph, range(len(graph.results)), True, first, dict(values))
                results: list[Any] = [found.get(ref) for ref in graph.results]
                results = [self.store.read(x) if isinstance(x, Variable) else x for x in results]
                if all(isinstance(x, Value) for x in results) and not inner.problems.nodes:
                    return [*results, *self.store.values()]
            failures.append(inner.problems)
            raise Invalid(_causes(inner.problems).strip())

        try:
            tensors = control.for_both(size, rest)
        except Invalid:
            self.problems.nodes |= failures[0].nodes
            raise Abandoned from None
        self.store.replace(tensors[len(graph.results) :])
        return tensors

    def _step(
        self, node: Node, used: Collection[int], ports: Collection[int], values: dict[Ref, Any]
    ) -> dict[Ref, Any]:
        inputs = [None] * len(node.inputs)
        for i in used:
            self._check_made(node.inputs[i], values, node.op)
            inputs[i] = values.get(node.inputs[i])
        blocked = any(inputs[i] is None for i in used)
        if blocked:
            self._check_bodies(node, used, ports)
        attributes = self._check(node)
        results = () if blocked or attributes is None else self._guarded(node, inputs, attributes, ports)
        return {Ref(node.name, port): results[port] if results else None for port in ports}

    def as_carried(self, x: Any) -> Value | TensorList:
        """`x`, as it comes out of a branch or goes round a loop."""
        if isinstance(x, Variable) and not x.is_tensor:
            raise Unsupported("it chooses among variables at run time")
        return self.store.read(x) if isinstance(x, Variable) else x

    def _check_made(self, ref: Ref, values: dict[Ref, Any], reader: str) -> None:
        if ref not in values:
            self.problems.add(reader, _UNMADE, str(ref))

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
        function: Any = _op_of(node)
        context = {"node": node, "ports": ports, "translator": self, "store": self.store}
        results = function(self._adapted(function, inputs), attributes, **context)
        for port in ports:
            if port >= len(results) or results[port] is None:
                raise Unsupported(f"its output {port} is not supported")
        if node.gradient:
            results = custom_gradients.applied(node, inputs, results, ports, self.aside())
        return self._training.applied(node, results)

    def _adapted(self, function: Op, inputs: list[Any]) -> list[Any]:
        """Reads the TF1 variables among the inputs, and keeps handles and tensors from being confused."""
        slots = [p for p in function.signature.parameters.values() if p.kind < inspect.Parameter.KEYWORD_ONLY]
        adapted = []
        for i, x in enumerate(inputs if slots else ()):
            wanted = slots[min(i, len(slots) - 1)].annotation
            if wanted is not Any and x is not None:
                wanted = wanted if is_dataclass(wanted) else Value  # a variable, a list or a table
                if wanted is Value and isinstance(x, Variable) and x.is_tensor:
                    x = self.store.read(x)
                if not isinstance(x, wanted):
                    raise Unsupported(f"its input {i} is a {type(x).__name__}, which is not supported there")
            adapted.append(x)
        return adapted

    def _check(self, node: Node) -> dict[str, Any] | None:
        """The attributes for the node's op, unless something is wrong with it whatever its inputs."""
        if (function := _op_of(node)) is None:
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
            for step in body.plan((i for i in results if i < len(body.results)), checked=False).steps:
                self._check(step[0])
                self._check_bodies(*step)


def _op_of(node: Node) -> Op | None:
    own = op.get(node.op, variants.DOMAIN)
    return own if own and tf.variant in (node.attr("T"), node.attr("element_dtype")) else op.get(node.op)


def _warn_of_lost_checks(problems: Problems) -> None:
    """A check on an input that the module does not take has nothing to stop."""
    for name, cause in list(problems.nodes):
        if name.startswith("Placeholder") or cause == _UNMADE:
            del problems.nodes[name, cause]
    if problems.nodes:
        message = f"the module lacks the source's checks that need these nodes:\n{_causes(problems)}"
        warnings.warn(message, stacklevel=2)


def _causes(problems: Problems) -> str:
    return str(CannotConvert(problems)).partition("\n")[2]


def _undecided_size(node: Node, values: dict[Ref, Any]) -> Dim | None:
    """The size that a Squeeze without axes may or may not drop."""
    is_bare = node.op == "Squeeze" and node.inputs and not node.attr("squeeze_dims")
    return control.undecided(x) if is_bare and isinstance(x := values.get(node.inputs[0]), Value) else None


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
