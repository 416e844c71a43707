"""The caller's own inputs, checked against what the source takes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from bridge._builder.programs.program import Program
from bridge._errors import BridgeError
from bridge._runtime.signature import TEXT, Port
from bridge._runtime.tokenizer import as_texts
from bridge._verify.reading import Reading
from bridge._verify.runner import CannotCheck, Refused, Runner, numpy_dtype
from bridge._verify.samples import Sampler, Trial, is_random
from bridge._verify.texts import source_ports, text_trials
from bridge._verify.torch_runner import to_array
from bridge._verify.values import CALLS


def first_trial(source: Runner, program: Program, inputs: Any) -> Trial:
    """On the caller's inputs if there are any, and else on generated ones."""
    if inputs is None and program.metadata.tokenizer is None:
        return Sampler(source, Reading(program)).first
    return unsampled_trials(source, program, inputs)[0]


def unsampled_trials(source: Runner, program: Program, inputs: Any) -> list[Trial]:
    """On the caller's inputs, or else on generated text."""
    if inputs is None and (tokenizer := program.metadata.tokenizer):
        return text_trials(source, program, tokenizer)
    return [given_trial(source, source_ports(program), inputs)]


def given_trial(source: Runner, ports: Sequence[Port], inputs: Any) -> Trial:
    """Every call gets the same."""
    calls = [given_arrays(ports, inputs)] * CALLS
    try:
        if is_random(source, trial := Trial(calls, source.run(calls))):
            raise CannotCheck("the source's results are random")
        return trial
    except Refused as error:
        raise CannotCheck(f"{source.runtime} cannot run the source on these inputs: {error}") from error


def given_arrays(ports: Sequence[Port], inputs: Any) -> list[np.ndarray]:
    """`inputs` is one array, a sequence of them, or a mapping from names."""
    names = [port.name for port in ports]
    if isinstance(inputs, Mapping):
        if missing := [name for name in names if name not in inputs]:
            raise BridgeError(f"input {missing[0]!r} is missing; the inputs given are {list(inputs)}")
        inputs = [inputs[name] for name in names]
    elif not isinstance(inputs, tuple | list) or _is_one_text(ports, inputs):
        inputs = [inputs]
    if len(inputs) != len(names):
        raise BridgeError(f"got {len(inputs)} inputs, and the model takes {len(names)}: {names}")
    return list(map(_checked, ports, inputs))


def _is_one_text(ports: Sequence[Port], inputs: Sequence[Any]) -> bool:
    """Whether the list is the only input's batch."""
    if len(ports) != 1 or ports[0].dtype != TEXT:
        return False
    return len(inputs) != 1 or (ports[0].dims != () and isinstance(inputs[0], str | bytes))


def _checked(port: Port, value: Any) -> np.ndarray:
    """NumPy's defaults are float64 and int64, so a wider type is narrowed, if integers survive that."""
    if port.dtype == TEXT:
        return as_texts(port, value)
    x, dtype = to_array(value) if isinstance(value, Tensor) else np.asarray(value), numpy_dtype(port.dtype)
    numeric = x.dtype.kind in "biuf" or x.dtype.kind == dtype.kind
    fits = numeric and (dtype.kind in "fc" or (x.dtype.kind != "f" and np.array_equal(x.astype(dtype), x)))
    if port.dims is not None:
        sizes = zip(x.shape, port.dims, strict=False)
        fits = fits and x.ndim == len(port.dims) and all(a == b for a, b in sizes if isinstance(b, int))
    if not fits:
        raise BridgeError(f"input {port.name!r} must be {port}, not {x.dtype}{list(x.shape)}")
    return x.astype(dtype)
