"""A result's sizes as formulas of its operands', for a back end that allocates before it computes.

A `Value` reads a size from itself wherever a formula would be long or could be negative, because that keeps
modules and exported files short. The formulas are therefore made only on demand.
"""

import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from bridge._builder.graph.nodes import Dim, Results, Size, Value
from bridge._builder.graph.sizes import (
    OPS,
    ceil_div,
    common_shape,
    from_start,
    is_negative,
    largest,
    product,
    smallest,
)
from bridge._builder.vocabulary.groups import ELEMENTWISE
from bridge._builder.vocabulary.rules import RULES


def result_sizes(x: Value) -> Sequence[Dim | None]:
    """None stands for a size that only the call can tell, as for `nonzero`, control flow and inputs."""
    dims = [None if isinstance(dim, Size) and dim.args[0] is x else dim for dim in x.shape]
    if None not in dims or x.op not in RULES or isinstance(x.args[0], Results):
        return dims
    if any(isinstance(operand, Value) and operand.dims is None for operand in x.inputs):
        return dims
    if x.op in ELEMENTWISE:
        return common_shape(*(operand.shape for operand in x.args if isinstance(operand, Value)))
    if x.op is torch.matmul:
        batch = common_shape(*(operand.shape[:-2] for operand in x.args))
        return [*batch, *dims[len(batch) :]]
    if x.op is torch.reshape:
        source, shape = x.args
        rest = product(source.shape) // largest(-product(shape), 1)  # a size may be -1 only at run time
        return [largest(dim, 0) + is_negative(dim) * rest for dim in shape]
    if x.op is operator.getitem:
        source, key = x.args
        sliced = [_sliced(source.shape[i], part) for i, part in enumerate(key) if isinstance(part, slice)]
        picked = common_shape((), *(part.shape for part in key if isinstance(part, Value)))
        return [*sliced, *picked, *source.shape[len(key) :]]
    return RULES[x.op](*x.args, **x.kwargs).dims


def _sliced(size: Dim, part: slice) -> Dim:
    start, stop = (
        default if bound is None else smallest(largest(from_start(bound, size), 0), size)
        for bound, default in ((part.start, 0), (part.stop, size))
    )
    return ceil_div(largest(stop - start, 0), part.step or 1)


def estimate(dim: Dim, known: dict[Size, int], of_data: int) -> int:
    """`dim`, from the sizes in `known`, which this adds to. An input's other sizes count as 1, and those that
    data decides as `of_data`."""

    def value(part: Dim) -> int:
        return known[part] if isinstance(part, Size) else part

    pending = [dim]  # a deep model would exhaust Python's own stack
    while pending:
        if isinstance(size := pending.pop(), int) or size in known:
            continue
        parts = size.args if size.op in OPS else [_formula(size, of_data)]
        if missing := [part for part in parts if isinstance(part, Size) and part not in known]:
            pending += [size, *missing]
        elif size.op in OPS:
            a, b = map(value, parts)
            known[size] = 0 if size.op in (operator.floordiv, operator.mod) and not b else size.op(a, b)
        else:
            known[size] = max(value(parts[0]), 0)
    return value(dim)


def _formula(size: Size, of_data: int) -> Dim:
    x = size.args[0]
    if size.op is Tensor.size and (formula := result_sizes(x)[size.args[1]]) is not None:
        return formula
    return 1 if size.op is Tensor.size and x.op is None and x.scope.parent is None else of_data
