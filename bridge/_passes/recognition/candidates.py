"""Every cell in a block, with the reason for each that cannot be one."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from bridge._builder import Node
from bridge._passes.recognition.cells import Cell, NearMiss, match_cell
from bridge._passes.recognition.findings import Finding, Refusal
from bridge._passes.recognition.graph import Users, in_order, local_inputs, users_of
from bridge._passes.recognition.projections import Projections
from bridge._passes.recognition.single_steps import operands_of, single_step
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
    for step in filter(None, map(single_step, nodes)):
        found.readings[step.as_cell()] = [step]
    if cells or found.readings:
        found.users = _users(nodes, list(results), [steps[0] for steps in found.readings.values()])
    for cell in cells:
        try:
            found.readings[cell] = steps_of(cell, found.users)
        except Refusal as refusal:
            found.misses.append(Finding(cell.output.value.label, cell.kind, False, str(refusal)))
    return found


def _users(nodes: list[Node], results: list[Node], packed: list[Step]) -> Users:
    """A step that is one op counts as a call on its rows, without the axis of steps around it."""
    operands: dict[Node, list[Node]] = {new.value: operands_of(step) for step in packed for new in step.after}

    def inputs(node: Node) -> list[Node]:
        return operands.get(node) or local_inputs(node)

    if packed:
        live = set(in_order([*results, *(node for node in nodes if type(node) is Node)], inputs))
        nodes = [node for node in nodes if node in live]
    return users_of(nodes, results, inputs)
