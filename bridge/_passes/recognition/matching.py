"""Walks a program's blocks, and plans a replacement for every recurrence that can be proved."""

from collections import defaultdict
from dataclasses import replace
from functools import partial

from bridge._builder import Block, Node, Value
from bridge._builder.graph import scope
from bridge._builder.graph.nodes import Results
from bridge._builder.operations import recurrent
from bridge._passes.recognition.affine import is_product
from bridge._passes.recognition.candidates import Candidates, find_candidates
from bridge._passes.recognition.findings import Finding, Refusal
from bridge._passes.recognition.graph import carried_by, depends_on, in_order, local_inputs
from bridge._passes.recognition.loops import Loop, prove_layers
from bridge._passes.recognition.naming import place_of
from bridge._passes.recognition.plan import Plan, Replacement
from bridge._passes.recognition.projections import Projections
from bridge._passes.recognition.recent import may_use_recent
from bridge._passes.recognition.unlooping import unlooped
from bridge._passes.recognition.unrolled import plan_unrolled
from bridge._runtime.control_flow import Scan, While

_NO_CELL = "its body holds no LSTM or GRU cell"


def plan_block(block: Block, plan: Plan) -> list[Finding]:
    with scope.reopened(block.scope):
        findings = _plan_inner(block, plan)
        candidates = find_candidates(block.nodes, block.results, Projections())
        return findings + _grouped(plan_unrolled(block, candidates, plan, shortest=1) + candidates.misses)


def as_one_op(call: Node) -> Finding:
    return Finding(call.label, call.op_name.partition(".")[0], True, "the source has it as one op")


def _plan_inner(block: Block, plan: Plan) -> list[Finding]:
    findings, in_use = [], set(block.nodes)
    for node in block.nodes:
        if not isinstance(node, Results):
            continue
        if node.op in recurrent.CALLS:
            findings.append(as_one_op(node))
        elif node.op in (Scan, While):
            findings += _plan_loop(node, [i for i, x in enumerate(node.values) if x in in_use], plan)
        else:
            findings += [f for arg in node.args if isinstance(arg, Block) for f in plan_block(arg, plan)]
    return findings


def _plan_loop(node: Node, used: list[int], plan: Plan) -> list[Finding]:
    body = node.args[0]
    with scope.reopened(body.scope):
        inner = _plan_inner(body, plan)
        try:
            if node.op is While:
                raise Refusal("its number of steps is not known before it starts")
            return _plan_scan(node, used, plan) + inner
        except Refusal as refusal:
            reason = str(refusal)
        candidates = find_candidates(body.nodes, body.results, Projections())
        # A call for each step would gain nothing, but a layer may be unrolled inside the loop.
        chains = [f for f in plan_unrolled(body, candidates, plan, shortest=2) if f.fused]
        return (chains or _left_as_loop(node, candidates, reason)) + inner


def _plan_scan(node: Node, used: list[int], plan: Plan) -> list[Finding]:
    loop = Loop(node, used, plan)
    candidates = find_candidates(loop.nodes, loop.results, loop.projections)
    if not candidates.readings:
        raise Refusal(candidates.misses[0].detail if candidates.misses else _NO_CELL)
    layers = prove_layers(loop, candidates)
    if all(layer.step.layer.is_packed for layer in layers) and not may_use_recent():
        raise Refusal(_NO_CELL)
    needs = [*node.inputs, *loop.projections.captures]
    plan[node] = Replacement(needs, partial(unlooped, loop, layers))
    plan.steps += [layer.step for layer in layers]
    detail = "a loop became one call" + (f" for each of its {len(layers)} cells" if layers[1:] else "")
    fused = {layer.step.after[-1].value for layer in layers}
    left = [
        Finding(cell.output.value.label, cell.kind, False, "its new state is not what the loop carries")
        for cell, steps in candidates.readings.items()
        if steps[0].after[-1].value not in fused and not steps[0].layer.is_packed
    ]
    found = [Finding(place_of(layer.step), layer.step.layer.kind, True, detail) for layer in layers]
    return found + left + candidates.misses


def _left_as_loop(node: Node, candidates: Candidates, reason: str) -> list[Finding]:
    kinds = [cell.kind for cell in candidates.readings if cell.matrices] + [
        miss.kind for miss in candidates.misses
    ]
    if not kinds and not _is_recurrent(node):
        return []
    return [Finding(node.label, kinds[0] if kinds else "unknown", False, reason if kinds else _NO_CELL)]


def _grouped(findings: list[Finding]) -> list[Finding]:
    """One finding for all the unrolled steps that were refused for one reason."""
    refused = defaultdict(list)
    for finding in findings:
        if not finding.fused:
            refused[finding.kind, finding.detail].append(finding)
    return [finding for finding in findings if finding.fused] + [
        replace(first, detail=f"{first.detail} ({1 + len(more)} steps)") if more else first
        for first, *more in refused.values()
    ]


def _is_recurrent(node: Node) -> bool:
    """Whether some carried value passes through a matrix on its way to the next step."""
    for param, following in carried_by(node)[1].items():
        products = [x for x in in_order([following], local_inputs) if isinstance(x, Value) and is_product(x)]
        if depends_on(products, param):
            return True
    return False
