"""Plans one call for each chain of steps in a block.

Before: `h1, c1 = cell(x[0], h0, c0); h2, c2 = cell(x[1], h1, c1)`. After: `y, h2, c2 = lstm(x, h0, c0)`.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial

from bridge._builder import Block, Node, Size, T, Value
from bridge._builder.graph import scope
from bridge._passes.recognition.calls import Run, Skipping, record_layer
from bridge._passes.recognition.candidates import Candidates
from bridge._passes.recognition.cells import Cell
from bridge._passes.recognition.chains import Chain, find_chains, links_of
from bridge._passes.recognition.contents import is_all_zero, number
from bridge._passes.recognition.findings import Finding
from bridge._passes.recognition.graph import effects, in_order, is_local
from bridge._passes.recognition.naming import place_of
from bridge._passes.recognition.plan import Plan, PlannedRewriter, Replacement
from bridge._passes.recognition.recent import may_use_recent
from bridge._passes.recognition.sequences import stacked
from bridge._passes.recognition.spans import Span, of_rank, tiles

# Each round settles every value that the last one found in use. Whatever is left is computed twice.
_MOST_ROUNDS = 4
_GATE_IN_USE = "a gate is used outside the cell"


def plan_unrolled(block: Block, candidates: Candidates, plan: Plan, shortest: int) -> list[Finding]:
    """Adds the chains of at least `shortest` steps to `plan`."""
    if not candidates.readings:
        return []
    links, findings = links_of(candidates), []
    last: set[Cell] = set()
    for _ in range(_MOST_ROUNDS):
        chains = [chain for chain in find_chains(block, links, last) if _is_long(chain, shortest)]
        draft = _replacements(chains)
        opened, ended = _looked_into(block, chains, draft, plan)
        if not opened and not ended:
            break
        last |= ended
        for cell in opened:
            if not links.pop(cell)[0].step.layer.is_packed:
                findings.append(Finding(cell.output.value.label, cell.kind, False, _GATE_IN_USE))
    plan |= draft
    plan.steps += [link.step for chain in chains for link in chain.links]
    return _described(chains) + findings


def _is_long(chain: Chain, shortest: int) -> bool:
    if chain.links[0].step.layer.is_packed:
        return len(chain.links) > 1 and may_use_recent()
    return len(chain.links) >= shortest


def _looked_into(
    block: Block, chains: list[Chain], draft: dict[Node, Replacement], plan: Plan
) -> tuple[list[Cell], set[Cell]]:
    """The cells with a gate in use elsewhere, and those in mid-chain with their c in use elsewhere."""
    links = [link for chain in chains for link in chain.links]
    gates = {node: link.cell for link in links for node in link.step.hidden}
    memories = {
        span.value: link.cell
        for chain in chains
        for link in chain.links[:-1]
        for span in (*link.step.after[1:], *link.held[1:])
        if span
    }

    def needs(node: Node) -> list[Node]:
        if node in gates or node in memories or not is_local(node):
            return []
        return list(draft[node].needs if node in draft else plan.needs(node))

    live = set(in_order([*effects(block), *block.results], needs))
    opened = dict.fromkeys(cell for node, cell in gates.items() if node in live)
    return list(opened), {cell for node, cell in memories.items() if node in live}


def _described(chains: list[Chain]) -> list[Finding]:
    by_layer = defaultdict(list)
    for chain in chains:
        by_layer[chain.links[0].step.layer].append(chain)
    findings = []
    for layer, calls in by_layer.items():
        steps = sum(len(chain.links) for chain in calls)
        detail = "one step per call" if steps == 1 else f"{steps} unrolled steps became one call"
        if len(calls) > 1:
            detail = f"{steps} unrolled steps became {len(calls)} calls"
        findings.append(Finding(place_of(calls[0].links[0].step), layer.kind, True, detail))
    return findings


def _replacements(chains: list[Chain]) -> dict[Node, Replacement]:
    plan: dict[Node, Replacement] = {}
    finals: dict[Value, dict[Span, tuple[Node, int]]] = defaultdict(dict)
    outputs: dict[Node, Replacement] = {}
    for chain in chains:
        first, last = chain.links[0].step, chain.links[-1]
        with scope.labelled(first.output.label):
            run = Node()  # stands for the call
        repeats, selects = _output_selects(chain) if chain.masked else (False, [[] for _ in chain.links])
        lengths = _lengths(chain)
        needs = [x for link in chain.links for x in (link.needs if chain.masked else link.step.operands)]
        needs += [span.value for span in first.before] + ([] if lengths is None else [lengths])
        plan[run] = Replacement(list(dict.fromkeys(needs)), partial(_record, chain, lengths, repeats))
        for t, link in enumerate(chain.links):
            for node in (link.step.output, *selects[t]):
                outputs[node] = _part_of(run, partial(_output, t, node.ndim))
            made = [span.value for span in (*link.step.after, *(link.held if chain.masked else ())) if span]
            for size, axis in _own_rows(made, [*link.needs, *(span.value for span in link.step.before)]):
                plan[size] = _part_of(run, lambda result, axis=axis: result.outputs.shape[axis])
        for span in last.step.after[1:]:
            plan[span.value] = _part_of(run, lambda result, c=span.value: of_rank(result.finals[1], c.ndim))
        for i, held in enumerate(last.held if chain.masked else ()):
            if held:
                finals[held.value][held] = run, i
    for value, parts in finals.items():
        if tiles(parts):
            ordered = [parts[span] for span in sorted(parts, key=lambda span: span.start)]
            plan[value] = Replacement([run for run, _ in ordered], partial(_packed, ordered, value.ndim))
    return plan | outputs


def _part_of(run: Node, part: Callable[..., object]) -> Replacement:
    return Replacement([run], lambda rewriter: part(rewriter.replaced[run]))


def _output(t: int, rank: int, run: Run) -> Value:
    return of_rank(T.select(run.outputs, 0, t), rank)


def _packed(parts: list[tuple[Node, int]], rank: int, rewriter: PlannedRewriter) -> Value:
    return T.cat([of_rank(rewriter.replaced[run].finals[i], rank) for run, i in parts], -1)


def _own_rows(results: list[Value], operands: list[Value]) -> list[tuple[Size, int]]:
    """The numbers of rows that only the step's own nodes know. Reading one must not keep the step alive."""
    known = {dim for x in operands for dim in x.dims or ()}
    rows = [(dim, axis) for x in results for axis, dim in enumerate(x.shape[:-1], -x.ndim)]
    return [(dim, axis) for dim, axis in rows if isinstance(dim, Size) and dim not in known and is_local(dim)]


