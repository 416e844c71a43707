"""Remembers what each trial found, for this process and in the user's cache."""

import hashlib
import json
import os
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

from bridge import triton_kernels
from bridge._errors import BridgeError
from bridge._files import staged
from bridge.triton_kernels import devices

_known: dict[tuple[torch.device, Hashable], str] = {}


def folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "bridge", "gpu")


def known(device: torch.device, question: Hashable) -> str | None:
    """Only what this process has settled, which has therefore compiled and loaded its kernels."""
    return _known.get((device, question))


def overrule(device: torch.device, question: Hashable, verdict: str) -> None:
    """For this process alone."""
    _known[device, question] = verdict


def settle(device: torch.device, question: Hashable, trial: Callable[[], str]) -> str:
    """Each verdict has a file of its own, moved into place whole, so that processes need no lock."""
    name = _digest(repr((_machine(device), question)))
    if (verdict := _read(path := folder() / f"{name}.json")) is None:
        verdict = trial()
        with suppress(OSError, BridgeError):
            path.parent.mkdir(parents=True, exist_ok=True)
            with staged(path) as draft:
                draft.write_text(json.dumps([verdict, _digest(name + verdict)]))
    return _known.setdefault((device, question), verdict)


def _read(path: Path) -> str | None:
    with suppress(OSError, ValueError, TypeError):
        verdict, seal = json.loads(path.read_bytes())
        return verdict if seal == _digest(path.stem + verdict) else None
    return None


@cache
def _machine(device: torch.device) -> tuple[object, ...]:
    """All that a verdict depends on, besides its question."""
    packages = Path(triton_kernels.__file__).parent, Path(__file__).parent
    source = [file.read_text("utf-8") for package in packages for file in sorted(package.glob("*.py"))]
    versions = torch.__version__, torch.backends.cudnn.version()
    return devices.describe(device), *versions, _digest("".join(source))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:32]
