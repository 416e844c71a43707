"""Small recurrent models in ONNX."""

from tests.onnx_models import normal, parse

_TAGGER = """g (float[t, n, 3] x) => (float[t, 1, n, 2] y) {
    [squash] soft = Tanh(x)
    [cell] states = LSTM<hidden_size = 4>(soft, w, r)
    [head] scores = MatMul(states, head)
    [last] y = Sigmoid(scores) }"""
_RUNNING_SUM = """g (float[2, 3] x, float[2, 3] total) => (float[2, 3] y, float[2, 3] total_next) {
    total_next = Add(total, x)
    y = Tanh(total_next) }"""


def tagger(swapped=False):
    gates = [*range(4, 8), *range(4), *range(8, 16)] if swapped else slice(None)
    weights = {"w": normal(1, 16, 3)[:, gates], "r": normal(1, 16, 4)[:, gates], "head": normal(4, 2)}
    return parse(_TAGGER, **weights)


def running_sum():
    """It keeps state from one call to the next."""
    return parse(_RUNNING_SUM, total=normal(2, 3))


def saved(model, path):
    path.write_bytes(model.SerializeToString())
    return path
