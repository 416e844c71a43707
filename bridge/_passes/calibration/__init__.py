"""Full-integer quantisation, with ranges from the user's data.

`spelling` leaves the calls that `forms` lists, `sites` decides what is rounded, `observing` runs the data,
`ranges` and `weights` choose the grids, `rounding` puts them in, and `measuring` makes the report.
"""

import copy
import itertools
import warnings
from collections.abc import Iterable, Mapping, Sequence

import torch

from bridge._builder.lowering.integer_flow import with_integer_ports
from bridge._builder.operations.quantization import Grid
from bridge._builder.programs.emit import to_module
from bridge._builder.programs.program import Program
from bridge._errors import BridgeError
from bridge._passes.calibration.forms import Kept, is_float, refuse_floats
from bridge._passes.calibration.measuring import measured
from bridge._passes.calibration.observing import Batch, Observations
from bridge._passes.calibration.rounding import Rounder
from bridge._passes.calibration.sites import Plan
from bridge._passes.calibration.spelling import spelled
from bridge._runtime.calibrated import CalibratedModule, Layer, Report
from bridge._runtime.fixed_point import fixed_point
from bridge._runtime.quantization import quantize, requantize

_POOR = 20.0  # dB, at which the error is a tenth of the result


def calibrated(
    program: Program,
    first: Sequence[Batch],
    rest: Iterable[Batch],
    dtype: torch.dtype,
    io: torch.dtype | None,
    keep_float: Sequence[str],
    fuses: bool,
) -> CalibratedModule:
    """The report is made on the `first` batches."""
    if any(
        node.op in (fixed_point, quantize, requantize) or "integers" in node.kwargs
        for node in program.body.walk()
    ):
        raise BridgeError("the module computes in integers already; export it, or calibrate its float model")
    kept = Kept(keep_float, program, io is None)
    program = spelled(program, kept, fuses and dtype == torch.int8)  # LiteRT has no LSTM for 16 bits
    refuse_floats(program, kept, dtype)
    plan = Plan(program, kept, dtype, io)
    rounder = Rounder(plan, Observations(plan, itertools.chain(first, rest)))
    rounded = rounder.program(program)
    for cause in rounder.unreached.values():
        warnings.warn(f"{cause}, so inputs that take its branch will raise an error", stacklevel=4)
    layers, outputs = measured(plan, rounded, rounder.replaced, first)
    _warn_of_noise(layers, outputs, dtype)
    ports = _port_grids(plan) if io else ({}, {})
    module = CalibratedModule.of(to_module(with_integer_ports(rounded, *ports)))
    grids = ({name: (grid.scale, grid.zero) for name, grid in side.items()} for side in ports)
    module.calibration_report = Report(tuple(layers), outputs, *grids)
    return copy.deepcopy(module)  # until here it shares tensors with the original


def _port_grids(plan: Plan) -> tuple[dict[str, Grid], dict[str, Grid]]:
    """State that the caller passes comes back on the same grid."""
    program = plan.program
    edges = [*program.signature.inputs, *(() if program.keeps_state else program.state)]
    inputs, outputs = (
        zip(edges, program.body.params, strict=False),
        zip(program.signature.outputs, program.outputs, strict=True),
    )
    return (
        {edge.name: plan.result[x].grid for edge, x in inputs if x in plan.result},  # type: ignore[attr-defined]
        {name: plan.site_for(None, y).grid for name, y in outputs if is_float(y)},
    )


def _warn_of_noise(layers: Sequence[Layer], outputs: Mapping[str, float], dtype: torch.dtype) -> None:
    if layers and (snr := min(outputs.values(), default=_POOR)) < _POOR:
        worst, *others = sorted(layers, key=lambda layer: layer.alone)[:5]
        noisy = [worst, *(layer for layer in others if layer.alone < _POOR)]
        listed = ", ".join(f"{layer.name!r} ({layer.alone:.0f} dB)" for layer in noisy)
        wider = "activations='int16', or " if dtype == torch.int8 else ""
        warnings.warn(
            f"in integers, an output has a signal-to-noise ratio of only {snr:.1f} dB. Most noise comes "
            f"from {listed}. Try {wider}keep_float= with such a layer and those that compute its input",
            stacklevel=5,
        )
