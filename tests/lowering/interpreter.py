"""A back end in NumPy that knows only `CORE`, in the forms that lowering leaves.

Like a compiled function, it works out each result's shape before the call, and holds the call to it.
"""

import itertools
import math
import operator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bridge._builder import Constant, Size, Value, vocabulary
from bridge._builder.graph import scope, sizes
from bridge._builder.graph.nodes import Block, Results, map_nodes
from bridge._builder.vocabulary.formulas import result_sizes
from bridge._runtime.control_flow import If, Scan, While

_SHAPED_BY_DATA = (torch.nonzero, If, Scan, While)
_REDUCERS = {"sum": np.add, "prod": np.multiply, "amax": np.maximum, "amin": np.minimum}


def _on_floats(function):
    def run(x):
        assert x.dtype.kind == "f"
        return function(x)

    return run


def _div(a, b, rounding_mode):
    assert rounding_mode == (None if a.dtype.kind == "f" else "trunc")
    return (a - np.fmod(a, b)) // b if rounding_mode else a / b


def _reduction(name):
    return lambda x, dim, keepdim: _REDUCERS[name].reduce(x, dim, keepdims=keepdim)


def _sort(x, dim, descending, stable):
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)  # NaN is the highest
    order = np.argsort(-ranks if descending else ranks, dim, kind="stable")
    return np.take_along_axis(x, order, dim), order


def _getitem(x, key):
    assert isinstance(key, int) or sum(not isinstance(part, slice) for part in key) < 2
    return x[key]


def _pad(x, pad, mode, value):
    assert mode == "constant"
    return np.pad(x, sizes.pad_pairs(x, pad), constant_values=value or 0)


def _index_put(x, indices, values):
    (rows,), x = indices, x.copy()
    assert values.shape == (len(rows), *x.shape[1:]) and rows.ndim == 1
    x[rows] = values
    return x


def _scatter_reduce(x, dim, index, src, reduce):
    assert index.shape == src.shape == (len(src),)
    _REDUCERS[reduce].at(x := x.copy(), index, src)
    return x


def _matmul(a, b):
    assert min(a.ndim, b.ndim) > 1
    return a @ b


def _conv(x, weight, bias, stride, padding, dilation, groups):
    x, y = np.pad(x, [(0, 0), (0, 0), *((p, p) for p in padding)]), 0
    x = x.reshape(len(x), groups, weight.shape[1], *x.shape[2:])
    for tap in itertools.product(*map(range, weight.shape[2:])):
        axes = zip(tap, weight.shape[2:], x.shape[3:], stride, dilation, strict=True)
        seen = x[..., *(slice(i * d, size - (k - 1 - i) * d, s) for i, k, size, s, d in axes)]
        y = y + np.einsum("ngi...,goi->ngo...", seen, weight[..., *tap].reshape(groups, -1, weight.shape[1]))
    y = y.reshape(len(x), len(weight), *y.shape[3:])
    return y if bias is None else y + bias.reshape(-1, *[1] * len(stride))


def _assert(condition, message):
    if not condition:
        raise RuntimeError(message)


def _looped(body, carried, elements, condition=None):
    """The last carried values and the stacks. A stack of no steps takes its other sizes from its type."""
    steps = []
    for element in elements:
        if condition is not None and not condition:
            break
        results = list(body(*carried, *element))
        condition = None if condition is None else results.pop(0)
        carried, steps = results[: len(carried)], [*steps, results[len(carried) :]]
    return *carried, *map(np.stack, zip(*steps, strict=True))


