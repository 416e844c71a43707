"""Frees a batch size that a graph has baked into its reshapes, fills and splits.

The program is read at the size that its source declares. The pass follows the batch through every op, and
records each again for the new size. An op that would let one row reach another is refused.
"""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from bridge._builder import Block, Constant, Dim, Node, T, Value, vocabulary
from bridge._builder.graph import scope
from bridge._builder.graph.nodes import Results, Type, map_nodes
from bridge._builder.operations import control
from bridge._builder.programs.program import Program, Rewriter, State, placeholder
from bridge._errors import BridgeError, Unsupported
from bridge._passes.batch.ops import RULES
from bridge._passes.batch.rows import Batch, IsTime, Place, Rows
from bridge._runtime.control_flow import If, Scan, While

__all__ = ["IsTime", "free_batch"]


def free_batch(program: Program, axes: Mapping[str, int], size: int | None) -> Program:
    """`axes` gives the batch axis of each input that has one. A `size` of None makes it dynamic."""
    ports = zip(program.signature.inputs, program.inputs, strict=True)
    old = next(int(x.shape[axes[port.name]]) for port, x in ports if port.name in axes)
    state_places = [_likely_place(slot.shape, old) for slot in program.state]
    while True:  # state has a batch once a row is stored in it
        with scope.program_scope():
            result, found = _Freer().run(program, axes, size, state_places)
        if found == state_places:
            return result
        state_places = found


def _likely_place(dims: Sequence[Dim] | None, old: int) -> Place | None:
    """A carried value cannot be seen to be the same in every row, so its start is repeated beforehand."""
    return Place(dims.index(old)) if old > 1 and dims and old in dims else None


def _only_checked(block: Block) -> set[Node]:
    read: set[Node] = set(block.results)
    for node in reversed(block.nodes):
        read.update(node.inputs if node in read else ())
    return set(block.nodes) - read


