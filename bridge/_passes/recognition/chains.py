"""Joins the steps of an unrolled layer into a chain. A step that joins nothing is a chain of one."""

import operator
from collections.abc import Container
from dataclasses import dataclass
from typing import Any

import torch

from bridge._builder import Block, Node, Value
from bridge._passes.recognition.candidates import Candidates
from bridge._passes.recognition.cells import Cell
from bridge._passes.recognition.contents import is_all_zero
from bridge._passes.recognition.first_steps import step_before
from bridge._passes.recognition.graph import Users, behind, depends_on, in_order, local_inputs
from bridge._passes.recognition.masks import Mask, Select, guard_of, selects_of
from bridge._passes.recognition.spans import Span, static_rows
from bridge._passes.recognition.steps import Step

_MOVES = (torch.select, torch.reshape, torch.permute, torch.broadcast_to, torch.unsqueeze, operator.getitem)


@dataclass(eq=False)
class Link:
    cell: Cell
    step: Step
    mask: Mask | None  # under which alone its results are read
    held: tuple[Span | None, ...]  # each state after that mask's select
    selects: list[Select]  # that mask's selects of the output

    @property
    def needs(self) -> list[Value]:
        return self.step.operands + ([self.mask.value] if self.mask else [])


@dataclass(eq=False)
class Chain:
    links: list[Link]
    level: int  # higher than that of all that it reads, so no two chains can wait for each other
    masked: bool = False


def links_of(candidates: Candidates) -> dict[Cell, list[Link]]:
    """Each cell's readings, with the likeliest first."""
    states = {span for steps in candidates.readings.values() for step in steps for span in step.before}
    links = {
        cell: [_link(cell, step, candidates.users, states) for step in sorted(steps, key=_plausibility)[::-1]]
        for cell, steps in candidates.readings.items()
    }
    made = {cell.output for cell in links}
    for step in (step for steps in candidates.readings.values() for step in steps):
        if step.before[0] not in made and not step.layer.is_packed and (first := step_before(step)):
            cell = first.as_cell()
            links[cell] = [Link(cell, first, None, (None,) * len(first.after), [])]
            made.add(cell.output)
    return links


def find_chains(block: Block, links: dict[Cell, list[Link]], last: Container[Cell]) -> list[Chain]:
    """The cells in `last` end their chains."""
    cells: dict[Node, Cell] = {cell.output.value: cell for cell in links}
    outputs = {cell.memory.value: cell.output.value for cell in links if cell.memory}

    def inputs(node: Node) -> list[Any]:
        if node in cells:
            readings = links[cells[node]]
            return [x for link in readings for x in (*link.needs, *(s.value for s in link.step.before))]
        return [outputs[node]] if node in outputs else local_inputs(node)

    levels: dict[Node, int] = {}
    chains: dict[Cell, Chain] = {}  # by first cell
    ends: dict[Any, tuple[Chain, bool]] = {}  # by layer and state, with whether that state is a select's
    for node in in_order(block.nodes, inputs):
        levels[node] = max((levels.get(x, 0) for x in inputs(node)), default=0)
        if (cell := cells.get(node)) is None:
            continue
        for link in links[cell]:
            chain, masked = ends.pop((link.step.layer, link.step.before), (None, False))
            if chain and _can_join(chain, link, masked, levels) and _is_open(chain, chains):
                chain.links.append(link)
                chain.masked = masked
                chains[chain.links[0].cell] = chain
                grown = [chain]
                break
        else:
            grown = [Chain([link], levels[node] + 1) for link in links[cell]]
            chains[cell] = grown[0]
        levels[node] = grown[0].level
        for chain in grown if cell not in last else ():
            link, first = chain.links[-1], len(chain.links) == 1
            if first or not chain.masked:
                ends[link.step.layer, link.step.after] = chain, False
            if (first or chain.masked) and None not in link.held:
                ends[link.step.layer, link.held] = chain, True
    return [chain for chain in chains.values() if chain.links[-1].step.before]  # not a folded step alone


def _is_open(chain: Chain, chains: dict[Cell, Chain]) -> bool:
    """Whether no other reading of the chain's first cell has been continued."""
    chosen = chains[chain.links[0].cell]
    return chosen is chain or len(chosen.links) == 1


def _can_join(chain: Chain, link: Link, masked: bool, levels: dict[Node, int]) -> bool:
    previous = chain.links[-1]
    if link.step.before != (previous.held if masked else previous.step.after):
        return False  # the chain has grown since
    if masked and (link.mask is None or previous.mask is None):
        return False
    masks = [(link.mask.value, previous.mask.value)] if masked and link.mask and previous.mask else []
    pairs = [
        *masks,
        *((a.value, b.value) for a, b in zip(link.step.inputs, previous.step.inputs, strict=True)),
    ]
    if any(static_rows(a) != static_rows(b) for a, b in pairs):
        return False
    return all(levels.get(x, 0) < chain.level for x in link.needs)


def _link(cell: Cell, step: Step, users: Users, states: Container[Span]) -> Link:
    selects = [list(selects_of(new, users)) for new in step.after]
    mask = None
    if selects[0] or step.before[0].op is torch.where:
        mask = guard_of([new.value for new in step.after], users)
    if mask and any(depends_on([mask.value], new.value) for new in step.after):
        mask = None
    selects = [[select for select in found if select.mask == mask] for found in selects]
    held = tuple(_held(found, old, states) for found, old in zip(selects, step.before, strict=True))
    return Link(cell, step, mask, held, [select for select in selects[0] if select.span.is_whole])


def _held(selects: list[Select], old: Span, states: Container[Span]) -> Span | None:
    """An op takes no tensor for a state of zeros, so any zeros may stand for that."""
    same = [select for select in selects if select.other == old]
    zeros = (s for s in selects if s.span in states and is_all_zero(s.other.value) and is_all_zero(old.value))
    return next((select.span for select in same or zeros), None)


def _plausibility(step: Step) -> tuple[bool, bool, int]:
    """Ranks the readings of a lone step: h tends to come from where c does, or from outside."""
    h, c = (behind(step.before[i].value, _MOVES) for i in (0, -1))
    return h is c, h.op is None, -len(step.layer.matrices)
