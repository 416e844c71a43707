"""Takes a gate's input apart into products with matrices, biases, and elementwise products.

Every term acts on each row alone, so a sum of them cannot mix the rows of a batch.
"""

import operator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch.nn import functional

from bridge._builder import Constant, Value
from bridge._builder.operations.quantization import quantized_parts
from bridge._passes.recognition.contents import number
from bridge._passes.recognition.findings import Refusal
from bridge._passes.recognition.graph import is_local
from bridge._passes.recognition.projections import Projections
from bridge._passes.recognition.spans import Span, columns, pieces, span_of, width_of
from bridge._runtime import int8

_ROUNDINGS = {function: compute for compute, function in int8.ROUNDINGS.items()}
_MOST_TERMS = 64  # keeps the work per cell constant, whatever feeds it


class Matrix(NamedTuple):
    """A block of a weight, with a row for each output and a column for each input."""

    value: Value
    transposed: bool  # how `value` is stored
    rows: range
    columns: range
    scale: Value | None = None  # for int8 values
    rounds: str = ""  # the op's `compute`, if the input is rounded to int8


class Vector(NamedTuple):
    """The sum of some weights and a number."""

    parts: tuple[Span, ...] = ()
    offset: float = 0.0


@dataclass
class Terms:
    matrices: dict[Span, Matrix] = field(default_factory=dict)  # by what each multiplies
    biases: list[tuple[Span, Span | None]] = field(default_factory=list)  # with the input of its own layer
    offset: float = 0.0
    products: list[Span] = field(default_factory=list)

    @property
    def bias(self) -> Vector:
        return Vector(tuple(bias for bias, _ in self.biases), self.offset)


def terms_of(total: Span, projections: Projections, folded: bool = False) -> Terms:
    """With `folded`, any constant counts as a bias, even one with several rows."""
    terms, pending = Terms(), [total]
    for _ in range(_MOST_TERMS):
        if not pending:
            return terms
        span = pending.pop()
        if (offset := number(span.value)) is not None:
            terms.offset += offset
        elif not span.width:
            raise Refusal("a gate's input has a term that is the same for every cell")
        elif span.op is torch.add:
            pending += [span.operand(1), span.operand(0)]
        elif span.op is torch.sub and (offset := number(span.value.args[1])) is not None:
            terms.offset -= offset
            pending.append(span.operand(0))
        elif span.op is torch.mul:
            terms.products.append(span)
        elif is_product(span.value) and is_local(span.value):
            _add_product(terms, span)
        elif (moved := projections.behind(span.value)) is not None:
            pending.append(columns(moved, span.start, span.stop))
        elif is_vector(span) or (folded and isinstance(span.value, Constant)):
            terms.biases.append((span, None))
        else:
            raise Refusal("a gate's input has a term that is neither a product with a matrix nor a bias")
    raise Refusal(f"a gate's input has more than {_MOST_TERMS} terms")


def is_product(x: Value) -> bool:
    if x.op is torch.matmul:
        return x.args[1].dims is not None and x.args[1].ndim == 2
    return x.op in (functional.linear, int8.linear)


def is_vector(span: Span) -> bool:
    """Whether every row gets the same values."""
    return span.width > 0 and all(dim == 1 for dim in span.value.shape[:-1])


def _add_product(terms: Terms, span: Span) -> None:
    op, (x, weight, *rest) = span.value.op, span.value.args
    scale, rounds = (rest[0], "int8") if op is int8.linear else (None, "")
    if not rounds and x.op in _ROUNDINGS and x.args[1] in ((-1,), (x.ndim - 1,)) and is_local(x):
        x, rounds = x.args[0], _ROUNDINGS[x.op]
    sources, start = pieces(span_of(x)), 0
    if rounds and len(sources) > 1:
        sources = [span_of(x)]  # they share one rounding
    for source in sources:
        if source in terms.matrices:
            raise Refusal("a gate multiplies one input by two matrices")
        rows, inputs = range(span.start, span.stop), range(start, start := start + source.width)
        terms.matrices[source] = _stored(Matrix(weight, op is torch.matmul, rows, inputs, scale, rounds))
    if rest and (bias := rest[-1]) is not None:
        if not width_of(bias) or bias.shape != span.value.shape[-1:]:
            raise Refusal("a gate's bias is broadcast along its cells")
        terms.biases.append((columns(bias, span.start, span.stop), sources[0] if len(sources) == 1 else None))


def _stored(matrix: Matrix) -> Matrix:
    """The same block of the int8 values, if `matrix` is a slice or a transpose of dequantised ones."""
    x, transposed, rows, inputs, _, rounds = matrix
    while matrix.scale is None and not isinstance(x, Constant):
        if parts := quantized_parts(x):
            values, scale = parts
            along_inputs = (1, 1, *scale.shape)[-2 if transposed else -1]
            return Matrix(values, transposed, rows, inputs, scale, rounds) if along_inputs == 1 else matrix
        if x.op is torch.permute:
            transposed = not transposed
        elif x.op is operator.getitem and x.static_numel and _is_block(x):
            key = (*x.args[1], slice(None))
            kept = [range(size)[part] for size, part in zip(x.args[0].shape, key, strict=False)]
            all_rows, all_inputs = kept[::-1] if transposed else kept
            rows, inputs = all_rows[rows.start : rows.stop], all_inputs[inputs.start : inputs.stop]
        else:
            break
        x = x.args[0]
    return matrix


def _is_block(x: Value) -> bool:
    source, key = x.args
    whole = isinstance(source, Value) and source.static_numel is not None
    return whole and all(isinstance(part, slice) and part.step is None for part in key)
