"""`bridge.inspect`: what a model holds, and what converting it would do."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from bridge import _conversion
from bridge._builder import Dim
from bridge._builder.programs import ties
from bridge._passes.recognition import Finding
from bridge._runtime.signature import Port
from bridge.frontends import formats
from bridge.frontends.request import CannotConvert, Request


class Obstacle(NamedTuple):
    """The nodes that cannot be converted for one cause."""

    op: str
    cause: str
    nodes: tuple[str, ...]

    def __str__(self) -> str:
        more = f" and {len(self.nodes) - 1} more" if self.nodes[1:] else ""
        return f"{self.op} at {self.nodes[0]!r}{more}: {self.cause}"


@dataclass(frozen=True)
class Summary:
    """Of a model that cannot be converted, only `ops` and `unsupported` are known."""

    inputs: tuple[Port, ...] = ()
    outputs: tuple[Port, ...] = ()
    state: tuple[Port, ...] = ()
    ops: Mapping[str, int] = field(default_factory=dict)  # the source's, the commonest first
    unsupported: tuple[Obstacle, ...] = ()
    recurrences: tuple[Finding, ...] = ()
    weight_count: int = 0  # elements in the converted module's state_dict()
    weight_bytes: int = 0
    ids: tuple[Port, ...] = ()  # what a text model takes after its tokenizer

    def __str__(self) -> str:
        ports = {"Inputs": self.inputs, "As ids": self.ids, "Outputs": self.outputs, "State": self.state}
        sections: dict[str, Iterable[object]] = {
            **{title: [f"{port.name}: {port}" for port in found] for title, found in ports.items()},
            "Weights": [f"{self.weight_count:,} values, {self.weight_bytes:,} bytes"]
            * bool(self.weight_count),
            "Ops": [f"{op}: {count}" for op, count in self.ops.items()],
            "Recurrences": self.recurrences,
            "Unsupported": self.unsupported,
        }
        lines = []
        for title, entries in sections.items():
            # Names from a file must not reach a terminal as control characters.
            texts = [text if text.isprintable() else repr(text) for text in map(str, entries)]
            lines += [title, *(f"  {text}" for text in texts)] if texts else []
        return "\n".join(lines)


def summarise(model: Any, request: Request, fuse: bool, state: str) -> Summary:
    try:
        program, findings = _conversion.convert_with_findings(model, request, fuse, state)
    except CannotConvert as error:
        obstacles = tuple(Obstacle(*key, tuple(nodes)) for key, nodes in error.problems.nodes.items())
        return Summary(ops=_by_count(formats.op_counts(model, request.weights)), unsupported=obstacles)
    weights, tokenizer = ties.stored(program.body.captures), program.metadata.tokenizer
    outputs = zip(program.signature.outputs, program.outputs, strict=True)
    return Summary(
        inputs=tokenizer.ports if tokenizer else program.signature.inputs,
        ids=program.signature.inputs if tokenizer else (),
        outputs=tuple(Port(name, x.dtype, _declared(x.dims)) for name, x in outputs),
        state=tuple(Port(slot.name, slot.initial.dtype, _declared(slot.shape)) for slot in program.state),
        ops=_by_count(formats.op_counts(model, request.weights)),
        recurrences=tuple(findings),
        weight_count=sum(x.tensor.numel() for x in weights),
        weight_bytes=sum(x.tensor.nbytes for x in weights),
    )


def _by_count(counts: Counter[str]) -> Mapping[str, int]:
    return dict(counts.most_common())


def _declared(dims: Sequence[Dim] | None) -> tuple[int | None, ...] | None:
    return None if dims is None else tuple(dim if isinstance(dim, int) else None for dim in dims)
