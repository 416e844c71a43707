"""Replaces a scan whose layers have been proved with one call for each.

Before: `h, c, y = scan(cell, [h0, c0], [x])`. After: `y, h, c = lstm(x, h0, c0)`.
"""

from collections import defaultdict

import torch

from bridge._builder import T, Value
from bridge._builder.graph import scope
from bridge._builder.operations.tensors import cast, require
from bridge._passes.recognition.calls import Run, Skipping, record_layer
from bridge._passes.recognition.contents import counts_steps, is_all_zero
from bridge._passes.recognition.graph import effects
from bridge._passes.recognition.loops import Loop, LoopLayer, Slot
from bridge._passes.recognition.plan import PlannedRewriter
from bridge._passes.recognition.spans import of_rank
from bridge._passes.recognition.timeline import Timeline


def unlooped(loop: Loop, layers: list[LoopLayer], rewriter: PlannedRewriter) -> tuple[Value | None, ...]:
    """The scan's results, with None for those that are not in use."""
    timeline = Timeline(loop, rewriter)
    last: dict[Value, Value] = {}
    states: dict[Value, dict[Slot, Value]] = defaultdict(dict)
    for layer in layers:
        with scope.labelled(layer.step.output.label):
            run = _run(layer, timeline, last)
        for slot, final in zip(layer.slots, run.finals, strict=True):
            states[slot.param][slot] = of_rank(final, slot.span.value.ndim)
    last |= {param: _packed(parts) for param, parts in states.items()}
    for assertion in effects(loop.body):
        condition, message = assertion.args
        if (holds := timeline.fixed(condition)) is None:
            holds = T.eq(T.sum(cast(~timeline.sequence(condition), torch.int64), [0]), 0)
        require(holds, message)

    params, results = list(loop.following), loop.body.results
    others = [i for i in loop.used if i >= len(params) or params[i] not in last]
    rest = timeline.finish(
        [params[i] for i in others if i < len(params)], [results[i] for i in others if i >= len(params)]
    )
    found = {i: last[param] for i, param in enumerate(params) if param in last}
    found |= zip(others, rest, strict=True)
    return tuple(found.get(i) for i in range(len(results)))


def _run(layer: LoopLayer, timeline: Timeline, last: dict[Value, Value]) -> Run:
    """Records the call, and hands its outputs to `timeline` and the outputs that it holds to `last`."""
    step, loop, new = layer.step, timeline.loop, timeline.rewriter.new
    inputs = [span.of(timeline.sequence(span.value)) for span in step.inputs]
    initial = [_unpacked(slot, new(loop.initial[slot.param])) for slot in layer.slots]
    skipping = Skipping()
    if layer.mask:
        runs = of_rank(timeline.sequence(layer.mask.value), step.output.ndim, 1)
        runs = ~runs if layer.mask.negated else runs
        lengths = _lengths(layer, timeline)
        skipping = Skipping(runs if lengths is None else None, lengths, layer.repeats)
    run = record_layer(step, timeline.fixed, inputs, initial, skipping)
    y = run.outputs
    for node in layer.outputs:
        timeline.provide(node, of_rank(y, node.ndim, 1))
    for size, axis in layer.rows.items():
        timeline.provide(size, y.shape[1 + axis])
    for node in layer.zeroed:
        timeline.provide(node, T.where(runs, y, 0.0) if layer.repeats else y)
    for node, param in layer.held.items():
        start, counts = new(loop.initial[param]), cast(runs, torch.int64)
        if layer.repeats:
            timeline.provide(node, y if is_all_zero(start) else T.where(T.cumsum(counts, 0) > 0, y, start))
        same_start = is_all_zero(start) and is_all_zero(initial[0])
        last[param] = run.finals[0] if same_start else T.where(T.sum(counts, [0]) > 0, run.finals[0], start)
    return run


def _lengths(layer: LoopLayer, timeline: Timeline) -> Value | None:
    if layer.length is None or layer.step.output.ndim != 2:
        return None
    step, lengths = layer.length
    return timeline.fixed(lengths) if counts_steps(timeline.sequence(step)) else None


def _unpacked(slot: Slot, carried: Value) -> Value:
    return slot.span.of(T.select(carried, *slot.place) if slot.place else carried)


def _packed(parts: dict[Slot, Value]) -> Value:
    slices = defaultdict(list)
    for slot in sorted(parts, key=lambda slot: (slot.place or (), slot.span.start)):
        slices[slot.place].append(parts[slot])
    joined, place = [T.cat(columns, -1) for columns in slices.values()], next(iter(slices))
    return T.stack(joined, place[0]) if place else joined[0]
