"""Reads a recurrent op that runs one step, such as TensorFlow's LSTMBlockCell, as a cell."""

from bridge._builder import Node, T, Value
from bridge._builder.graph.constants import literal
from bridge._builder.operations import recurrent
from bridge._passes.recognition.affine import Matrix, Vector
from bridge._passes.recognition.spans import Span, is_one_step, span_of, width_of
from bridge._passes.recognition.steps import Layer, Step

_VECTORS = ("bias", "bias_ih", "bias_hh", "peephole", "proj_bias", "norm_gain")
_OPTIONS = ("gates", "activations", "gate_clip", "cell_clip", "proj_clip", "norm_eps", "reset_after")


def single_step(node: Node) -> Step | None:
    """The step whose output is `node`. Its weights stay the call's own, each as a single block."""
    if not isinstance(node, Value) or not is_one_step(node) or node.args[0].args[1] != 0:
        return None
    whole = node.args[0].args[0]
    given = recurrent.arguments_of(whole)
    fields = {name: x for name, x in given._asdict().items() if x != given._field_defaults.get(name)}
    x, states = fields.pop("x"), [fields.pop(name, None) for name in ("h0", "c0")]
    options = tuple((name, fields.pop(name)) for name in _OPTIONS if name in fields)
    if not fields.keys() <= {*recurrent.MATRICES, *_VECTORS} or len(given.w_hh) > 1:
        return None
    if not width_of(x) or not all(weight.static_numel for (weight,) in fields.values()):
        return None
    matrices = tuple(
        (name, ((Matrix(w, False, range(w.shape[0]), range(w.shape[1])),),))
        for name, (w,) in fields.items()
        if name not in _VECTORS
    )
    vectors = tuple((name, (Vector((_whole(v),)),)) for name, (v,) in fields.items() if name in _VECTORS)
    after = [_whole(node), *(_whole(T.select(c, 0, 0)) for c in whole.values[2:])]
    before = [
        _whole(literal([[0] * new.width], node.dtype)) if old is None else span_of(T.select(old, 0, 0))
        for old, new in zip(states, after, strict=False)
    ]
    layer = Layer(whole.op_name.partition(".")[0], matrices, vectors, options)
    return Step(layer, (span_of(T.select(x, 0, 0)),), tuple(before), tuple(after), frozenset([whole]))


def operands_of(step: Step) -> list[Node]:
    given = recurrent.arguments_of(*step.hidden)
    rows = (getattr(given, name, None) for name in ("x", "h0", "c0"))
    return [*(T.select(x, 0, 0) for x in rows if x is not None), *step.layer.weights]


def _whole(x: Value) -> Span:
    return Span(x, 0, width_of(x) or 0)
