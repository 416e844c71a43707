"""What the caller asks of a frontend, and how a frontend reports what it cannot convert."""

import difflib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from bridge._errors import BridgeError
from bridge._runtime.signature import Port

_NAMES_SHOWN = 8


@dataclass(frozen=True)
class Request:
    inputs: Sequence[str] | None = None
    outputs: Sequence[str] | None = None
    shapes: Mapping[str, Sequence[int | None]] = field(default_factory=dict)
    signature: str | None = None
    compute: str = "float"
    weights: Path | None = None  # a file that holds them apart from the model
    batch_axis: int = 0

    def ports(self, declared: Sequence[Port]) -> tuple[Port, ...]:
        """The inputs as the source declares them, overridden by `shapes`.

        A fixed batch size stays for now: the graph may have baked it in, and a later pass frees it.
        """
        check_names(self.shapes, [port.name for port in declared], "input")
        ports, batch = [], None
        changes = {port.name: self._changes(port) for port in declared}
        for port in declared:
            batch = batch or changes[port.name].get(self.batch_axis)
        for port in declared:
            if port.name in self.shapes:
                dims = list(self.shapes[port.name])
                # Other inputs may hold the batch elsewhere, as a state of [layers, batch, cells] does.
                axes = [axis for axis, change in changes[port.name].items() if change == batch]
                if batch and axes:
                    dims[self.batch_axis if self.batch_axis in axes else axes[0]] = batch[0]
                port = port._replace(dims=tuple(dims))
            ports.append(port)
        return tuple(ports)

    def _changes(self, port: Port) -> dict[int, tuple[int, int | None]]:
        """The old and new size of each fixed axis that `shapes` changes."""
        wanted = self.shapes.get(port.name, ())
        pairs = zip(port.dims, wanted, strict=True) if port.dims and len(port.dims) == len(wanted) else ()
        return {
            axis: (old, new) for axis, (old, new) in enumerate(pairs) if isinstance(old, int) and old != new
        }


def check_names(wanted: Collection[str], available: Collection[str], what: str) -> None:
    for name in wanted:
        if name not in available:
            few = len(available) <= _NAMES_SHOWN
            close = list(available) if few else difflib.get_close_matches(name, available, cutoff=0.3)
            raise BridgeError(
                f"the model has no {what} {name!r}; {'it has' if few else 'the nearest are'} {close}"
            )


class Problems:
    """Collects every node that cannot be converted, so that one error can list them all."""

    def __init__(self) -> None:
        self.nodes: dict[tuple[str, str], dict[str, None]] = {}  # by op and cause, in order

    def add(self, op: str, cause: str, node: str) -> None:
        self.nodes.setdefault((op, cause), {})[node] = None

    def raise_any(self) -> None:
        if self.nodes:
            raise CannotConvert(self)


class CannotConvert(BridgeError):
    def __init__(self, problems: Problems) -> None:
        self.problems = problems
        lines = ["the model cannot be converted:"]
        for (op, cause), nodes in problems.nodes.items():
            more = f" and {len(nodes) - _NAMES_SHOWN} more" if len(nodes) > _NAMES_SHOWN else ""
            where = ", ".join(map(repr, list(nodes)[:_NAMES_SHOWN])) + more
            lines.append(f"  {_printable(op)} at {where}: {_printable(cause)}")
        super().__init__("\n".join(lines))

    def __reduce__(self) -> tuple[type, tuple[Problems]]:
        return type(self), (self.problems,)


def _printable(text: str) -> str:
    """Names from a file must not reach a terminal as control characters."""
    return text if text.isprintable() else repr(text)
