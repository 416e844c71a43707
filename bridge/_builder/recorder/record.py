"""Records a torch call: canonical form, simplification, typing, folding, and sharing of equal calls."""

import inspect
import operator
from collections.abc import Callable
from functools import cache, partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from bridge._builder import vocabulary
from bridge._builder.graph import scope, sizes
from bridge._builder.graph.constants import literal, plain
from bridge._builder.graph.nodes import (
    Constant,
    Foreign,
    Kind,
    Node,
    Results,
    Size,
    Type,
    Value,
    map_nodes,
    nodes_in,
)
from bridge._builder.recorder import canonical, folding, foreign, shape_values

# A rule returns a simpler equivalent of the call, or None. simplify.py fills this in.
SIMPLIFICATIONS: dict[Any, Callable[..., Any]] = {}

_WIDE_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)
_ACCUMULATING = (torch.sum, torch.prod, torch.cumsum, torch.cumprod, torch.einsum)  # torch widens integers
_SIGN_BLIND = (torch.add, torch.sub, torch.mul, torch.eq, torch.ne, torch.where, torch.bitwise_left_shift)
_BIT_EXACT: tuple[Any, ...] = (
    *_SIGN_BLIND,
    *vocabulary.BITWISE,
    torch.bitwise_not,
    *_ACCUMULATING,
    torch.matmul,
)
_BIT_EXACT += (torch.flip, torch.gather, torch.scatter, torch.index_put)
_ANY_DTYPE = (
    *vocabulary.CASTS,
    *vocabulary.VIEWS,
    torch.clone,
    torch.cat,
    torch.stack,
    torch.tile,
    Tensor.size,
)


def call(op: Any, *args: Any, **kwargs: Any) -> Any:
    """What `op(*args, **kwargs)` will return: a `Value`, a tuple of them, or a `Dim`."""
    if op in sizes.OPS:
        return sizes.compute(op, *args)
    args, kwargs = map_nodes((args, kwargs), lambda node: node)
    if op not in vocabulary.RULES or (bound := _bind(op, args, kwargs)) is None:
        op = op if isinstance(op, Foreign) else Foreign(op)
        args, kwargs = pytree.tree_map_only(Tensor, literal, (args, kwargs))
        return add_node(op, args, kwargs, foreign.infer(op.function, args, kwargs))
    args, kwargs = bound
    if op in vocabulary.BINARY or op is torch.where:
        args = (*args[:-2], *_as_tensors(*args[-2:]))
    if op in vocabulary.RANDOM or op in vocabulary.TRAINING:  # each call counts: none is shared or folded
        return add_node(op, args, kwargs, vocabulary.RULES[op](*args, **kwargs))
    if (widened := _in_int64(op, args, kwargs)) is not None:
        return widened

    key = (op, _hashable((args, tuple(kwargs.items()))))
    here = scope.current.get()
    if (result := here.find(key)) is None:
        result = _evaluate(op, args, kwargs)
        (here.root if isinstance(result, Constant) else here).recorded[key] = result
    return result


def _evaluate(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    typed = vocabulary.RULES[op](*args, **kwargs)
    if op in SIMPLIFICATIONS and (simpler := SIMPLIFICATIONS[op](*args, **kwargs)) is not None:
        return simpler
    if op in folding.VIEWS and (origin := getattr(args[0], "origin", None)) and origin.op is torch.detach:
        return rerouted(torch.detach, call(op, *origin.args, *args[1:]))  # stored in its layer's layout
    if op not in vocabulary.REROUTING and (folded := folding.fold(op, args, kwargs, typed)) is not None:
        if isinstance(folded, Constant) and any(plain(x) is not x for x in nodes_in(args)):
            folded.plain = plain(call(op, *map_nodes(args, plain), **kwargs))
        return folded
    if solver := sizes.solver.get():
        if (folded := solver.folded(op, args)) is not None:
            return folded
        typed = solver.typed(typed, op, args, kwargs)
    result = add_node(op, args, kwargs, typed)
    return shape_values.propagate(result) if isinstance(result, Value) else result


def rerouted(op: Any, y: Value, *rest: Any) -> Value:
    """`call` for one of `vocabulary.REROUTING`. On weights it gives a weight, which layers take as any other
    and a module computes at each call."""
    result = call(op, y, *rest)
    if not isinstance(y, Constant) or not all(isinstance(x, Constant) for x in result.inputs):
        return result
    source = max(result.inputs, key=operator.attrgetter("kind"))
    weight = Constant(y.tensor, source.name, source.kind)
    weight.origin = Node(op, result.args)
    weight.plain = Constant(y.tensor, y.name) if y.kind == Kind.LITERAL else plain(y)
    return scope.current.get().root.recorded.setdefault((rerouted, result), weight)


def add_node(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], typed: Any) -> Any:
    if isinstance(typed, Type):
        return Value(typed, op, args, kwargs)
    if typed is int:
        return Size(op, args, kwargs)
    if typed is None:
        scope.current.get().effects.append(Node(op, args, kwargs))
        return ()
    node = Results(op, args, kwargs)
    node.values = tuple(Value(type, operator.getitem, (node, i)) for i, type in enumerate(typed))
    return node.values


