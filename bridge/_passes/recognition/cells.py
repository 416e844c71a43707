"""Matches one step of an LSTM or a GRU by dataflow, from its output back to its gates.

LSTM: `h = o * act(clip(f * c + i * g))`. GRU: `h = z * h + (1 - z) * n`, however that is arranged.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from bridge._builder import Node, Value
from bridge._calls import Activation
from bridge._passes.recognition import activations
from bridge._passes.recognition.activations import IDENTITY, complement, unclipped
from bridge._passes.recognition.affine import Matrix, Terms, Vector, is_vector, terms_of
from bridge._passes.recognition.findings import Refusal
from bridge._passes.recognition.projections import Projections
from bridge._passes.recognition.spans import Span, span_of, width_of


@dataclass(eq=False)
class Cell:
    """One step. Which source of an LSTM is the previous output depends on what surrounds it."""

    kind: str
    output: Span  # h, before any projection
    memory: Span | None  # an LSTM's new c
    previous: Span  # an LSTM's old c, or a GRU's old h
    matrices: list[dict[Span, Matrix]]  # for each gate in the op's order, by source
    vectors: dict[str, tuple[Vector, ...]]  # the op's arguments, by gate
    options: dict[str, Any]
    gates: list[Span]  # what the op computes and does not return


class NearMiss(Refusal):
    """The tail of a cell matched, and its gates did not."""

    def __init__(self, kind: str, reason: str) -> None:
        super().__init__(reason)
        self.kind = kind


class Gate(NamedTuple):
    function: Activation
    clip: float
    terms: Terms
    norm: Value | None  # the layer norm between the terms and the clip


def match_cell(node: Node, projections: Projections) -> Cell | None:
    """The cell whose output is `node`. Raises `NearMiss` for what only looks like one."""
    if node.op not in (torch.mul, torch.add) or not isinstance(node, Value):
        return None
    if not node.dtype.is_floating_point or not width_of(node):
        return None
    kind, tails, cell = ("lstm", _lstm_tails, _lstm) if node.op is torch.mul else ("gru", _gru_tails, _gru)
    output = span_of(node)
    try:
        found: list[Any] = list(tails(output))
    except Refusal:
        return None
    reasons = []
    for tail in found:
        try:
            return cell(output, tail, projections)
        except Refusal as refusal:
            reasons += [str(refusal)] if tail.is_convincing() else []
    if reasons:
        raise NearMiss(kind, reasons[0])
    return None


class _LstmTail(NamedTuple):
    gates: dict[str, Span]
    previous: Span
    memory: Span
    function: Activation
    clip: float

    def is_convincing(self) -> bool:
        """The next step's `f * c` has the same tail, with no function around c."""
        squashed = self.function.name not in ("affine", "clip")
        return squashed and all(_is_squashed(gate) for name, gate in self.gates.items() if name != "g")


def _lstm_tails(h: Span) -> Iterator[_LstmTail]:
    for o, squashed in h.operands(torch.mul):
        for function, c in activations.readings(squashed):
            clip, total = unclipped(c)
            for kept, added in total.operands(torch.add):
                for (f, old), (i, g) in itertools.product(
                    kept.operands(torch.mul), added.operands(torch.mul)
                ):
                    gates = {"i": i, "f": f, "g": g, "o": o}
                    if complement(f) == i:
                        del gates["f"]
                    elif complement(i) == f:
                        del gates["i"]
                    yield _LstmTail(gates, old, c, function, clip)


def _lstm(h: Span, tail: _LstmTail, projections: Projections) -> Cell:
    if not tail.memory.is_whole or any(
        span.width != h.width for span in (tail.previous, *tail.gates.values())
    ):
        raise Refusal("its gates and its state differ in size")
    gates = _gates(tail.gates, "g", projections)
    peepholes = [
        _peephole(gate.terms, {"g": None, "o": tail.memory}.get(name, tail.previous))
        for name, gate in gates.items()
    ]
    del peepholes[list(gates).index("g")]
    vectors = {"bias": tuple(gate.terms.bias for gate in gates.values()), "peephole": tuple(peepholes)}
    functions = gates["o"].function, gates["g"].function, tail.function
    options = {
        "gates": "".join(gates),
        "activations": " ".join(map(str, functions)),
        "gate_clip": gates["o"].clip,
        "cell_clip": tail.clip,
    }
    if any(gate.norm is not None for gate in gates.values()):
        vectors["norm_gain"], vectors["bias"], options["norm_eps"] = _layer_norm(list(gates.values()))
    matrices = _same_sources([gate.terms.matrices for gate in gates.values()])
    return Cell("lstm", h, tail.memory, tail.previous, matrices, vectors, options, list(tail.gates.values()))


def _peephole(terms: Terms, c: Span | None) -> Vector:
    weights = [
        next((w for state, w in product.operands(torch.mul) if state == c and is_vector(w)), None)
        for product in terms.products
    ]
    if None in weights:
        raise Refusal("a gate's input has an elementwise product that is not a peephole")
    return Vector(tuple(weight for weight in weights if weight is not None))


def _layer_norm(gates: list[Gate]) -> tuple[tuple[Vector, ...], tuple[Vector, ...], float]:
    """The gains, the biases and the epsilon."""
    norms = [gate.norm.args[2:] for gate in gates if gate.norm is not None and gate.terms.bias == Vector()]
    if len(norms) < len(gates) or len({eps for _, _, eps in norms}) > 1:
        raise Refusal("its gates are not all normalised alike, with the bias added afterwards")
    gains = tuple(Vector(offset=1.0) if gain is None else Vector((span_of(gain),)) for gain, _, _ in norms)
    return gains, tuple(Vector(() if bias is None else (span_of(bias),)) for _, bias, _ in norms), norms[0][2]


