"""The decoders of connectionist temporal classification, which turn a score for each step into labels."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from bridge._builder import T, Value
from bridge._builder.formats.tf_semantics import ranked
from bridge._builder.graph.constants import literal
from bridge._builder.graph.sizes import smallest
from bridge._builder.operations import control, windows
from bridge._builder.operations.gradients import stop_gradient
from bridge._builder.operations.indexing import arg_extreme, checked, require_all, top_k
from bridge._builder.operations.tensors import as_value, cast, full
from bridge._errors import Invalid
from bridge.frontends.tf.ops.sparse import packed
from bridge.frontends.tf.ops.table import op

_NEVER = -torch.inf  # the logarithm of a probability of zero
_NO_LABEL = -1


def _steps(logits: Value, lengths: Value) -> tuple[Value, Value]:
    """The logits, and for each step and row whether it counts."""
    logits, lengths = stop_gradient(ranked(logits, 3)), cast(ranked(lengths, 1), torch.int64)
    steps, batch, _ = logits.shape
    require_all(lengths <= steps, "a sequence's length is more than its axis")
    return logits, T.arange(steps)[:, None] < T.reshape(lengths, [batch])


def _is_new(labels: Value) -> Value:
    """Where a label differs from the one before it."""
    return T.ne(labels, T.reshape(windows.pad(labels, [(1, 0)], value=_NO_LABEL)[:, :-1], labels.shape))


@op
def CTCGreedyDecoder(
    logits: Value, lengths: Value, *, merge_repeated: bool, blank_index: int = -1
) -> Sequence[Value]:
    logits, runs = _steps(logits, lengths)
    classes = logits.shape[2]
    blank = checked(as_value(blank_index + classes * (blank_index < 0), torch.int64), classes)
    best = arg_extreme(torch.argmax, logits, 2, True)
    cost = T.sum(T.where(runs[..., None], -T.gather(logits, 2, best), 0.0), [0])
    labels, runs = (T.permute(x, [1, 0]) for x in (best[..., 0], runs))
    kept = runs & T.ne(labels, blank)
    return *packed(labels, kept & _is_new(labels) if merge_repeated else kept), cost


class _Beam(NamedTuple):
    """Each row's prefixes, likeliest first. A place that is not taken has a probability of zero."""

    blank: Value  # [batch, width]: the log probability of the prefix with a blank after it
    label: Value  # and with none
    last: Value  # its last label, or the blank
    lengths: Value
    paths: Value  # [batch, width, steps + 1]: its labels, and then _NO_LABEL
    shared: Value  # [batch, width, width]: how many first labels two prefixes have in common

    @property
    def total(self) -> Value:
        return _log_add(self.blank, self.label)


def _is_possible(x: Value) -> Value:
    return x > torch.finfo(x.dtype).min  # which is what TFLite's sums make of -inf


def _log_add(a: Value, b: Value) -> Value:
    low, high = T.minimum(a, b), T.maximum(a, b)
    return T.where(low > _NEVER, high + T.log1p(T.exp(low - high)), high)


def _rows(x: Value, places: Value) -> Value:
    """For each row of the batch, `x` at that row's `places`."""
    index = places if x.ndim == 2 else T.broadcast_to(places[..., None], [*places.shape, x.shape[2]])
    return T.gather(x, 1, index)


def _columns(x: Value, places: Value) -> Value:
    return T.gather(x, 2, T.broadcast_to(places[:, None], [*x.shape[:2], places.shape[1]]))


def _count(flags: Value) -> Value:
    return T.sum(cast(flags, torch.int32), [-1])


def _parents(beam: _Beam) -> tuple[Value, Value]:
    """Whether each prefix without its last label is in the beam too, and where."""
    is_taken, lengths = _is_possible(beam.total), beam.lengths[:, None]
    is_parent = T.eq(beam.shared, lengths) & T.eq(beam.lengths[..., None], lengths + 1) & is_taken[:, None]
    return is_taken & (_count(is_parent) > 0), T.argmax(cast(is_parent, torch.int32), 2, False)


def _passed_over(old: Value, new: Value, parent: Value, may_wait: Value, siblings: Value) -> Value:
    """The prefixes that TensorFlow does not extend, although their extensions might be the best.

    It extends one prefix after another, and each good extension pushes the worst entry out of the beam. A
    prefix loses its turn if it is out by the time that its parent, or the `siblings` that beat it, are done.
    """
    places, width = T.arange(old.shape[1]), old.shape[1]
    ahead = _count(old[:, None] > old[..., None]) + siblings
    better = T.where(places < parent[..., None], _count(new[:, None] > old[..., None, None]), 0)

    def settle(lost: Value) -> list[Value]:
        is_out = ahead + T.sum(T.where(lost[:, None], 0, better), [2]) >= width
        now = T.reshape(may_wait & (parent < places) & is_out & ~_rows(lost, parent), old.shape)
        return [T.sum(_count(T.ne(now, lost)), [0]) > 0, now]

    # Each depends only on those before it, so this ends, and nearly always after two rounds.
    return control.loop(settle, literal(True), [full(old.shape, False, torch.bool)])[0]


