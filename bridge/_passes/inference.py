"""Removes what only training uses, for formats that hold a model at inference."""

from typing import Any

from bridge._builder import F, Node, vocabulary
from bridge._builder.lowering import decomposed
from bridge._builder.operations import recurrent
from bridge._builder.programs.program import Program, Rewriter, rewrite
from bridge._runtime import training

_FOR_GRADIENTS = (*vocabulary.KINKED, *vocabulary.REROUTING)


def for_inference(program: Program, keeps_gradients: bool = False) -> Program:
    def rule(rewriter: Rewriter, node: Node) -> Any:
        return None if keeps_gradients and node.op in _FOR_GRADIENTS else _at_inference(rewriter, node)

    trains = any(node.op in (*vocabulary.TRAINING, *_FOR_GRADIENTS) for node in program.body.walk())
    return rewrite(program, rule) if trains else program


def _at_inference(rewriter: Rewriter, node: Node) -> Any:
    if node.op in _FOR_GRADIENTS:
        return decomposed(node.op, *rewriter.new(node.args))
    if node.op is training.refuse:
        return ()
    if node.op is training.dropout:
        return rewriter.new(node.args[0])
    if node.op is training.batch_norm:
        return F.batch_norm(*rewriter.new(node.args[:5]), eps=node.kwargs["eps"])
    if node.op in recurrent.CALLS:
        arguments = recurrent.CALLS[node.op](*rewriter.new(node.args), **rewriter.new(node.kwargs))
        return recurrent.record(node.op, arguments._replace(x_noise=None, h_noise=None))
    return None
