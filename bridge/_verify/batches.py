"""Lets a source check a converted model that takes other sizes: another batch, or one shape only."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from bridge._builder import Value
from bridge._builder.programs.program import rewrite
from bridge._errors import BridgeError
from bridge._passes.batch import IsTime, free_batch
from bridge._passes.recognition import fuse_recurrences
from bridge._verify.pairing import Pair
from bridge._verify.runner import Arrays, Calls, CannotCheck, Replaying, Runner
from bridge.frontends.request import Request


def with_converted_batch(pair: Pair, request: Request) -> Pair:
    """The pair as it is, unless the converted model has another batch size and the rows are independent."""
    ports, axes, sizes = pair.program.signature.inputs, {}, set()
    for i, (port, taken) in enumerate(zip(ports, pair.converted.dims or [None] * len(ports), strict=False)):
        wanted = request.shapes.get(port.name, taken) or ()
        for axis, (old, new) in enumerate(zip(port.dims or (), wanted, strict=False)):
            if isinstance(old, int) and old != new:
                axes[i] = axis
                sizes.add((old, new if isinstance(new, int) else None))
    if len(sizes) == 1:
        ((old, new),) = sizes
        with suppress(BridgeError, IsTime):
            fused = fuse_recurrences(pair.program)[0]
            freed = free_batch(fused, {ports[i].name: axis for i, axis in axes.items()}, new)
            found = [_batch_axes(*both, old) for both in zip(fused.outputs, freed.outputs, strict=True)]
            if all(len(one) == 1 for one in found):
                source = _InParts(pair.source, old, axes, [axis for (axis,) in found])
                return pair._replace(source=source, program=freed)
    require_own_shapes(pair, request)
    return pair


def with_static_sizes(pair: Pair) -> Pair:
    if not pair.converted.is_static:
        return pair
    signature, shapes = pair.program.signature, pair.converted.dims or ()
    ports = tuple(
        port._replace(dims=tuple(dims or ())) for port, dims in zip(signature.inputs, shapes, strict=True)
    )
    return pair._replace(program=rewrite(replace(pair.program, signature=signature._replace(inputs=ports))))


def require_own_shapes(pair: Pair, request: Request) -> None:
    for port in pair.program.signature.inputs:
        for size, wanted in zip(port.dims or (), request.shapes.get(port.name, ()), strict=False):
            if wanted is not None and size != wanted:
                raise CannotCheck(f"the source takes {port.name!r} only as {port}")


def _batch_axes(old: Value, new: Value, size: int) -> list[int]:
    pairs = enumerate(zip(old.dims or (), new.dims or (), strict=False))
    return [axis for axis, (before, after) in pairs if before == size and after != size]


class _InParts(Replaying):
    """Runs `size` rows at a time, and fills the last part with rows that it has seen."""

    def __init__(self, runner: Runner, size: int, inputs: Mapping[int, int], outputs: Sequence[int]) -> None:
        super().__init__(runner)
        self._size, self._inputs, self._outputs = size, inputs, outputs  # the batch axis of each

    def run(self, calls: Calls) -> Calls:
        count = next(calls[0][i].shape[axis] for i, axis in self._inputs.items())
        parts = [
            self._runner.run([self._part(inputs, start) for inputs in calls])
            for start in range(0, max(count, 1), self._size)
        ]
        return [
            [
                np.concatenate([part[call][i] for part in parts], axis).take(np.arange(count), axis)
                for i, axis in enumerate(self._outputs)
            ]
            for call in range(len(calls))
        ]

    def _part(self, inputs: Arrays, start: int) -> Arrays:
        rows = np.arange(start, start + self._size)
        return [
            x.take(rows, self._inputs[i], mode="wrap") if i in self._inputs else x
            for i, x in enumerate(inputs)
        ]

    def other_kernels(self) -> Sequence[Runner]:
        others = self._runner.other_kernels()
        return [_InParts(other, self._size, self._inputs, self._outputs) for other in others]
