"""Measures each layer of the rounded program against the float one."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bridge._builder import Block, Node, Value
from bridge._builder.graph.nodes import Results
from bridge._builder.programs.program import Program
from bridge._passes.calibration import forms
from bridge._passes.calibration.observing import Batch, Runner
from bridge._passes.calibration.sites import Plan, blocks_of
from bridge._runtime.calibrated import Layer
from bridge._runtime.control_flow import If, Scan, While
from bridge._runtime.fixed_point import real
from bridge._runtime.fixed_point.kernel import integers

_MOST_WITH_LOOPS = 8  # batches, since a loop of integer kernels is slow in Python


class _Ratio:
    def __init__(self) -> None:
        self._signal = self._noise = 0.0

    def add(self, got: Tensor, expected: Tensor) -> None:
        if got.shape == expected.shape:  # a size may depend on values
            counts = expected.isfinite()  # a mask's infinities saturate on purpose
            self._signal += _energy(expected[counts])
            self._noise += _energy((got - expected)[counts])

    @property
    def decibels(self) -> float:
        ratio = self._signal / self._noise if self._noise else math.inf
        return 10 * math.log10(ratio) if ratio > 0 else -math.inf  # also if the noise is NaN


def _energy(x: Tensor) -> float:
    return x.abs().double().square().sum().item()


def measured(
    plan: Plan, rounded: Program, new: Mapping[Node, Any], batches: Sequence[Batch]
) -> tuple[list[Layer], dict[str, float]]:
    """The layers, worst first, and each output's ratio. `new` has what each node has become."""
    names = {x: name for x, name in _layer_results(plan) if x in new}
    expected: dict[Value, Tensor] = {}
    total, alone, outputs = (defaultdict[str, _Ratio](_Ratio) for _ in range(3))

    def keep(x: Value, got: Tensor) -> None:
        expected[x] = got.clone()

    def compare(ratios: dict[str, _Ratio], x: Value, got: Tensor) -> None:
        if x in expected and got.shape == expected[x].shape:  # or else the two have taken different paths
            ratios[names[x]].add(*(_as_read(plan, x, y) for y in (got, expected[x])))
            if ratios is alone:
                got.copy_(_rounded(plan, x, expected[x]))

    exact = Runner(plan.program, {x: [partial(keep, x)] for x in names})
    whole, apart = (
        Runner(rounded, {new[x]: [partial(compare, r, x)] for x in names}) for r in (total, alone)
    )
    for batch in batches[: _MOST_WITH_LOOPS if any(map(_is_long, plan.program.body.walk())) else None]:
        expected.clear()
        for name, y, got in zip(rounded.signature.outputs, exact(batch), whole(batch), strict=False):
            if y.is_floating_point():
                outputs[name].add(got, y)
        apart(batch)
    layers = [Layer(name, ratio.decibels, alone[name].decibels) for name, ratio in total.items()]
    return sorted(layers, key=lambda layer: layer.snr), {name: r.decibels for name, r in outputs.items()}


def _is_long(node: Node) -> bool:
    return node.op is While or (node.op is Scan and node.args[2][0].shape[0] != 1)


def _rounded(plan: Plan, x: Value, y: Tensor) -> Tensor:
    """The best that a layer could give, which a float layer after it may not bear either."""
    if x not in plan.result:
        return y
    grid = plan.result[x].grid
    return real(integers(y, grid), grid, y.dtype)


def _as_read(plan: Plan, x: Value, y: Tensor) -> Tensor:
    """A range that is chosen for a saturating reader leaves out what makes no difference to it."""
    reader = plan.result[x].reader if x in plan.result else None
    return y if reader is None else y.softmax(-1) if reader is torch.softmax else reader(y)


def _layer_results(plan: Plan) -> Iterator[tuple[Value, str]]:
    """The values that leave each layer, after any activation that set their range."""
    inputs = [x for x in plan.program.inputs if x in plan.result]
    for x in (*inputs, *_computed(plan.program.body)):
        if not _leaves(plan, x):
            continue
        name = forms.layer_name(x)
        while len(readers := plan.readers[x]) == 1 and _only_passes_on(plan, readers[0]):
            x = readers[0]
        yield x, name


def _only_passes_on(plan: Plan, reader: Any) -> bool:
    """What it drops may be clipped, as on the unused side of a PReLU, and is no noise."""
    if reader not in plan.sources or reader.op not in forms.PICKING or reader.op is torch.broadcast_to:
        return False
    return len(plan.sources[reader]) == 1 or reader.op in (torch.where, torch.maximum, torch.minimum)


def _leaves(plan: Plan, x: Any) -> bool:
    return any(
        not isinstance(reader, Node)
        or reader.label != x.label
        or (reader.op in forms.PICKING and _leaves(plan, reader))
        for reader in plan.readers[x]
    )


def _computed(block: Block) -> Iterator[Any]:
    """A loop counts as one layer."""
    for node in block.nodes:
        source = node.args[0] if isinstance(node.args[0], Results) else node
        if node.op is If:
            for branch in blocks_of(node):
                yield from _computed(branch)
        elif forms.is_float(node) and source.op is not If and forms.computes(source):
            yield node
