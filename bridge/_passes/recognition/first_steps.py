"""Finds the first step of an unrolled layer where a converter has folded its zero state away.

What is left is `c = i * g` for an LSTM and `h = (1 - z) * n` for a GRU, with no recurrent product. It is
matched against the layer of the step that follows it.
"""

from collections.abc import Iterator, Sequence

import torch

from bridge._builder import Constant
from bridge._calls import parse_activations
from bridge._passes.recognition import activations
from bridge._passes.recognition.activations import complement, unclipped
from bridge._passes.recognition.affine import Vector
from bridge._passes.recognition.cells import Gate, read_gate
from bridge._passes.recognition.contents import is_all_zero
from bridge._passes.recognition.findings import Refusal
from bridge._passes.recognition.projections import Projections
from bridge._passes.recognition.spans import Span, rows_of
from bridge._passes.recognition.steps import Layer, Step

_Gates = dict[int, Span]  # by position in the op's order


def step_before(second: Step) -> Step | None:
    """The step from a zero state that gives `second` its state."""
    layer, state = second.layer, second.before
    if not all(span.is_whole and rows_of(span.value) == rows_of(second.output) for span in state):
        return None
    try:
        for spans in _lstm_gates(layer, *state) if layer.kind == "lstm" else _gru_gates(layer, *state):
            if (inputs := _inputs(layer, spans)) is not None:
                return Step(layer, inputs, (), state, frozenset(span.value for span in spans.values()))
    except Refusal:
        pass
    return None


def _lstm_gates(layer: Layer, h: Span, c: Span) -> Iterator[_Gates]:
    options, (clip, total) = dict(layer.options), unclipped(c)
    extras = [vector for name, gates in layer.vectors if name != "bias" for vector in gates]
    plain = options["gates"] == "ifgo" and len(layer.matrices) == 2 and set(extras) <= {Vector()}
    if plain and clip == options["cell_clip"]:
        function = parse_activations(options["activations"], 3, 1)[0][2]
        for o, squashed in h.operands(torch.mul):
            if (function, c) in activations.readings(squashed):
                yield from ({0: i, 2: g, 3: o} for i, g in _without_zero(total).operands(torch.mul))


def _gru_gates(layer: Layer, h: Span) -> Iterator[_Gates]:
    for weight, n in _without_zero(h).operands(torch.mul):
        if (z := weight if dict(layer.options)["negates_update"] else complement(weight)) is not None:
            yield {1: z, 2: n}


def _without_zero(total: Span) -> Span:
    for kept, other in total.operands(torch.add):
        if any(is_all_zero(factor.value) for factor, _ in other.operands(torch.mul)):
            return kept
    return total


def _inputs(layer: Layer, spans: _Gates) -> tuple[Span, ...] | None:
    """What the gates multiply by the layer's input weights, if that is all that they do."""
    options, vectors = dict(layer.options), dict(layer.vectors)
    gates = {i: read_gate(span, Projections(), folded=True) for i, span in spans.items()}
    biases = [
        [vectors[name][i] for name in vectors if name.startswith("bias")] for i in range(max(gates) + 1)
    ]
    if layer.kind == "gru" and options["reset_after"]:
        if (reset := _reset(gates[2], biases[2].pop())) is None:
            return None
        gates |= reset
    functions = parse_activations(options["activations"], 3 if layer.kind == "lstm" else 2, 1)[0]
    inputs = tuple(gates[2].terms.matrices)
    for i, gate in gates.items():
        expected = list(zip(inputs, dict(layer.matrices)["w_ih"][i], strict=False))
        alike = (gate.function, gate.clip, gate.norm) == (functions[i == 2], options["gate_clip"], None)
        if not alike or gate.terms.products or list(gate.terms.matrices.items()) != expected:
            return None
        if not _same_sum([gate.terms.bias], biases[i]):
            return None
    return inputs if len(inputs) == len(dict(layer.matrices)["w_ih"][0]) else None


def _reset(candidate: Gate, bias: Vector) -> dict[int, Gate] | None:
    """Takes `r * bias` out of the candidate's terms, and returns r. Without a bias there may be no r."""
    if not candidate.terms.products:
        return {} if _same_sum([bias], []) else None
    for r, factor in candidate.terms.products.pop().operands(torch.mul):
        if _same_sum([Vector((factor,))], [bias]):
            return {0: read_gate(r, Projections(), folded=True)}
    return None


def _same_sum(folded: Sequence[Vector], original: Sequence[Vector]) -> bool:
    """Whether constants add up to the same, but for the rounding of the converter's own sum."""
    total = size = torch.zeros((), dtype=torch.float64)
    for sign, vectors in ((1, folded), (-1, original)):
        for parts, offset in vectors:
            total = total + sign * offset
            for x, start, stop in parts:
                if not isinstance(x, Constant):
                    return False
                values = (x.tensor[..., start:stop] if stop else x.tensor).double()
                total, size = total + sign * values, size + values.abs() * torch.finfo(x.dtype).eps
    return bool((total.abs() <= size).all())
