"""`bridge doctor`."""

import platform
from collections.abc import Callable, Iterator
from functools import partial
from importlib import metadata
from itertools import product
from types import ModuleType
from typing import Any, NamedTuple

import torch
from llvmlite import binding

from bridge._calls import GruCall, LstmCall
from bridge._cli.terminal import Exit, Outcome
from bridge._errors import imported
from bridge._runtime import backward_reference, probes, reference
from bridge._runtime.backward import differentiable_fields, through_the_reference
from bridge._runtime.gpu import cudnn

_Call = LstmCall | GruCall
_Checks = dict[str, Callable[[], str]]  # by direction; each gives a fault, or nothing

_PACKAGES = "bridge torch triton numba llvmlite numpy onnx onnxruntime tensorflow keras ai-edge-litert"
_VECTOR_FEATURES = ("sse4", "avx", "fma", "amx", "neon", "dotprod", "i8mm", "sve")
_WEIGHTS = "float weights", "int8 weights"
_CPU = torch.device("cpu")


class _Backend(NamedTuple):
    name: str
    device: torch.device
    checks: Callable[[str, _Call], _Checks] | None
    why_not: str | None = None
    weights: tuple[str, ...] = _WEIGHTS
    layers: tuple[tuple[torch.dtype, int], ...] = ((torch.float32, 20),)  # dtype and hidden size


def run() -> Outcome:
    installed = {
        package.name.lower().replace("_", "-"): package.version for package in metadata.distributions()
    }
    versions = {"python": platform.python_version(), "system": platform.platform()}
    versions |= {name: installed[name] for name in _PACKAGES.split() if name in installed}
    features = [name for name, has in binding.get_host_cpu_features().items() if has]
    cpu = {
        "name": binding.get_host_cpu_name(),
        "vector_features": sorted(name for name in features if name.startswith(_VECTOR_FEATURES)),
    }
    devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    gpus, backends = list(map(_described, devices)), list(map(_examined, _backends(devices)))

    lines = [", ".join(f"{name} {version}" for name, version in versions.items())]
    lines.append(f"CPU: {cpu['name']}, with {' '.join(cpu['vector_features'])}")
    lines += [f"GPU: {', '.join(f'{k} {v}' for k, v in gpu.items())}" for gpu in gpus] or ["GPU: none"]
    for backend in backends:
        lines += ["", *_lines(backend)]
    passed = not any(check["fault"] for backend in backends for check in backend["checks"])
    data = {"versions": versions, "cpu": cpu, "gpus": gpus, "backends": backends, "passed": passed}
    return Outcome("\n".join(lines), data, Exit.OK if passed else Exit.DIFFERENT)


def _lines(backend: dict[str, Any]) -> Iterator[str]:
    title = f"{backend['name']} on {backend['device']}"
    yield f"{title} cannot run: {backend['why_not']}" if backend["why_not"] else title
    rows: dict[str, list[str]] = {}
    for check in backend["checks"]:
        result = f"FAILS ({check['fault']})" if check["fault"] else "passes"
        rows.setdefault(check["layer"], []).append(f"{check['direction']} {result}")
    yield from (f"  {layer:44}{', '.join(results)}" for layer, results in rows.items())


def _described(device: torch.device) -> dict[str, Any]:
    card = torch.cuda.get_device_properties(device)
    facts: dict[str, Any] = {
        "device": str(device),
        "name": card.name,
        "capability": f"{card.major}.{card.minor}",
    }
    facts |= {"memory_mib": card.total_memory >> 20, "cudnn": torch.backends.cudnn.version()}
    kernels = imported("bridge.triton_kernels.devices")
    return (
        facts if isinstance(kernels, str) or kernels.why_not_on(device) else kernels.describe(device) | facts
    )


