"""Turns LSTM and GRU cells that are spelled in plain calls into `bridge::lstm` and `bridge::gru`.

Cells are matched by what they compute, so one pass serves every format. docs/recognition.md has the steps.
"""

from bridge._builder import Constant, Kind
from bridge._builder.graph.constants import is_zero
from bridge._builder.operations.recurrent import CALLS
from bridge._builder.programs.program import Program
from bridge._passes.recognition.blends import with_selects
from bridge._passes.recognition.directions import with_directions_joined
from bridge._passes.recognition.early_exits import without_early_exits
from bridge._passes.recognition.findings import Finding
from bridge._passes.recognition.matching import as_one_op, plan_block
from bridge._passes.recognition.plain_loops import with_plain_loops
from bridge._passes.recognition.plan import Plan, PlannedRewriter
from bridge._passes.recognition.recent import may_use_recent, recent_forms

__all__ = ["Finding", "fuse_recurrences", "recent_forms"]


def fuse_recurrences(program: Program) -> tuple[Program, list[Finding]]:
    """The program with every proved recurrence as one call, and a finding for each recurrence."""
    plain = _fused(program)
    if not plain[1] or (selected := with_selects(program)) is None or not may_use_recent():
        return plain
    if _work_left(better := _fused(selected)) >= _work_left(plain):
        return plain
    # Earlier releases left the loop, and stored its weights as they are. Their `state_dict`s must load.
    kept = set(better[0].body.captures)
    for x in plain[0].body.captures:
        if isinstance(x, Constant) and x.kind >= Kind.FROZEN and (x not in kept or is_zero(x)):
            x.is_held = True
    return _fused(selected)  # a held state of zeros is kept this time


def _work_left(fused: tuple[Program, list[Finding]]) -> tuple[int, int]:
    program, findings = fused
    return sum(not x.fused for x in findings), sum(node.op in CALLS for node in program.body.walk())


def _fused(program: Program) -> tuple[Program, list[Finding]]:
    program, plan = without_early_exits(with_plain_loops(program)), Plan()
    findings = plan_block(program.body, plan)
    for call in (call for step in plan.steps if step.layer.is_packed for call in step.hidden):
        findings.remove(as_one_op(call))
    if plan:
        program = with_directions_joined(PlannedRewriter(plan).program(program))
    return program, findings
