"""Records the one call that stands for all the steps of a layer."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from bridge._builder import Dim, T, Value
from bridge._builder.graph.sizes import largest, product
from bridge._builder.operations import recurrent
from bridge._builder.operations.indexing import reverse_sequence
from bridge._passes.recognition import weights
from bridge._passes.recognition.contents import is_all_zero
from bridge._passes.recognition.naming import layer_name
from bridge._passes.recognition.reversals import flipped, unflipped, unreversed_rows
from bridge._passes.recognition.spans import of_rank
from bridge._passes.recognition.steps import Step


class Skipping(NamedTuple):
    """Which steps run: by `mask` [T, ..., 1], by `lengths` [B], or all of them."""

    mask: Value | None = None
    lengths: Value | None = None
    repeat_output: bool = False


class Run(NamedTuple):
    outputs: Value  # [T, ..., O]
    finals: tuple[Value, ...]  # h, and then an LSTM's c


def record_layer(
    step: Step, new: weights.New, inputs: Sequence[Value], initial: Sequence[Value], skipping: Skipping
) -> Run:
    """`inputs` are sequences. Their rows and the states' may lie along any number of axes, and broadcast."""
    mask, lengths, repeat_output = skipping
    layer, steps, rank = step.layer, inputs[0].shape[0], step.output.ndim
    inputs, initial = [of_rank(x, rank, 1) for x in inputs], [of_rank(state, rank) for state in initial]
    mask = None if mask is None else of_rank(mask, rank, 1)
    shapes = [x.shape[1:-1] for x in inputs] + [state.shape[:-1] for state in initial]
    shapes += [] if mask is None else [mask.shape[1:-1]]
    shapes += [] if lengths is None else [lengths.shape]
    rows = [reduce(_broadcast, sizes) for sizes in zip(*shapes, strict=True)]

    def flat(x: Value, *leading: Dim) -> Value:
        if len(rows) == 1 and x.ndim == len(leading) + 2 and x.shape[-2] == rows[0]:
            return x
        x = T.broadcast_to(x, [*leading, *rows, x.shape[-1]])
        return T.reshape(x, [*leading, product(rows), x.shape[-1]])

    forwards = [unflipped(x, 0) if lengths is None else unreversed_rows(x, lengths, 0, 1) for x in inputs]
    reverse = None not in forwards and (lengths is None or not repeat_output)
    if reverse:
        inputs, mask = [x for x in forwards if x is not None], None if mask is None else flipped(mask, 0)
    x = T.cat([flat(x, steps) for x in inputs], 2)
    states = [None if is_all_zero(state) else flat(state)[None] for state in initial]
    y, *finals = getattr(recurrent, layer.kind)(
        x,
        "" if layer.is_packed else layer_name(step),
        **weights.arguments_of(layer, new, x.dtype),
        **dict(zip(("h0", "c0"), states, strict=False)),
        mask=None if mask is None else flat(mask, steps)[..., 0],
        lengths=None if lengths is None else T.broadcast_to(lengths, rows),
        reverse=reverse,
        repeat_output=repeat_output,
    )
    y = T.reshape(y, [y.shape[0], *rows, y.shape[-1]])
    finals = [T.reshape(state[0], [*rows, state.shape[-1]]) for state in finals]
    if reverse:
        y = T.flip(y, [0]) if lengths is None else reverse_sequence(y, lengths, 0, 1)
    return Run(y, tuple(finals))


def _broadcast(a: Dim, b: Dim) -> Dim:
    """Of two sizes known only at run time, either may turn out to be 1."""
    if a == 1 or b == 1:
        return b if a == 1 else a
    return a if isinstance(a, int) else b if isinstance(b, int) else largest(a, b)
