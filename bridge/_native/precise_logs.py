"""The writers leave a precise log-softmax to their runtimes' own. A compiled module must keep its digits."""

from bridge._builder.graph.nodes import Node, Value
from bridge._builder.lowering.widening import in_float32
from bridge._builder.operations.tensors import cast
from bridge._builder.programs.program import Program, Rewriter, rewrite
from bridge._builder.recorder.record import T
from bridge._runtime import precision


def with_precise_logs(program: Program) -> Program:
    def rule(rewriter: Rewriter, node: Node) -> Value | None:
        return _log_softmax(*rewriter.new(node.args)) if node.op is precision.log_softmax else None

    has_any = any(node.op is precision.log_softmax for node in program.body.walk())
    return rewrite(program, rule) if has_any else program


@in_float32
def _log_softmax(x: Value, dim: int) -> Value:
    """The likeliest class's own 1 stays out of the sum, where it would round the others away."""
    shifted = x - T.amax(x, [dim], True)
    is_peak = T.eq(shifted, 0.0)
    others = T.sum(T.where(is_peak, 0.0, T.exp(shifted)), [dim], True)
    return shifted - T.log1p(others + (T.sum(cast(is_peak, x.dtype), [dim], True) - 1.0))