_SAME_NAME = "exp log sqrt sin cos tanh atan2 abs add fmod pow maximum minimum where cumsum reshape flip"
_SAME_NAME += " broadcast_to bitwise_and bitwise_or bitwise_xor arange full"
CALLS = {getattr(torch, name): getattr(np, name) for name in _SAME_NAME.split()}
CALLS |= {getattr(torch, name): getattr(operator, name) for name in ("neg", "sub", "mul", "eq", "lt", "le")}
CALLS |= {getattr(torch, name): _reduction(name) for name in _REDUCERS}
CALLS |= {op: op for op in sizes.OPS} | dict.fromkeys(vocabulary.CONVS, _conv)
CALLS |= {
    torch.erf: np.vectorize(math.erf, otypes=[float]),
    torch.floor: _on_floats(np.floor),
    torch.round: _on_floats(np.round),
    torch.div: _div,
    torch.argmax: lambda x, dim, keepdim: np.argmax(x, dim, keepdims=keepdim),
    torch.sort: _sort,
    torch.permute: np.transpose,
    torch.select: lambda x, dim, index: np.take(x, index, dim),
    torch.cat: np.concatenate,
    operator.getitem: _getitem,
    functional.pad: _pad,
    torch.index_put: _index_put,
    torch.scatter_reduce: _scatter_reduce,
    torch.nonzero: np.argwhere,
    torch.matmul: _matmul,
    functional.linear: lambda x, weight, bias: x @ weight.T + (0 if bias is None else bias),
    torch.rand_like: lambda x: np.random.default_rng(0).random(x.shape),
    torch.randn_like: lambda x: np.random.default_rng(0).standard_normal(x.shape),
    torch._assert_async: _assert,
    Tensor.to: lambda x, dtype: x,  # storing a result casts it
    Tensor.view: None,  # it needs the stored bits, so `_Frame` does it
    Tensor.size: lambda x, dim: x.shape[dim],
    Tensor.item: int,
    If: lambda condition, then, otherwise: then() if condition else otherwise(),
    Scan: lambda body, carried, sequences, sizes=(): _looped(body, carried, zip(*sequences, strict=True)),
    While: lambda body, condition, carried, sizes=(): _looped(body, carried, itertools.repeat(()), condition),
}


def _array(tensor):
    """Floats narrower than float32 are computed in it, and rounded after each call."""
    return (tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor).numpy()


def _stored(array, dtype):
    return torch.from_numpy(np.array(array, order="C")).to(dtype)


class _Frame:
    """One run of a block."""

    def __init__(self, block, arguments, outer):
        self.known = outer | dict(zip(block.params, map(_array, arguments), strict=True))
        with scope.reopened(block.scope):
            for node in block.nodes:
                self.value(node)
            self.results = [self.value(x) for x in block.results]

    def value(self, node):
        if node not in self.known:
            self.known[node] = _array(node.tensor) if isinstance(node, Constant) else self._call(node)
        return self.known[node]

    def _argument(self, block):
        def run(*arrays):
            return _Frame(block, map(_stored, arrays, (x.dtype for x in block.params)), self.known).results

        return run if isinstance(block, Block) else map_nodes(block, self.value)

    def _call(self, node):
        maker = node.args[0] if isinstance(node.args[0], Results) else node
        if maker is not node and node.args[1] >= len(self.value(maker)):
            own = [isinstance(dim, Size) and dim.args[0] is node for dim in node.shape]
            return np.zeros(
                [
                    0 if is_own else map_nodes(dim, self.value)
                    for is_own, dim in zip(own, node.shape, strict=True)
                ]
            )
        ranked = all(x.dims is not None for x in (node, *node.inputs) if isinstance(x, Value))
        foretold = isinstance(node, Value) and ranked and maker.op not in _SHAPED_BY_DATA
        shape = map_nodes(result_sizes(node), self.value) if foretold else None
        args = list(map(self._argument, node.args))
        if node.op is Tensor.view:
            return _array(_stored(args[0], node.args[0].dtype).view(node.dtype))
        result = CALLS[node.op](*args, **node.kwargs)
        assert not foretold or np.shape(result) == shape, f"{node.op_name}: {np.shape(result)} is not {shape}"
        return _array(_stored(result, node.dtype)) if isinstance(node, Value) else result


def run(program, *inputs):
    with np.errstate(all="ignore"):
        results = _Frame(program.body, map(torch.as_tensor, inputs), {}).results
    return [_stored(array, x.dtype) for array, x in zip(results, program.body.results, strict=True)]