def _backends(gpus: list[torch.device]) -> Iterator[_Backend]:
    yield _Backend("reference", _CPU, partial(_on_the_cpu, reference, backward_reference))
    if isinstance(kernels := imported("bridge._cpu_kernels"), str):
        yield _Backend("cpu", _CPU, None, kernels)
    else:
        yield _Backend(
            "cpu", _CPU, partial(_on_the_cpu, kernels, kernels), weights=(*_WEIGHTS, "int8 compute")
        )
    for device in gpus or [_CPU]:
        trials = imported("bridge._runtime.gpu.trials")
        why_not = trials if isinstance(trials, str) else trials.devices.why_not_on(device)
        triton = _Backend("triton", device, partial(_on_triton, trials), why_not)
        if device == _CPU:
            yield triton._replace(why_not=why_not and (trials if why_not is trials else "there is no GPU"))
        else:  # a layer in one program, and one in slices that meet at the barrier
            layers = (torch.float32, 20), (torch.float16, 200)
            yield triton._replace(layers=layers)
            yield _Backend("cudnn", device, _on_cudnn, layers=layers)


def _examined(backend: _Backend) -> dict[str, Any]:
    checks = []
    if backend.checks and not backend.why_not:
        for op, weights, (dtype, hidden) in product(("lstm", "gru"), backend.weights, backend.layers):
            layer = f"{op}, hidden {hidden}, {str(dtype).removeprefix('torch.')}, {weights}"
            found = backend.checks(op, _probe(op, weights, hidden, backend.device, dtype))
            checks += [
                {"layer": layer, "direction": way, "fault": check() or None} for way, check in found.items()
            ]
    return {"name": backend.name, "device": str(backend.device), "why_not": backend.why_not, "checks": checks}


def _on_the_cpu(forward: ModuleType, backward: ModuleType, op: str, probe: _Call) -> _Checks:
    unwind, wanted = getattr(backward, f"unwind_{op}"), differentiable_fields(probe)
    return {
        "forward": partial(
            probes.fault_of, probes.check_forward, op, getattr(forward, op), probe, True, False
        ),
        "backward": partial(probes.fault_of, probes.check_backward, op, unwind, probe, wanted, False),
    }


def _on_triton(trials: Any, op: str, probe: _Call) -> _Checks:
    def forward() -> str:
        return trials.forward_fault(op, probe, taped=False) or trials.forward_fault(op, probe, taped=True)

    return {
        "forward": forward,
        "backward": partial(trials.backward_fault, op, probe, differentiable_fields(probe)),
    }


def _on_cudnn(op: str, probe: _Call) -> _Checks:
    def backward() -> None:
        grads, wanted = probes.seeded_grads(probe), differentiable_fields(probe)
        expected = through_the_reference(op, probes.in_float64(probe), [g.double() for g in grads], wanted)
        probes.compare(probe, True, cudnn.gradients(probe, grads, wanted), expected)

    return {
        "forward": partial(probes.fault_of, probes.check_forward, op, cudnn.run, probe, False, True),
        "backward": partial(probes.fault_of, backward),
    }


def _probe(op: str, weights: str, hidden: int, device: torch.device, dtype: torch.dtype) -> _Call:
    new, rows = partial(torch.empty, device=device, dtype=dtype), hidden * (4 if op == "lstm" else 3)
    fields: dict[str, Any] = {"x": new(1, 1, 24), "h0": new(1, 1, hidden)}
    for name, columns in (("w_ih", 24), ("w_hh", hidden)):
        fields[name] = [new(rows, columns, dtype=dtype if weights == "float weights" else torch.int8)]
        fields[f"{name}_scale"] = None if weights == "float weights" else [new(rows)]
    fields["compute"] = "int8" if weights == "int8 compute" else "float"
    if op == "lstm":
        return probes.seeded_like(LstmCall(**fields, bias=[new(rows)], c0=fields["h0"]), probes.STEPS, 5)
    return probes.seeded_like(GruCall(**fields, bias_ih=[new(rows)], bias_hh=[new(rows)]), probes.STEPS, 5)
