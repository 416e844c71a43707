"""Every cell in a block, with the reason for each that cannot be one."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from bridge._builder import Node
from bridge._passes.recognition.cells import Cell, NearMiss, match_cell
from bridge._passes.recognition.findings import Finding, Refusal
from bridge._passes.recognition.graph import Users, users_of
from bridge._passes.recognition.projections import Projections
from bridge._passes.recognition.steps import Step, steps_of


@dataclass
class Candidates:
    readings: dict[Cell, list[Step]] = field(default_factory=dict)
    misses: list[Finding] = field(default_factory=list)
    users: Users = field(default_factory=dict)  # only filled in if there is a cell


def find_candidates(nodes: list[Node], results: Iterable[Node], projections: Projections) -> Candidates:
    found, cells, misses = Candidates(), [], {}
    for node in nodes:
        try:
            cells += [cell] if (cell := match_cell(node, projections)) else []
        except NearMiss as miss:
            misses[node] = Finding(node.label, miss.kind, False, str(miss))
    memories = {cell.memory.value for cell in cells if cell.memory}  # a coupled c looks like a GRU's h
    found.misses = [miss for node, miss in misses.items() if node not in memories]
    if cells:
        found.users = users_of(nodes, results)
    for cell in cells:
        try:
            found.readings[cell] = steps_of(cell, found.users)
        except Refusal as refusal:
            found.misses.append(Finding(cell.output.value.label, cell.kind, False, str(refusal)))
    return found
