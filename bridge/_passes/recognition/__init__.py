"""Turns LSTM and GRU cells that are spelled in plain calls into `bridge::lstm` and `bridge::gru`.

Cells are matched by what they compute, so one pass serves every format. docs/recognition.md has the steps.
"""

from bridge._builder.programs.program import Program
from bridge._passes.recognition.directions import with_directions_joined
from bridge._passes.recognition.early_exits import without_early_exits
from bridge._passes.recognition.findings import Finding
from bridge._passes.recognition.matching import plan_block
from bridge._passes.recognition.plain_loops import with_plain_loops
from bridge._passes.recognition.plan import Plan, PlannedRewriter

__all__ = ["Finding", "fuse_recurrences"]


def fuse_recurrences(program: Program) -> tuple[Program, list[Finding]]:
    """The program with every proved recurrence as one call, and a finding for each recurrence."""
    program, plan = without_early_exits(with_plain_loops(program)), Plan()
    findings = plan_block(program.body, plan)
    if plan:
        program = with_directions_joined(PlannedRewriter(plan).program(program))
    return program, findings
