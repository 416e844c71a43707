"""Translates a While.

TensorFlow carries everything through a loop. Here each value gets the lightest role that it can have:
an invariant is captured, a counter is computed from the step, and a list that is only appended to is
stacked. A loop that compares counters with fixed bounds becomes a scan.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import reduce
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from bridge._builder import Dim, Node, T, Value, vocabulary
from bridge._builder.graph import scope
from bridge._builder.graph.constants import literal, number_in
from bridge._builder.graph.nodes import Type
from bridge._builder.graph.sizes import ceil_div, largest, smallest
from bridge._builder.operations import control
from bridge._builder.operations.tensors import as_value, cast, require, to_sizes
from bridge._errors import Unsupported
from bridge.frontends.tf import graph as graphs
from bridge.frontends.tf import protos
from bridge.frontends.tf.graph import Graph, Ref, origin
from bridge.frontends.tf.lists import RaggedList, TensorList
from bridge.frontends.tf.scans import scan_steps

if TYPE_CHECKING:
    from bridge.frontends.tf.translator import Translator

_LISTS = (TensorList, RaggedList)
# The positions of the list, the index and the element among the op's inputs.
_LIST_WRITES = {
    "TensorListSetItem": (0, 1, 2),
    "TensorArrayWriteV3": (3, 1, 2),
    "TensorListPushBack": (0, None, 1),
}
# For `counter op bound`: the sign of the stride that it limits, and whether the bound itself is reached.
_LIMITS = {torch.lt: (1, 0), torch.le: (1, 1), torch.gt: (-1, 0), torch.ge: (-1, 1)}


class _Counter(NamedTuple):
    start: Dim
    stride: int
    dtype: torch.dtype

    def at(self, step: Value) -> Value:
        return cast(step * self.stride if self.start == 0 else step * self.stride + self.start, self.dtype)


class _Append(NamedTuple):
    element: Ref
    start: Dim
    stride: int  # 1, -1, or 0 if every step writes the same position


def as_condition(x: Any) -> Value:
    if not isinstance(x, Value) or x.static_numel not in (1, None):
        raise Unsupported("its condition is not a single value")
    return cast(T.reshape(x, []), torch.bool)


class Loop:
    def __init__(
        self, translator: "Translator", node: graphs.Node, initial: Sequence[Any], ports: Collection[int]
    ) -> None:
        """`initial` has None for each value that nothing needs. `ports` are the results in use."""
        self.translator, self.store, self.writes = translator, translator.store, node.writes
        (self.condition, self.body), self.initial = node.bodies, list(initial)
        changing = [i for i, x in enumerate(initial) if x is not None and not self._is_invariant(i)]
        for i in changing:
            self.initial[i] = translator.as_carried(initial[i])
        self.counters = {i: counter for i in changing if (counter := self._counter(i))}
        self.appends = self._appends(changing)
        self.body = self._yielding(self.appends)
        self.carried = [i for i in changing if i not in self.appends]
        is_read = any(i in ports and i not in self.counters for i in changing)
        self.done = [literal(True)] * (node.checks and not is_read)  # or the loop would be dropped

    def results(self) -> list[Any]:
        self._shape_lists()
        if (steps := self._count()) is None:
            results = self._conditional()
            last, state = self._unpacked(results)
        else:
            self.carried = [i for i in self.carried if i not in self.counters]
            results = scan_steps(self._counted_step, steps, self._first())
            last, state = self._unpacked(results)
            for i, counter in self.counters.items():
                last[i] = counter.at(as_value(steps, torch.int64))
        self.store.replace(state)
        if self.done:
            require(results[len(self._first()) - 1], "the loop has run")
        for (i, append), rows in zip(self.appends.items(), results[len(self._first()) :], strict=True):
            last[i] = _written(self.initial[i], append, rows)
        return last

    def _origin(self, ref: Ref) -> Ref:
        return origin(self.body.nodes, ref)

    def _is_invariant(self, i: int) -> bool:
        return self._origin(self.body.results[i]) == self.body.params[i]

    def _integer(self, ref: Ref) -> int | None:
        """The whole number that a tensor of the body is in every step."""
        ref, number = self._origin(ref), None
        if ref in self.body.params:
            x = self.initial[i := self.body.params.index(ref)]
            number = number_in(x) if self._is_invariant(i) and getattr(x, "dims", None) == () else None
        elif (node := self.body.nodes.get(ref.node)) and node.op == "Const":
            number = protos.integers(node.attr("value"))
        return number if type(number) is int else None

    def _counter(self, i: int) -> _Counter | None:
        first, node = self.initial[i], self.body.nodes.get(self._origin(self.body.results[i]).node)
        if not node or node.op not in ("Add", "AddV2", "Sub") or len(node.inputs) != 2:
            return None
        for own, other in [node.inputs, node.inputs[::-1]][: 1 if node.op == "Sub" else 2]:
            is_scalar = isinstance(first, Value) and first.dims == ()
            if is_scalar and self._origin(own) == self.body.params[i] and (stride := self._integer(other)):
                return _Counter(to_sizes(first)[0], -stride if node.op == "Sub" else stride, first.dtype)
        return None

    def _appends(self, changing: Sequence[int]) -> dict[int, _Append]:
        appends = {i: append for i in changing if (append := self._append(i))}
        read = self._yielding(appends).plan(changing).params | self.condition.plan([0]).params
        return {i: append for i, append in appends.items() if i not in read}

    def _append(self, i: int) -> _Append | None:
        node = self.body.nodes.get(self._origin(self.body.results[i]).node)
        if not isinstance(self.initial[i], TensorList) or not node or node.op not in _LIST_WRITES:
            return None
        target, index, element = (
            None if at is None or at >= len(node.inputs) else self._origin(node.inputs[at])
            for at in _LIST_WRITES[node.op]
        )
        if target != self.body.params[i] or element is None:
            return None
        if index is None:
            return _Append(element, self.initial[i].length, 1)
        if self._integer(index) == 0 and self.initial[i].length == 1 and self.initial[i].rows is None:
            return _Append(element, 0, 0)
        for j, counter in self.counters.items():
            if index == self.body.params[j] and abs(counter.stride) == 1:
                return _Append(element, counter.start, counter.stride)
        return None

    def _yielding(self, appends: dict[int, _Append]) -> Graph:
        """The body, returning each appended element in place of its list."""
        results = [appends[i].element if i in appends else ref for i, ref in enumerate(self.body.results)]
        return replace(self.body, results=results) if appends else self.body

    def _shape_lists(self) -> None:
        """A carried list must be a tensor from the start, so one step is tried to see what it will hold."""
        lists = [i for i in self.carried if isinstance(self.initial[i], _LISTS)]
        if not (shapeless := [i for i in lists if not self.initial[i].has_shape]):
            return
        with scope.nested_scope() as inner, self.store.restored():
            arguments = [
                Value(x.type) if i in self.carried and isinstance(x, Value) else x
                for i, x in enumerate(self.initial)
            ]
            following = self.translator.run(self.body, arguments, shapeless)
        for i in shapeless:
            self.initial[i] = self.initial[i].shaped_like(following[i], inner)

    def _packed(self, values: Sequence[Any]) -> list[Value]:
        carried = [self.translator.as_carried(values[i]) for i in self.carried]
        tensors = [part for x in carried for part in (x.parts if isinstance(x, _LISTS) else [x])]
        return [*tensors, *(self.store.values() if self.writes else ()), *self.done]

    def _first(self) -> list[Value]:
        return self._packed(self.initial)

    def _unpacked(self, tensors: Sequence[Value]) -> tuple[list[Any], Sequence[Value]]:
        """Every value of the loop, and the state."""
        values, rest = list(self.initial), iter(tensors)
        for i in self.carried:
            x = values[i]
            values[i] = x.holding(*islice(rest, len(x.parts))) if isinstance(x, _LISTS) else next(rest)
        return values, list(islice(rest, len(self.store.state) * self.writes))

    def _step(self, values: Sequence[Any]) -> tuple[list[Any], list[Value]]:
        """The next values, and the elements to stack."""
        following = self.translator.run(self.body, values, [*self.carried, *self.appends])
        elements: list[Any] = [self.translator.as_carried(following[i]) for i in self.appends]
        if not all(isinstance(x, Value) for x in elements):
            raise Unsupported("it fills a list with lists")
        return [following[i] if i in self.carried else x for i, x in enumerate(values)], elements

    def _counted_step(self, *tensors: Value) -> Sequence[Value]:
        values, state = self._unpacked(tensors)
        for i, counter in self.counters.items():
            values[i] = counter.at(tensors[-1])
        with self.store.restored(state):
            following, elements = self._step(values)
            return [*self._packed(following), *elements]

    def _holds(self, values: Sequence[Any]) -> Value:
        (holds,) = self.translator.run(self.condition, values, [0])
        return as_condition(self.translator.as_carried(holds))

    def _conditional(self) -> Sequence[Value]:
        def step(*tensors: Value) -> Sequence[Value]:
            values, state = self._unpacked(tensors)
            with self.store.restored(state):
                following, elements = self._step(values)
                return [self._holds(following), *self._packed(following), *elements]

        return control.loop(step, self._holds(self.initial), self._first())

    def _count(self) -> Dim | None:
        """The number of steps, if the condition only compares counters with what the loop leaves alone."""
        if not self.counters or self.condition.writes or self.condition.checks:
            return None
        unknown = [Value(Type(x.dtype, x.dims and [None] * x.ndim)) for x in self._first()]
        values, state = self._unpacked(unknown)
        with self.store.restored(state):
            holds = self.translator.try_run(self.condition, values)
        counters = {values[i]: counter for i, counter in self.counters.items()}
        terms, counts = [holds], []
        while terms:
            term = terms.pop()
            if isinstance(term, Value) and term.op is torch.logical_and:
                terms += term.args
            elif not (term is not None and control.is_true(term)):
                counts.append(_steps_while(term, counters, unknown))
        return largest(reduce(smallest, counts), 0) if counts and None not in counts else None  # type: ignore[arg-type]


def _steps_while(term: Any, counters: dict[Value, _Counter], unknown: Sequence[Value]) -> Dim | None:
    if getattr(term, "op", None) not in _LIMITS or term.dims != ():
        return None
    (sign, inclusive), (x, bound) = _LIMITS[term.op], term.args
    if x not in counters:
        sign, x, bound = -sign, bound, x
    if x not in counters or counters[x].stride * sign < 0 or _depends(bound, unknown):
        return None
    start, stride, _ = counters[x]
    return ceil_div((to_sizes(bound)[0] - start) * sign + inclusive, abs(stride))


def _depends(x: Value, sources: Sequence[Value]) -> bool:
    """Whether `x` may differ from one step to the next."""
    oldest = min(source.serial for source in sources)
    pending: list[Node] = [x]
    reached: set[Node] = set()
    while pending:
        if (node := pending.pop()) not in reached and node.serial >= oldest:
            reached.add(node)
            pending += node.inputs
    return not reached.isdisjoint(sources) or any(node.op in vocabulary.RANDOM for node in reached)


def _written(target: TensorList, append: _Append, rows: Value) -> TensorList:
    steps = rows.shape[0]
    if append.stride == 0:  # a sum, because a loop of no steps leaves zeros
        return target.holding(rows[-1:] if isinstance(steps, int) and steps else T.sum(rows[-1:], [0], True))
    if append.stride == 1:
        return target.write_from(append.start, rows)
    return target.write_from(append.start + 1 - steps, T.flip(rows, [0]))
