"""`bridge verify`."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from bridge._cli import torch_files
from bridge._cli.data import read_inputs
from bridge._cli.terminal import Exit, Outcome
from bridge._errors import BridgeError
from bridge._verify import Report, verify
from bridge.frontends.formats import blamed


def run(
    source: Path,
    converted: Path,
    signature: str | None,
    data: Path | None,
    atol: float | None,
    trust_code: bool,
    weights: Path | None = None,
) -> Outcome:
    model: Any = converted
    if converted.suffix.lower() == ".pt2" or (converted / "module.py").is_file():
        with blamed(converted):
            if not trust_code:
                raise BridgeError("loading it runs the code in it; if you trust that, add --trust-code")
            model = torch_files.opened(converted)
    report = verify(source, model, read_inputs(data), weights=weights, signature=signature, atol=atol)
    return Outcome(str(report), as_data(report), Exit.OK if report.ok else Exit.DIFFERENT)


def as_data(report: Report) -> dict[str, Any]:
    return {"ok": report.ok, **asdict(report)}
