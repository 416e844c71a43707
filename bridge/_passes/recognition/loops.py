"""Proves that a scan's body is a stack of layers, and that the rest of it needs only their outputs."""

from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from bridge._builder import Block, Node, Size, Value, vocabulary
from bridge._builder.graph.nodes import Foreign
from bridge._passes.recognition.candidates import Candidates
from bridge._passes.recognition.contents import is_all_zero
from bridge._passes.recognition.findings import Refusal
from bridge._passes.recognition.graph import Users, carried_by, effects, in_order, is_local
from bridge._passes.recognition.masks import Mask, guard_of, selects_at, selects_of
from bridge._passes.recognition.plan import Plan
from bridge._passes.recognition.projections import Projections
from bridge._passes.recognition.sequences import stack_parts
from bridge._passes.recognition.spans import Span, columns, span_of, tiles, width_of
from bridge._passes.recognition.steps import Step

_IMPURE = (*vocabulary.RANDOM, *vocabulary.TRAINING)


class Loop:
    """A scan, less what none of its results in use needs."""

    def __init__(self, node: Node, used: Sequence[int], plan: Plan) -> None:
        self.body: Block = node.args[0]
        carried, sequences = node.args[1:]
        params, results = self.body.params, self.body.results
        self.used, self.plan = used, plan
        self.initial, self.following = carried_by(node)
        self.projections = Projections(dict(zip(params[len(carried) :], sequences, strict=True)))
        self.wanted: list[Node] = [results[i] for i in used] + effects(self.body)
        live = self.reach(self.wanted)
        self.nodes = [node for node in self.body.nodes if node in live]
        self.results = [*(results[i] for i in used), *(x for p, x in self.following.items() if p in live)]

    def needs(self, node: Node) -> Sequence[Node]:
        return self.plan.needs(node) if node.scope is self.body.scope else ()

    def reach(self, targets: Iterable[Node], known: Container[Node] = ()) -> set[Node]:
        """All that `targets` need, on this step and on earlier ones."""
        return set(in_order(targets, self._sources, known))

    def frontier(self, targets: Sequence[Node], known: Container[Node]) -> set[Node]:
        """The `known` nodes at which `reach` stops."""
        read = [*targets, *(x for node in self.reach(targets, known) for x in self._sources(node))]
        return {node for node in read if node in known}

    def _sources(self, node: Any) -> Sequence[Node]:
        return [self.following[node]] if node in self.following else self.needs(node)


class Slot(NamedTuple):
    """Where a state is carried: in some columns of a param, or of one slice of it."""

    param: Value
    place: tuple[int, int] | None  # the slice's axis and index
    span: Span


@dataclass
class LoopLayer:
    step: Step
    slots: list[Slot]
    mask: Mask | None
    length: tuple[Value, Value] | None  # the mask as a step and lengths
    # Nodes of the body that the call's outputs give.
    outputs: list[Value] = field(default_factory=list)
    zeroed: list[Value] = field(default_factory=list)  # zero on skipped steps
    held: dict[Value, Value] = field(default_factory=dict)  # on skipped steps, the param that each maps to
    rows: dict[Size, int] = field(default_factory=dict)  # with their axes
    repeats: bool = False

    @property
    def provided(self) -> list[Node]:
        return [*self.outputs, *self.zeroed, *self.held, *self.rows]


def prove_layers(loop: Loop, candidates: Candidates) -> list[LoopLayer]:
    """The loop's layers, each after those that it reads."""
    layers = []
    for steps in candidates.readings.values():
        closed = (_closed(step, loop, candidates.users) for step in steps)
        layers += [layer] if (layer := next(filter(None, closed), None)) else []
    if not layers:
        raise Refusal("its cell's new state is not what the loop carries to the next step")
    state = _whole_params([slot for layer in layers for slot in layer.slots])
    provided: set[Node] = set()
    read: set[Node] = set()
    for layer in layers:
        _check_weights(layer, loop)
        inputs = [span.value for span in layer.step.inputs] + ([layer.mask.value] if layer.mask else [])
        _check_zeroed(layer, loop)
        if not state.isdisjoint(loop.reach(inputs, provided)):
            raise Refusal("its input depends on its own earlier steps")
        read |= loop.frontier(inputs, provided)
        provided.update(layer.provided)
    params = list(loop.following)
    given = state | {param for layer in layers for param in layer.held.values()}
    others = [loop.body.results[i] for i in loop.used if i >= len(params) or params[i] not in given]
    rest = [*others, *effects(loop.body)]
    if not state.isdisjoint(loop.reach(rest, provided)):
        raise Refusal("a gate, or a state other than the new output, is used outside the cell")
    read |= loop.frontier(rest, provided)
    for layer in layers:
        layer.repeats = not read.isdisjoint(layer.held)
    return layers