class _GruTail(NamedTuple):
    """`gate * first + (1 - gate) * second`."""

    gate: Span
    previous: Span
    candidate: Span
    keeps: bool  # the gate multiplies the previous state, rather than the candidate

    def is_convincing(self) -> bool:
        """A highway layer has the same tail, and no reset gate."""
        _, z = next(activations.readings(self.candidate))
        return _is_squashed(self.gate) and _is_squashed(self.candidate) and _has_gated_term(z)


def _gru_tails(h: Span) -> Iterator[_GruTail]:
    for a, b in h.operands(torch.add):
        for gate, first in b.operands(torch.mul):
            blends = [(first, x) for rest, x in a.operands(torch.mul) if complement(rest) == gate]
            if first.width and first.op is torch.sub and first.operand(1) == a:
                blends.append((first.operand(0), a))
            for chosen, other in blends:
                yield _GruTail(gate, chosen, other, keeps=True)
                yield _GruTail(gate, other, chosen, keeps=False)


def _gru(h: Span, tail: _GruTail, projections: Projections) -> Cell:
    candidate = read_gate(tail.candidate, projections)
    reset, recurrent, reset_after = _reset(candidate.terms, tail.previous, projections)
    spans = {"r": reset, "z": tail.gate, "n": tail.candidate}
    if any(span.width != h.width for span in (tail.previous, *spans.values())):
        raise Refusal("its gates and its state differ in size")
    r, z = _gates({"r": reset, "z": tail.gate}, "", projections).values()
    if r.terms.products or z.terms.products or any(gate.norm is not None for gate in (r, z, candidate)):
        raise Refusal("a gate's input is not affine in the input and the state")
    if candidate.clip != z.clip:
        raise Refusal("its gates are clipped differently")
    if not tail.keeps and not activations.is_symmetric(z.function):
        raise Refusal(f"its update gate chooses the candidate, and {z.function} cannot be turned round")

    def bias(terms: Terms, of_state: bool) -> Vector:
        parts = [b for b, source in terms.biases if (reset_after and source == tail.previous) == of_state]
        return Vector(tuple(parts), 0.0 if of_state else terms.offset)

    vectors: dict[str, tuple[Vector, ...]] = {
        "bias_ih": (bias(r.terms, False), bias(z.terms, False), candidate.terms.bias),
        "bias_hh": (bias(r.terms, True), bias(z.terms, True), recurrent.bias),
    }
    options = {
        "reset_after": reset_after,
        "activations": f"{z.function} {candidate.function}",
        "gate_clip": z.clip,
        "negates_update": not tail.keeps,
    }
    matrices = _same_sources(
        [r.terms.matrices, z.terms.matrices, candidate.terms.matrices | recurrent.matrices]
    )
    return Cell("gru", h, None, tail.previous, matrices, vectors, options, list(spans.values()))


def _reset(candidate: Terms, h: Span, projections: Projections) -> tuple[Span, Terms, bool]:
    """The reset gate, the terms that it acts on, and whether it acts after their product.

    Takes those terms out of `candidate`.
    """
    if h not in candidate.matrices and len(candidate.products) == 1:
        for reset, scaled in candidate.products[0].operands(torch.mul):
            if _is_squashed(reset):
                terms = terms_of(scaled, projections)
                if list(terms.matrices) == [h] and not terms.products:
                    return reset, terms, True
    elif h not in candidate.matrices and not candidate.products:
        for source in candidate.matrices:
            for reset, state in source.operands(torch.mul):
                if state == h:
                    return reset, Terms({h: candidate.matrices.pop(source)}), False
    raise Refusal("its candidate does not read the state through a reset gate alone")


def _gates(spans: dict[str, Span], candidate: str, projections: Projections) -> dict[str, Gate]:
    """Gates that share one function and one clip. The candidate has a function of its own."""
    gates = {name: read_gate(span, projections) for name, span in spans.items()}
    if len({gate.clip for gate in gates.values()}) > 1:
        raise Refusal("its gates are clipped differently")
    others = {name: gate for name, gate in gates.items() if name != candidate}
    function = list(others.values())[-1].function
    for name, gate in others.items():
        plain = not gate.clip and gate.norm is None
        if plain and gate.function[:2] == ("hard_sigmoid", function.alpha) == function[:2]:
            gate.terms.offset += (gate.function.beta - function.beta) / function.alpha  # a forget bias
            gates[name] = gate._replace(function=function)
        elif gate.function != function:
            raise Refusal(f"its gates have different activations: {gate.function} and {function}")
    return gates


def read_gate(span: Span, projections: Projections, folded: bool = False) -> Gate:
    function, z = next(activations.readings(span))
    clip, z = unclipped(z)
    norm = None
    if z.op is functional.layer_norm and z.is_whole and z.value.args[1] == (z.width,):
        norm, z = z.value, span_of(z.value.args[0])
    return Gate(function, clip, terms_of(z, projections, folded), norm)


def _same_sources(matrices: list[dict[Span, Matrix]]) -> list[dict[Span, Matrix]]:
    if any(gate.keys() != matrices[0].keys() for gate in matrices):
        raise Refusal("its gates do not all read the same inputs")
    if len(matrices[0]) < 2:
        raise Refusal("its gates do not read both an input and a state")
    return matrices


def _is_squashed(span: Span) -> bool:
    return next(activations.readings(span))[0] != IDENTITY


def _has_gated_term(z: Span) -> bool:
    try:
        terms = terms_of(z, Projections())
        products = [*terms.products, *terms.matrices]
        return any(_is_squashed(x) for product in products for x, _ in product.operands(torch.mul))
    except Refusal:
        return False
