"""`bridge convert`. The result is written beside the target, and takes its place once it has been checked."""

import sys
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import bridge
from bridge._builder.programs.lift import to_program
from bridge._cli import micro, torch_files
from bridge._cli.data import read_batches, read_inputs
from bridge._cli.terminal import Exit, Outcome, progress, with_flags
from bridge._cli.verify import as_data
from bridge._errors import BridgeError, import_with_extras
from bridge._files import staged
from bridge._runtime.module import metadata_of
from bridge._runtime.signature import Port
from bridge._runtime.tokenizer import HOW
from bridge._verify import Report
from bridge._verify.comparison import compare
from bridge._verify.given import first_trial, given_arrays
from bridge._verify.pairing import open_converted
from bridge._verify.runner import CannotCheck, Refused, random_state_kept
from bridge._verify.texts import source_ports
from bridge._verify.tolerance import scale_of
from bridge._verify.torch_runner import Torch
from bridge.frontends.request import Request

SAVED_MODEL = "savedmodel"
_LAYERS_SHOWN = 10  # --json has them all


@dataclass(frozen=True)
class Job:
    source: Path
    target: Path
    suffix: str  # empty for a source folder, or else SAVED_MODEL or a file's own
    chosen: dict[str, Any]
    fuse: bool
    state: Any
    int8: bool
    opset: int | None
    lstm: Any
    check: bool
    data: Path | None
    atol: float | None
    runtime: Any = None
    calibrate: Path | None = None
    integers: dict[str, Any] = field(default_factory=dict)  # further keywords of `quantize`


class _Different(Exception):
    """Abandons the draft."""


@random_state_kept()
def run(job: Job) -> Outcome:
    if job.target.exists() and job.source.exists() and job.target.samefile(job.source):
        raise BridgeError("the target is the source; choose another name")
    if not job.suffix:
        torch_files.check_replaceable(job.target)
    inputs = read_inputs(job.data)
    with progress(f"Converting {job.source}"):
        exact = bridge.to_torch(job.source, **job.chosen, fuse=job.fuse, state=job.state)
        module, checks = exact, _Checks(job, inputs)
        if job.calibrate:
            module, inputs = _calibrated(job, exact, inputs)
            checks.describe(module.calibration_report, inputs)
        elif job.int8:
            module = bridge.quantize(exact, compute=job.chosen["compute"])
    stage = import_with_extras("bridge._exporters.tensorflow").staged if job.suffix == SAVED_MODEL else staged
    try:
        with stage(job.target.resolve()) as draft:
            with progress(f"Writing {job.target}"):
                written = _write(job, module, inputs, draft)
            with progress("Checking the result"):
                if job.runtime == "micro":
                    written, lines, checks.data["micro"] = micro.opened(written, module)
                    checks.lines += lines
                checks.run(exact, module, written)
    except _Different:
        lines = [*checks.lines, f"{job.target} was not written. To accept this, use --atol or --no-check."]
        return Outcome("\n".join(lines), {"written": None, **checks.data}, Exit.DIFFERENT)
    notes = [HOW] if metadata_of(module).tokenizer else []
    return Outcome(
        "\n".join([*checks.lines, f"Wrote {job.target}", *notes]), {"written": str(job.target), **checks.data}
    )


def _calibrated(job: Job, exact: Any, inputs: Any) -> tuple[Any, list[np.ndarray]]:
    """The module, and inputs as it takes them: those of `--data`, or else the first to calibrate."""
    ports = source_ports(program := to_program(exact))
    batches, first = read_batches(job.calibrate, ports, streams=bool(program.state))
    module = bridge.quantize(exact, calibration=batches, lstm=job.lstm, **job.integers)
    example = given_arrays(ports, inputs or first)
    for i, port in enumerate(ports):
        if grid := module.calibration_report.input_grids.get(port.name):
            limits = np.iinfo(job.integers["io"])
            example[i] = np.clip(np.round(example[i] / grid[0]) + grid[1], limits.min, limits.max).astype(
                limits.dtype
            )
    return module, example


def _write(job: Job, module: Any, inputs: Any, draft: Path) -> Any:
    """The result holds the model."""
    if job.suffix == ".onnx":
        bridge.to_onnx(module, path=draft, opset=job.opset)
    elif job.suffix == ".tflite":
        example = inputs and Torch(module).with_ids(given_arrays(source_ports(to_program(module)), inputs))
        return bridge.to_tflite(module, example or None, draft, lstm=job.lstm, runtime=job.runtime)
    elif job.suffix == SAVED_MODEL:
        bridge.to_tensorflow(module, path=draft)
    elif job.suffix == ".pt2":
        torch_files.save_program(module, _example(module, inputs), draft)
    else:
        module.to_folder(draft, torch_files.CLASS_NAME)
    return draft