def _closed(step: Step, loop: Loop, users: Users) -> LoopLayer | None:
    """The layer, if the loop hands the step's new state back to it."""
    slots, masks = [], set()
    for old, new in zip(step.before, step.after, strict=True):
        if (found := _slot(old, loop)) is None:
            return None
        slot, following = found
        selects = [s for s in selects_at(following) if (s.chosen, s.other) == (new, old)]
        if following != new and not selects:
            return None
        slots.append(slot)
        masks.add(selects[0].mask if selects else None)
    if len(masks) > 1:
        raise Refusal("its two states skip different steps")
    mask = masks.pop()
    if mask and guard_of([step.output], users) != mask:
        raise Refusal("its output on a skipped step is used")
    layer = LoopLayer(step, slots, mask, mask.as_length() if mask else None)
    values = [node for node in loop.nodes if isinstance(node, Value) and width_of(node)]
    layer.outputs = [x for x in values if span_of(x) == step.after[0]]
    for select in selects_of(step.after[0], users):
        if select.mask == mask and select.span.is_whole and select.span.value.ndim == step.output.ndim:
            x, other = select.span.value, select.other.value
            if is_all_zero(other):
                layer.zeroed.append(x)
            elif (
                other in loop.following
                and other.ndim == x.ndim
                and select.other.is_whole
                and span_of(loop.following[other]).value is x
            ):
                layer.held[x] = other
    rows = enumerate(step.output.shape[:-1])
    layer.rows = {dim: axis for axis, dim in rows if isinstance(dim, Size) and is_local(dim)}
    return layer


def _slot(old: Span, loop: Loop) -> tuple[Slot, Span] | None:
    """Where `old` is carried, and what takes its place on the next step."""
    param, place = old.value, None
    if old.op is torch.select and isinstance(old.value.args[2], int):
        param, axis, index = old.value.args
        place = axis % param.ndim, index
    if (following := loop.following.get(param)) is None:
        return None
    if place:
        parts, axis = stack_parts(following) or ((), None)
        if not is_local(following) or (axis, len(parts)) != (place[0], param.shape[place[0]]):
            return None
        following, place = parts[place[1]], (place[0], place[1] % len(parts))
    if width_of(following) != width_of(old.value):
        return None
    return Slot(param, place, old), columns(following, old.start, old.stop)


def _whole_params(slots: list[Slot]) -> set[Node]:
    parts: dict[Value, dict[tuple[int, int] | None, list[Span]]] = defaultdict(lambda: defaultdict(list))
    for slot in slots:
        parts[slot.param][slot.place].append(slot.span)
    for param, places in parts.items():
        first = next(iter(places))
        wanted = {None} if first is None else {(first[0], i) for i in range(int(param.shape[first[0]]))}
        if places.keys() != wanted or not all(map(tiles, places.values())):
            raise Refusal("the tensor that carries its state also carries something else")
    return set(parts)


def _check_weights(layer: LoopLayer, loop: Loop) -> None:
    for node in loop.reach(layer.step.layer.weights):
        if node.scope is loop.body.scope and (not node.op or is_impure(node)):
            raise Refusal("its weights change from step to step")


def _check_zeroed(layer: LoopLayer, loop: Loop) -> None:
    """A product that the source zeroed ahead of the loop counts only if the layer skips those steps."""
    projections = loop.projections
    runs = projections.sequences.get(layer.mask.value) if layer.mask and not layer.mask.negated else None
    if any(projections.zeroed.get(span.value, runs) is not runs for span in layer.step.inputs):
        raise Refusal("its input's product is zeroed on steps that it does not skip")


def is_impure(node: Node) -> bool:
    """Whether the call must run on every step, even on the same operands. A foreign one may be random."""
    inner = (x for arg in node.args if isinstance(arg, Block) for x in arg.walk())
    return any(isinstance(x.op, Foreign) or x.op in _IMPURE for x in (node, *inner))
