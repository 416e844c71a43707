"""Remembers what each trial found, for this process and in the user's cache."""

import hashlib
from collections.abc import Callable, Hashable
from functools import cache
from pathlib import Path

import torch

from bridge import triton_kernels
from bridge._files import cached
from bridge._runtime import probes
from bridge.triton_kernels import devices

_known: dict[tuple[torch.device, Hashable], str] = {}


def known(device: torch.device, question: Hashable) -> str | None:
    """Only what this process has settled, which has therefore compiled and loaded its kernels."""
    return _known.get((device, question))


def overrule(device: torch.device, question: Hashable, verdict: str) -> None:
    """For this process alone."""
    _known[device, question] = verdict


def settle(device: torch.device, question: Hashable, trial: Callable[[], str]) -> str:
    verdict = cached("gpu", repr((_machine(device), question)), lambda: trial().encode(errors="replace"))
    return _known.setdefault((device, question), verdict.decode())


@cache
def _machine(device: torch.device) -> tuple[object, ...]:
    """All that a verdict depends on, besides its question."""
    packages = Path(triton_kernels.__file__).parent, Path(__file__).parent
    files = [file for package in packages for file in sorted(package.glob("*.py"))]
    source = [file.read_text("utf-8") for file in (*files, Path(probes.__file__))]
    versions = torch.__version__, torch.backends.cudnn.version()
    return devices.describe(device), *versions, hashlib.sha256("".join(source).encode()).hexdigest()
