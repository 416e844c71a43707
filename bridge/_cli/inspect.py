"""`bridge inspect`."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import bridge
from bridge._builder.programs.lift import to_program
from bridge._cli.drawing import drawn
from bridge._cli.terminal import Exit, Outcome, with_flags
from bridge._files import staged
from bridge._runtime.signature import Port


def run(model: Path, chosen: dict[str, Any], svg: Path | None) -> Outcome:
    summary = bridge.inspect(model, **chosen)
    lines = [with_flags(str(summary))]
    if svg is not None and summary.unsupported:
        lines.append(f"{svg} was not drawn, because the model cannot be converted.")
    elif svg is not None:
        module: Any = bridge.to_torch(model, **chosen)
        with staged(svg) as draft:
            draft.write_bytes(drawn(to_program(module)))
        lines.append(f"Wrote {svg}")
    data = {
        **{key: list(map(_port, getattr(summary, key))) for key in ("inputs", "ids", "outputs", "state")},
        "weight_count": summary.weight_count,
        "weight_bytes": summary.weight_bytes,
        "ops": dict(summary.ops),
        "recurrences": list(map(asdict, summary.recurrences)),
        "unsupported": [obstacle._asdict() for obstacle in summary.unsupported],
    }
    return Outcome("\n".join(lines), data, Exit.FAILED if summary.unsupported else Exit.OK)


def _port(port: Port) -> dict[str, Any]:
    shape = port.dims and [dim if isinstance(dim, int) else None for dim in port.dims]
    return {"name": port.name, "dtype": str(port.dtype).removeprefix("torch."), "shape": shape}