def _output_selects(chain: Chain) -> tuple[bool, list[list[Value]]]:
    """Whether the call should repeat its output on skipped steps, and each step's selects that equal it."""
    zeroed = [[s.span.value for s in link.selects if is_all_zero(s.other.value)] for link in chain.links]
    if any(zeroed[1:]):
        return False, zeroed
    repeated = zeroed[:1]
    for link in chain.links[1:]:
        repeated.append(
            [s.span.value for s in link.selects if s.other.is_whole and s.other.value in repeated[-1]]
        )
    return any(repeated[1:]), repeated


def _lengths(chain: Chain) -> Value | None:
    tests = [link.mask.as_length() if link.mask and chain.masked else None for link in chain.links]
    if chain.links[0].step.output.ndim != 2:
        return None
    found = {test[1] if test and number(test[0]) == t else None for t, test in enumerate(tests)}
    return found.pop() if len(found) == 1 else None


def _record(chain: Chain, lengths: Value | None, repeats: bool, rewriter: PlannedRewriter) -> Run:
    def new(span: Span) -> Value:
        return span.of(rewriter.new(span.value))

    first, skipping = chain.links[0].step, Skipping()
    if lengths is not None:
        skipping = Skipping(None, rewriter.new(lengths), repeats)
    elif chain.masked:
        masks = [(rewriter.new(link.mask.value), link.mask.negated) for link in chain.links if link.mask]
        skipping = Skipping(stacked([~x if negated else x for x, negated in masks]), None, repeats)
    columns = zip(*(link.step.inputs for link in chain.links), strict=True)
    inputs = [stacked([new(span) for span in column]) for column in columns]
    return record_layer(first, rewriter.new, inputs, [new(span) for span in first.before], skipping)
