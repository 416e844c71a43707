"""Control flow. Each function takes its bodies as Python functions, and may call them more than once.

The nodes' arguments are `If(condition, then, otherwise)`, `Scan(body, carried, sequences)` and
`While(body, condition, carried)`. A body reads outer values freely: they become its captures.
"""

from collections.abc import Callable, Sequence

import torch

from bridge._builder.graph import scope
from bridge._builder.graph.nodes import Block, Constant, Dim, Size, Type, Value
from bridge._builder.graph.sizes import agree, are_equal
from bridge._builder.operations.tensors import as_value, require, squeeze
from bridge._builder.recorder.record import T, add_node
from bridge._errors import Invalid, Unsupported
from bridge._runtime.control_flow import If, Scan, While

Body = Callable[..., Sequence[Value]]
# A node whose rank is decided at run time takes the rest of its graph into a branch for each rank.
# That can double the work each time.
MOST_FORKS = 8


def branch(test: Value | Dim, then: Body, otherwise: Body) -> Sequence[Value]:
    """A size counts as true unless it is 0. A result whose rank differs between the branches has no rank."""
    condition = truth(test)
    if isinstance(condition, Constant):
        return then() if condition.tensor.item() else otherwise()
    blocks = []
    for body, other, needed in ((then, otherwise, ~condition), (otherwise, then, condition)):
        try:
            blocks.append(_trace(body, []))
        except Invalid as error:
            require(needed, f"these inputs take a branch that cannot run: {error}")
            return other()
    first, second = blocks
    agree(len(first.results), len(second.results), what="the branches' numbers of results")
    types = [
        _either(_outside(a, first), _outside(b, second))
        for a, b in zip(first.results, second.results, strict=True)
    ]
    # torch.cond needs equal ranks. A compiler can take a size's branch by itself instead.
    by_size = isinstance(test, Size) and any(type.dims is None for type in types)
    return add_node(If, (test if by_size else condition, first, second), {}, tuple(types))


def truth(test: Value | Dim) -> Value:
    return T.reshape(test, []) if isinstance(test, Value) else T.ne(as_value(test, torch.int64), 0)


def squeeze_ones(x: Value) -> Value:
    """`x` without its axes of size 1. A dynamic size that `for_both` has not decided must not be 1."""
    for axis, size in enumerate(x.shape):
        if _is_one(size) is None:
            message = f"a squeeze without axes would drop the dynamic axis {axis}; fix its size with shapes="
            require(truth(size - 1), message)
    return squeeze(x, [axis for axis, size in enumerate(x.shape) if _is_one(size)])


def undecided(x: object) -> Dim | None:
    """A size that keeps `squeeze_ones(x)` from knowing its rank, if `x` is a tensor."""
    dims = x.dims if isinstance(x, Value) else None
    return next((size for size in dims or () if _is_one(size) is None), None)


def for_both(size: Dim, body: Body) -> Sequence[Value]:
    """Branches between `body()` where `size` is not 1, and `body()` where it is."""

    def given(is_one: bool) -> Sequence[Value]:
        scope.current.get().recorded[_is_one, size] = is_one
        return body()

    return branch(size - 1, lambda: given(False), lambda: given(True))


def _is_one(size: Dim) -> bool | None:
    return size == 1 if isinstance(size, int) else scope.current.get().find((_is_one, size))


def scan(body: Body, carried: Sequence[Value], sequences: Sequence[Value]) -> Sequence[Value]:
    """Walks axis 0 of `sequences`. `body(*carried, *elements)` returns the next carried values, then
    any values to stack. The results are the last carried values, then the stacks."""
    if any(x.ndim == 0 for x in sequences):
        raise Invalid("a scalar cannot be scanned")
    steps = agree(*(x.shape[0] for x in sequences), what="the sequences' lengths")
    block, types = _trace_loop(body, carried, [Type(x.dtype, x.shape[1:]) for x in sequences], skip=0)
    stacks = [_stacked(x, block, steps) for x in block.results[len(carried) :]]
    return add_node(Scan, (block, tuple(carried), tuple(sequences)), _sizes(stacks), (*types, *stacks))


def loop(body: Body, condition: Value, carried: Sequence[Value]) -> Sequence[Value]:
    """Runs while the condition holds. `body(*carried)` returns the next condition, and then as for `scan`.

    Use `scan` wherever the number of steps is known beforehand: it compiles with gradients.
    """

    def scalar_body(*params: Value) -> Sequence[Value]:
        again, *rest = body(*params)
        return T.reshape(again, []), *rest

    block, types = _trace_loop(scalar_body, carried, [], skip=1)
    stacks = [_stacked(x, block, None) for x in block.results[1 + len(carried) :]]
    return add_node(
        While, (block, T.reshape(condition, []), tuple(carried)), _sizes(stacks), (*types, *stacks)
    )


def _trace(body: Body, types: Sequence[Type]) -> Block:
    with scope.nested_scope():
        params = [Value(type) for type in types]
        return Block(params, body(*params))


def _trace_loop(
    body: Body, carried: Sequence[Value], elements: list[Type], skip: int
) -> tuple[Block, list[Type]]:
    """Forgets what the body does not preserve of each carried shape, until nothing changes."""
    types = [x.type for x in carried]
    while True:
        block = _trace(body, types + elements)
        if len(block.results) < skip + len(carried):
            raise Invalid("the body returns fewer values than the loop carries")
        widened = [_either(type, x.type) for type, x in zip(types, block.results[skip:], strict=False)]
        if widened == types:
            return block, types
        types = widened


def _either(a: Type, b: Type) -> Type:
    if a.dtype != b.dtype:
        raise Unsupported(f"a value is {a.dtype} on one path and {b.dtype} on another")
    if a.dims is None or b.dims is None or len(a.dims) != len(b.dims):
        return Type(a.dtype, None)
    return Type(a.dtype, tuple(x if are_equal(x, y) else None for x, y in zip(a.dims, b.dims, strict=True)))


def _outside(x: Value, block: Block) -> Type:
    """The type of `x` without the sizes that exist only inside `block`."""
    if x.dims is None:
        return x.type
    return Type(x.dtype, [None if isinstance(d, Size) and d.scope is block.scope else d for d in x.dims])


def _stacked(x: Value, block: Block, steps: Dim | None) -> Type:
    dims = _outside(x, block).dims
    return Type(x.dtype, None if dims is None else [steps, *dims])


def _sizes(stacks: Sequence[Type]) -> dict[str, tuple[Size, ...]]:
    """A loop that runs no steps reads its stacks' sizes, so the block around it must have them."""
    sizes = tuple(dim for stack in stacks for dim in (stack.dims or ())[1:] if isinstance(dim, Size))
    return {"sizes": sizes} if sizes else {}


def counted_loop(body: Body, count: Dim, carried: Sequence[Value]) -> Sequence[Value]:
    """`scan`, with the step's number as the body's last argument."""
    return scan(body, carried, [T.arange(T.sym_max(count, 0))])


def is_true(x: Value) -> bool:
    return isinstance(x, Constant) and x.dtype == torch.bool and bool(x.tensor.all())