class _Freer(Rewriter):
    batch: Batch

    def __init__(self) -> None:
        super().__init__(lambda _, node: self._free(node))
        self.places: dict[Node, Any] = {}
        self.checks: set[Node] = set()  # the calls that only assertions read

    def run(
        self, program: Program, axes: Mapping[str, int], size: int | None, places: Sequence[Place | None]
    ) -> tuple[Program, list[Place | None]]:
        ports = list(program.signature.inputs)
        freed = {i: axes[port.name] for i, port in enumerate(ports) if port.name in axes}
        for i, axis in freed.items():
            dims = ports[i].dims or ()
            ports[i] = ports[i]._replace(
                dims=(*dims[:axis], "batch" if size is None else size, *dims[axis + 1 :])
            )
        params = [placeholder(port) for port in ports]
        first, axis = next(iter(freed.items()))
        self.batch = Batch(int(program.inputs[first].shape[axis]), params[first].shape[axis])
        arguments = [Rows(old, new, None) for old, new in zip(program.inputs, params, strict=True)]
        self.replaced.update(zip(program.inputs, params, strict=True))
        for i, axis in freed.items():  # the reshape checks that all inputs have the same batch
            shape = self.batch.shape(params[i].shape, Place(axis))
            arguments[i] = Rows(program.inputs[i], T.reshape(params[i], shape), Place(axis))

        slots = []
        for slot, old, place in zip(program.state, program.body.params[len(ports) :], places, strict=True):
            slots.append(self._state(slot, place))
            params.append(Value(Type(old.dtype, slots[-1].shape)))
            arguments.append(Rows(old, params[-1], place))
        results, count = self._body(program.body, arguments), len(program.outputs)
        following = [self._like(x, place) for x, place in zip(results[count:], places, strict=True)]
        body = Block(params, [x.new for x in (*results[:count], *following)])
        signature = program.signature._replace(inputs=tuple(ports))
        return replace(program, signature=signature, body=body, state=tuple(slots)), [
            x.place for x in following
        ]

    def _state(self, slot: State, place: Place | None) -> State:
        if place is None:
            return replace(slot, shape=self.new(slot.shape))
        initial = slot.initial.tensor
        if (axis := place.axis - len(slot.shape) + initial.ndim) >= 0:
            initial = initial.narrow(axis, 0, 1)
        if not (initial == slot.initial.tensor).all():
            raise BridgeError(
                f"the batch size cannot change: state {slot.name!r} starts differently in each row"
            )
        return State(slot.name, Constant(initial), tuple(self.batch.shape(self.new(slot.shape), place)))

    def _rows(self, node: Any) -> Any:
        return (
            Rows(node, self.new(node), self.places.get(node)) if isinstance(node, Value) else self.new(node)
        )

    def _like(self, x: Rows, place: Place | None) -> Rows:
        return x if place is None else self.batch.at(x, place)

    def _body(self, block: Block, arguments: Sequence[Rows]) -> list[Rows]:
        self.places.update(zip(block.params, (x.place for x in arguments), strict=True))
        self.checks |= _only_checked(block)
        self.inline(block, [x.new for x in arguments])
        return [self._rows(x) for x in block.results]

    def _free(self, node: Node) -> Any:
        self.places[node] = None
        if not any(self.places.get(x) for x in node.inputs):
            return None
        if node in self.checks and node.op in vocabulary.REDUCTIONS:  # a check may be of all rows at once
            return None
        if isinstance(node.args[0], Results):
            self.places[node] = self.places[node.args[0]][node.args[1]]
            return None
        name = getattr(node.op, "__name__", "a custom op").split(".")[0]
        try:
            if node.op in (If, Scan, While):
                result, self.places[node] = (self._branch if node.op is If else self._loop)(node)
            elif node.op in RULES:
                args, kwargs = map_nodes((node.args, node.kwargs), self._rows)
                result, self.places[node] = RULES[node.op](self.batch, node, *args, **kwargs)
            else:
                raise Unsupported("it cannot be shown to keep rows apart")
        except Unsupported as error:
            raise BridgeError(f"the batch size cannot change at {node.label!r} ({name}): {error}") from error
        return result

    def _branch(self, node: Node) -> tuple[Any, Any]:
        if self.places.get(node.args[0]):
            raise Unsupported("one row's value decides for all")
        found: list[list[Place | None]] = []

        def body(block: Block) -> Sequence[Value]:
            results = self._body(block, [])
            found.append([x.place for x in results])
            return [x.new for x in results]

        results = control.branch(
            self.new(node.args[0]), lambda: body(node.args[1]), lambda: body(node.args[2])
        )
        if any(places != found[0] for places in found):
            raise Unsupported("its branches put the batch in different places")
        return results, tuple(found[0])

    def _loop(self, node: Node) -> tuple[Any, Any]:
        block, is_scan = node.args[0], node.op is Scan
        carried = [self._rows(x) for x in node.args[1 if is_scan else 2]]
        for i, x in enumerate(carried):
            with contextlib.suppress(Unsupported):
                carried[i] = self._like(x, x.place or _likely_place(x.old.dims, self.batch.old))
        sequences = [self._rows(x) for x in node.args[2]] if is_scan else []
        if any(x.place and x.place.axis == 0 for x in sequences):
            raise IsTime
        elements = [x.place and x.place._replace(axis=x.place.axis - 1) for x in sequences]
        skip = 0 if is_scan else 1
        found: list[Place | None] = []

        def body(*params: Value) -> Sequence[Value]:
            places = [*(x.place for x in carried), *elements]
            results = self._body(block, list(map(Rows, block.params, params, places)))
            if not is_scan and (results[0].place or self.places.get(node.args[1])):
                raise Unsupported("one row's value decides when all stop")
            for i, x in enumerate(carried, skip):
                results[i] = self._like(results[i], x.place)
            found[:] = [x.place for x in results[skip:]]
            if found[: len(carried)] != places[: len(carried)]:
                raise _MoreRows
            return [x.new for x in results]

        while True:  # a carried value has a batch once a row is stored in it
            try:
                values = [x.new for x in carried]
                if is_scan:
                    results = control.scan(body, values, [x.new for x in sequences])
                else:
                    results = control.loop(body, self.new(node.args[1]), values)
                stacks = [place and place._replace(axis=place.axis + 1) for place in found[len(carried) :]]
                return results, (*found[: len(carried)], *stacks)
            except _MoreRows:
                carried = [self._like(x, place) for x, place in zip(carried, found, strict=False)]


class _MoreRows(Exception):
    """A loop's body must be traced again."""
