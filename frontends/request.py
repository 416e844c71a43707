"""What the caller asks of a frontend, and how a frontend reports what it cannot convert."""

import difflib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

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

    def ports(self, declared: Sequence[Port]) -> tuple[Port, ...]:
        """The inputs as the source declares them, overridden by `shapes`."""
        check_names(self.shapes, [port.name for port in declared], "input")
        return tuple(_overridden(p, self.shapes[p.name]) if p.name in self.shapes else p for p in declared)


def _overridden(port: Port, shape: Sequence[int | None]) -> Port:
    """A fixed batch size stays for now: the graph may have baked it in, and a later pass frees it."""
    if port.dims and len(shape) == len(port.dims) and isinstance(port.dims[0], int):
        shape = [port.dims[0], *shape[1:]]
    return port._replace(dims=tuple(shape))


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