signature_of = cache(lambda op: inspect.signature(vocabulary.RULES[op]))


def _bind(op: Any, args: Any, kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    try:
        bound = signature_of(op).bind(*args, **kwargs)
    except TypeError:
        return None
    bound.apply_defaults()
    if op in vocabulary.REDUCTIONS and isinstance(bound.arguments["dim"], int):
        bound.arguments["dim"] = (bound.arguments["dim"],)
    args = bound.args
    return (args, bound.kwargs) if canonical.is_canonical(op, args) else None


def _as_tensors(a: Any, b: Any) -> tuple[Value, Value]:
    """A number or a size takes the dtype of the tensor beside it."""
    from bridge._builder.operations.tensors import as_value

    dtype = (a if isinstance(a, Value) else b).dtype
    return as_value(a, dtype), as_value(b, dtype)


def _in_int64(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Integer calls that torch lacks or would promote are computed in int64 and cast back."""
    x = args[op in (torch.where, torch.einsum)]
    if not isinstance(x, Value) or op in _ANY_DTYPE:
        return None
    if op in vocabulary.QUANTIZATION and isinstance(x, Constant):  # a cast would lose the weight's name
        return None
    promoted = (
        op in _ACCUMULATING
        and x.dtype != torch.int64
        and not (x.dtype.is_floating_point or x.dtype.is_complex)
    )
    if not promoted and x.dtype not in _WIDE_UNSIGNED:
        return None
    from bridge._builder.recorder import uint64

    signed = x.dtype == torch.uint64 and op not in _BIT_EXACT
    return computed_in(torch.int64, op, args, kwargs, uint64.compute if signed else call)


def computed_in(dtype: torch.dtype, op: Any, args: Any, kwargs: dict[str, Any], compute: Any = call) -> Any:
    """The call, with its operands cast to `dtype` and its result cast back."""
    first = int(op is torch.where)
    own = next(x.dtype for x in nodes_in(args[first:]) if isinstance(x, Value))
    cast = map_nodes(
        args[first:], lambda x: call(Tensor.to, x, dtype) if getattr(x, "dtype", None) == own else x
    )
    result = compute(op, *args[:first], *cast, **kwargs)
    if op is torch.sort:
        return call(Tensor.to, result[0], own), result[1]
    is_number = result.dtype == dtype and op not in (torch.argmax, torch.argmin, torch.nonzero)
    return call(Tensor.to, result, own) if is_number else result


def _hashable(argument: Any) -> Any:
    if isinstance(argument, tuple):
        return tuple(map(_hashable, argument))
    if isinstance(argument, slice):
        return slice, argument.start, argument.stop, argument.step
    return argument.hex() if isinstance(argument, float) else argument  # 0.0 == -0.0 == 0


class _Recorder:
    """`T.add(a, b)` records `torch.add(a, b)`, and `F` does the same for `torch.nn.functional`."""

    def __init__(self, module: ModuleType) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return partial(call, getattr(self._module, name))


T, F, FFT = _Recorder(torch), _Recorder(torch.nn.functional), _Recorder(torch.fft)