def _advanced(beam: _Beam, scores: Value, likeliest: Value) -> _Beam:
    """After a step with these log probabilities. Only the `likeliest` labels can get into the beam."""
    (batch, width), classes, total = beam.blank.shape, scores.shape[1], beam.total
    labels, count = T.arange(classes), likeliest.shape[1]
    has_parent, parent = _parents(beam)
    grown = T.where(T.eq(labels, beam.last[..., None]), beam.blank[..., None], total[..., None])
    grown = T.reshape(
        grown + T.where(labels < classes - 1, scores, _NEVER)[:, None], [batch, width * classes]
    )

    # An extension that is in the beam already adds to its entry. The others point at a blank, which is idle.
    twin = T.where(has_parent, parent * classes + beam.last, classes - 1)
    blank, label = total + scores[:, -1:], _log_add(beam.label + _rows(scores, beam.last), _rows(grown, twin))
    grown = T.reshape(
        T.scatter(grown, 1, twin, full(twin.shape, _NEVER, grown.dtype)), [batch, width, classes]
    )
    old, new = _log_add(blank, label), _columns(grown, likeliest)
    siblings = _count((_rows(grown, parent) > old[..., None]) & (labels < beam.last[..., None]))
    new = T.where(_passed_over(old, new, parent, has_parent, siblings)[..., None], _NEVER, new)

    best, order = top_k(T.cat([old, T.reshape(new, [batch, width * count])], 1), width, 1, largest=True)
    is_new, extension = order >= width, T.maximum(order - width, 0)
    origin = T.where(is_new, extension // count, order)
    last = T.where(is_new, _rows(likeliest, extension % count), _rows(beam.last, origin))
    lengths = _rows(beam.lengths, origin)
    is_end = T.eq(T.arange(beam.paths.shape[2]), T.where(is_new, lengths, -1)[..., None])
    paths = T.where(is_end, cast(last, torch.int32)[..., None], _rows(beam.paths, origin))
    shared = _columns(_rows(beam.shared, origin), origin)
    following = T.gather(paths, 2, shared)
    agrees = T.eq(following, T.permute(following, [0, 2, 1])) & T.ne(following, _NO_LABEL)
    return _Beam(
        T.where(is_new, _NEVER, _rows(blank, origin)),
        T.where(is_new, best, _rows(label, origin)),
        last,
        lengths + cast(is_new, torch.int64),
        paths,
        shared + cast(agrees, torch.int64),
    )


@op
def CTCBeamSearchDecoder(
    logits: Value, lengths: Value, *, beam_width: int, top_paths: int, merge_repeated: bool
) -> Sequence[Value]:
    """Paths that are equally likely within rounding may swap. Where a blank's logit is -inf, it keeps
    probability that TensorFlow's search loses."""
    if not 1 <= top_paths <= beam_width:
        raise Invalid(f"a beam of {beam_width} cannot give {top_paths} paths")
    logits, runs = _steps(logits, lengths)
    (steps, _, classes), places = logits.shape, [logits.shape[1], beam_width]
    certain_blank = T.where(T.arange(classes) < classes - 1, _NEVER, literal(0.0, logits.dtype))
    scores = T.where(runs[..., None], T.log_softmax(logits, 2), certain_blank)
    # Of a prefix's extensions, one may be the blank and one a repeat, and the rest fill the beam.
    likeliest = top_k(scores, smallest(classes, beam_width + 2), 2, largest=True)[1]
    first = _Beam(
        T.broadcast_to(T.where(T.arange(beam_width) > 0, _NEVER, literal(0.0, logits.dtype)), places),
        full(places, _NEVER, logits.dtype),
        full(places, as_value(classes - 1, torch.int64), torch.int64),
        full(places, 0, torch.int64),
        full([*places, steps + 1], _NO_LABEL, torch.int32),
        full([*places, beam_width], 0, torch.int64),
    )

    def step(*tensors: Value) -> list[Value]:
        beam = _advanced(_Beam(*tensors[:-2]), *tensors[-2:])
        return [T.reshape(x, like.shape) for x, like in zip(beam, first, strict=True)]

    beam = _Beam(*control.scan(step, first, [scores, likeliest]))
    totals = beam.total[:, :top_paths]
    require_all(_is_possible(totals) | T.isnan(totals), "the search has found fewer paths than top_paths")
    found = []
    for labels in (cast(beam.paths[:, i], torch.int64) for i in range(top_paths)):
        kept = T.ne(labels, _NO_LABEL)
        found.append(packed(labels, kept & _is_new(labels) if merge_repeated else kept))
    return *(part for parts in zip(*found, strict=True) for part in parts), totals