def _opened(job: Job, module: Any, draft: Any) -> Any:
    if job.suffix == SAVED_MODEL:
        return import_with_extras("bridge._verify.saved_model_runner").Exported(draft, module)
    return draft if job.suffix in (".onnx", ".tflite") else torch_files.opened(draft)


class _Seeded(Torch):
    """A module that draws random numbers cannot be checked, but it can be written."""

    def reset(self) -> None:
        super().reset()
        torch.default_generator.manual_seed(0)


def _example(module: Any, inputs: Any) -> list[Tensor]:
    """Inputs that the module runs on, and then any explicit state."""
    with _Seeded(module) as runner:
        first = runner.with_ids(first_trial(runner, program := to_program(module), inputs).calls[0])
        with suppress(Refused):
            runner.run([doubled := list(map(_without_ones, program.signature.inputs, first))])
            first = doubled
        return [*map(torch.tensor, first), *runner.initial_state(first)]


def _without_ones(port: Port, x: np.ndarray) -> np.ndarray:
    """torch.export tends to fix a dynamic size whose example is 1."""
    sizes = zip(port.dims or x.shape, x.shape, strict=True)
    return np.tile(x, [2 if size == 1 and not isinstance(dim, int) else 1 for dim, size in sizes])


class _Checks:
    def __init__(self, job: Job, inputs: Any) -> None:
        self._job, self._inputs = job, inputs
        self._calibrated_inputs: Any = None
        self.lines: list[str] = []
        self.data: dict[str, Any] = {"check": None, "not_checked": None}

    def describe(self, report: Any, inputs: Any) -> None:
        self._calibrated_inputs = inputs
        self.lines.append(str(report._replace(layers=report.layers[:_LAYERS_SHOWN])))
        layers = {name: {"snr": snr, "alone": alone} for name, snr, alone in report.layers}
        self.data["calibration"] = report._asdict() | {"layers": layers}

    def run(self, exact: Any, module: Any, draft: Any) -> None:
        """int8 weights lose precision on purpose, so the steps before and after that are checked apart."""
        job = self._job
        try:
            if not job.check:
                raise CannotCheck("--no-check was given")
            written = _opened(job, module, draft)
            if not (job.int8 or job.calibrate):
                return self._require("check", "", self._against_source(written, job.atol))
            self._require("check", "Before int8: ", self._against_source(exact, job.atol))
            if job.calibrate:
                report = self._against_calibrated(module, written)
                return self._require("export_check", "The file and the calibrated module: ", report)
            if open_converted(written).rounds:
                report = self._against_source(written, job.atol)
                self._require("export_check", "With int8: ", report)
            else:
                report = compare(module, written, self._inputs, Request(), job.atol)
                self._require("export_check", "The file and the int8 module: ", report)
                report = self._against_source(written, sys.float_info.max)
                if not report.ok:  # it fails, or gives NaN or a wrong shape
                    self._require("export_check", "With int8 weights: ", report)
            errors = self.data["int8_errors"] = dict(report.errors)
            self.lines += ["With int8 weights, against the source:"]
            self.lines += [f"  {name!r}: error {error:.2g}" for name, error in errors.items()]
        except CannotCheck as error:
            self.data["not_checked"] = cause = str(error).replace(repr(str(draft)), repr(str(job.target)))
            self.lines.append(f"Not checked: {with_flags(cause)}")

    def _against_calibrated(self, module: Any, written: Any) -> Report:
        """Kernels that round in their own ways may differ by a few times the noise of the rounding itself."""
        job, inputs = self._job, self._calibrated_inputs
        report = compare(module, written, inputs, Request(), job.atol)
        has_own_kernels = job.runtime == "micro" or job.suffix in (".onnx", SAVED_MODEL)
        if report.ok or job.atol is not None or not has_own_kernels:
            return report
        with Torch(module) as runner:
            results = dict(zip(report.errors, runner.run([inputs])[0], strict=False))
        shares = {name: 4 * 10 ** (-snr / 20) for name, snr in module.calibration_report.outputs.items()}
        atol = max(
            (scale_of([results[name]]) * min(share, 0.25) for name, share in shares.items()), default=0.0
        )
        return compare(module, written, inputs, Request(), atol)

    def _against_source(self, converted: Any, atol: float | None) -> Report:
        job = self._job
        return compare(job.source, converted, self._inputs, Request(**job.chosen), atol, job.state == "reset")

    def _require(self, key: str, title: str, report: Report) -> None:
        self.data[key] = as_data(report)
        self.lines.append(f"{title}{report}")
        if not report.ok:
            raise _Different
