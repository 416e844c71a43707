"""Reads a cell as a step of a layer: which source is the state, and whether a projection follows."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from bridge._builder import Constant, Kind, Node, Value
from bridge._passes.recognition.activations import unclipped
from bridge._passes.recognition.affine import Matrix, Vector, terms_of
from bridge._passes.recognition.cells import Cell
from bridge._passes.recognition.findings import Refusal
from bridge._passes.recognition.graph import Users, depends_on
from bridge._passes.recognition.projections import Projections
from bridge._passes.recognition.spans import Span, rows_of, span_of, width_of

_LONGEST_PROJECTION = 4  # a product, a bias and two bounds

Blocks = tuple[tuple[Matrix, ...], ...]  # by gate, and then by source


class Layer(NamedTuple):
    """The weights and options of a step. The steps of one layer have equal ones."""

    kind: str
    matrices: tuple[tuple[str, Blocks], ...]  # each with its name in the op's schema
    vectors: tuple[tuple[str, tuple[Vector, ...]], ...]
    options: tuple[tuple[str, Any], ...]

    @property
    def blocks(self) -> list[Matrix]:
        return [block for _, gates in self.matrices for gate in gates for block in gate]

    @property
    def is_packed(self) -> bool:
        """Whether the source has each step as one op, whose weights are already the fused op's."""
        return len(self.matrices[0][1]) == 1

    @property
    def rounding(self) -> str:
        return max(block.rounds for block in self.blocks)

    @property
    def weights(self) -> list[Value]:
        values = [x for block in self.blocks for x in (block.value, block.scale) if x is not None]
        values += [part.value for _, gates in self.vectors for gate in gates for part in gate.parts]
        return list(dict.fromkeys(values))


@dataclass(eq=False)
class Step:
    layer: Layer
    inputs: tuple[Span, ...]  # side by side, they are x
    before: tuple[Span, ...]  # h, and then an LSTM's c; empty where a zero state was folded away
    after: tuple[Span, ...]  # each is a whole value
    hidden: frozenset[Node]  # what the op computes and does not return

    @property
    def output(self) -> Value:
        return self.after[0].value

    @property
    def operands(self) -> list[Value]:
        """All that it reads but its state."""
        return [*(span.value for span in self.inputs), *self.layer.weights]

    def as_cell(self) -> Cell:
        """For a step that was not read from one."""
        h, *c = self.after
        return Cell(self.layer.kind, h, c[0] if c else None, h, [], {}, {}, [])


def steps_of(cell: Cell, users: Users) -> list[Step]:
    """Every reading of `cell`. Each is exact, and they differ in which neighbours they can join."""
    steps = []
    for h, projection in [(cell.output, None), *(_projections(cell, users) if cell.memory else ())]:
        for source in cell.matrices[0] if cell.memory else [cell.previous]:
            if source.width == h.width and source in cell.matrices[0]:
                steps.append(_step(cell, source, h, projection))
    if not steps:
        raise Refusal("none of its gates' inputs can be its previous output")
    for step in steps:
        _check(step)
    return steps


class _Projection(NamedTuple):
    matrix: Matrix
    bias: Vector
    clip: float


def _projections(cell: Cell, users: Users) -> Iterator[tuple[Span, _Projection]]:
    x: Node = cell.output.value
    for _ in range(_LONGEST_PROJECTION):
        readers = [user for user in users[x] if user.op is not Tensor.size]
        if len(readers) != 1 or not isinstance(x := readers[0], Value) or not width_of(x):
            return
        try:
            clip, total = unclipped(h := span_of(x))
            terms = terms_of(total, Projections())
        except Refusal:
            continue
        if h.value is x and list(terms.matrices) == [cell.output] and not terms.products:
            yield h, _Projection(terms.matrices[cell.output], terms.bias, clip)


def _step(cell: Cell, state: Span, h: Span, projection: _Projection | None) -> Step:
    inputs = tuple(source for source in cell.matrices[0] if source != state)
    matrices: dict[str, Blocks] = {
        "w_ih": tuple(tuple(gate[source] for source in inputs) for gate in cell.matrices),
        "w_hh": tuple((gate[state],) for gate in cell.matrices),
    }
    vectors, options = dict(cell.vectors), dict(cell.options)
    hidden = {gate.value for gate in cell.gates}
    if projection:
        matrices["w_proj"], vectors["proj_bias"] = ((projection.matrix,),), (projection.bias,)
        options["proj_clip"] = projection.clip
        hidden.add(cell.output.value)
    layer = Layer(cell.kind, tuple(matrices.items()), tuple(vectors.items()), tuple(options.items()))
    if cell.memory is None:
        return Step(layer, inputs, (state,), (h,), frozenset(hidden))
    return Step(layer, inputs, (state, cell.previous), (h, cell.memory), frozenset(hidden))


def _check(step: Step) -> None:
    """What the op needs of a step, beyond its equations."""
    operands = [span.value for span in (*step.inputs, *step.before)]
    for new in step.after:
        rows = [rows_of(x)[::-1] for x in (new.value, *operands)]
        for size, *sizes in itertools.zip_longest(*rows, fillvalue=1):
            if size not in sizes and all(isinstance(other, int) for other in sizes):
                raise Refusal("a constant gives it more rows than its input and its state have")
    if any(depends_on([*step.layer.weights, *operands], new.value) for new in step.after):
        raise Refusal("a gate reads the new state other than through a peephole")
    for _, gates in step.layer.matrices:
        kinds = {block.value.kind for gate in gates for block in gate if isinstance(block.value, Constant)}
        if {Kind.FROZEN, Kind.WEIGHT} <= kinds:
            raise Refusal("one matrix of the fused op would hold both frozen and trainable weights")
    int8_parts = [
        x for block in step.layer.blocks if block.scale is not None for x in (block.value, block.scale)
    ]
    if not all(isinstance(x, Constant) for x in int8_parts):
        raise Refusal("its int8 weights are known only at run time")
    if rounding := step.layer.rounding:
        for _, gates in step.layer.matrices:
            # The op rounds a whole row, exactly when it meets an int8 matrix.
            ways = {(block.rounds, block.scale is None, len(gate)) for gate in gates for block in gate}
            floats = all(not rounds and is_float for rounds, is_float, _ in ways)
            if ways != {(rounding, False, 1)} and not floats:
                raise Refusal("its products do not all round their inputs to int8 in the same way")
