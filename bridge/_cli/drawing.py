"""Draws a program as SVG: a box for each call, in rows from the inputs down to the outputs."""

import itertools
import operator
import statistics
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from xml.etree.ElementTree import Element, SubElement, tostring

from bridge._builder import Block, Constant, Node, Size, Value
from bridge._builder.graph.nodes import Results
from bridge._builder.programs.program import Program
from bridge._cli.terminal import printable
from bridge._runtime import recurrent_ops

_WIDTH, _HEIGHT, _GAP, _LINE = 220, 56, 28, 15
_CHARACTERS = 30  # to a line
_STYLE = """
rect { fill: #f4f4f5; stroke: #71717a }  .port rect { fill: #dbeafe }  .recurrent rect { fill: #fde68a }
text { font: 11px monospace; text-anchor: middle }  text:first-of-type { font-weight: bold }
path { fill: none; stroke: #a1a1aa }
"""


@dataclass(eq=False)
class _Box:
    lines: list[str]
    kind: str
    sources: list["_Box"] = field(default_factory=list)
    row: int = 0
    x: float = 0.0

    @property
    def y(self) -> float:
        return _GAP + self.row * (_HEIGHT + _GAP)


def drawn(program: Program) -> bytes:
    boxes = _boxes(program)
    _place(boxes)
    size = {
        "width": max(b.x for b in boxes) + _WIDTH + _GAP,
        "height": max(b.y for b in boxes) + _HEIGHT + _GAP,
    }
    svg = Element("svg", {key: f"{x:.0f}" for key, x in size.items()}, xmlns="http://www.w3.org/2000/svg")
    svg.set("style", "background: white")
    SubElement(svg, "style").text = _STYLE
    for box in boxes:
        for source in box.sources:
            SubElement(svg, "path", d=_edge(source, box))
    for box in boxes:
        group = SubElement(svg, "g", {"class": box.kind}, transform=f"translate({box.x:.0f} {box.y:.0f})")
        SubElement(group, "title").text = "\n".join(map(printable, box.lines))
        SubElement(group, "rect", width=str(_WIDTH), height=str(_HEIGHT), rx="6")
        for i, line in enumerate(map(printable, box.lines), 1):
            text = SubElement(group, "text", x=str(_WIDTH // 2), y=str(i * _LINE + 2))
            text.text = line if len(line) <= _CHARACTERS else f"…{line[1 - _CHARACTERS :]}"
    return tostring(svg, encoding="utf-8")


def _boxes(program: Program) -> list[_Box]:
    """In order. Weights and sizes are left out, and a loop or branch is one box."""
    inputs, outputs = program.signature
    titles = [*(("input", port.name) for port in inputs), *(("state", slot.name) for slot in program.state)]
    made: dict[Node, _Box] = {
        x: _Box([*title, repr(x)], "port") for x, title in zip(program.body.params, titles, strict=True)
    }
    for node in program.body.nodes:
        if node.op is operator.getitem and isinstance(node.args[0], Results):
            made[node] = made[node.args[0]]
        elif isinstance(node, Value | Results):
            recurrent = node.op in (recurrent_ops.lstm, recurrent_ops.gru)
            sources = [made[x] for x in node.inputs if not isinstance(x, Constant | Size)]
            made[node] = _Box(
                _lines(node), "recurrent" if recurrent else "call", list(dict.fromkeys(sources))
            )
    titles = [*(("output", name) for name in outputs), *(("next state", slot.name) for slot in program.state)]
    ends = zip(program.body.results, titles, strict=True)
    last = [_Box([*title, repr(x)], "port", [made[x]] if x in made else []) for x, title in ends]
    return [*dict.fromkeys(made.values()), *last]


def _lines(node: Value | Results) -> list[str]:
    inner = Counter(_name(call) for block in node.args if isinstance(block, Block) for call in block.walk())
    holds = "".join(f", {inner[name]} {name}" for name in ("lstm", "gru") if inner[name])
    title = f"{_name(node)} of {inner.total()} calls{holds}" if inner else _name(node)
    return [title, node.label, ", ".join(map(repr, node.values if isinstance(node, Results) else [node]))]


def _name(node: Node) -> str:
    return getattr(node.op, "function", node.op).__name__.partition(".")[0]


def _place(boxes: list[_Box]) -> None:
    """Each box goes under the middle of those that it reads, as far as its row has room."""
    rows = defaultdict(list)
    for box in boxes:
        box.row = max((source.row + 1 for source in box.sources), default=0)
        rows[box.row].append(box)
    for _, row in sorted(rows.items()):
        for box in row:
            box.x = statistics.fmean([source.x for source in box.sources] or [0])
        row.sort(key=operator.attrgetter("x"))
        middle = statistics.fmean(box.x for box in row)
        for left, right in itertools.pairwise(row):
            right.x = max(right.x, left.x + _WIDTH + _GAP)
        drift = statistics.fmean(box.x for box in row) - middle
        for box in row:
            box.x -= drift
    leftmost = min(box.x for box in boxes)
    for box in boxes:
        box.x += _WIDTH // 2 - leftmost


def _edge(source: _Box, target: _Box) -> str:
    """One that skips rows bows out, to pass beside the boxes between."""
    (x0, y0), (x1, y1) = (source.x + _WIDTH / 2, source.y + _HEIGHT), (target.x + _WIDTH / 2, target.y)
    bow = _WIDTH * 0.9 if target.row - source.row > 1 and abs(x1 - x0) < _WIDTH else 0
    return (
        f"M{x0:.0f} {y0:.0f}C{x0 - bow:.0f} {y0 + _GAP:.0f} {x1 - bow:.0f} {y1 - _GAP:.0f} {x1:.0f} {y1:.0f}"
    )
