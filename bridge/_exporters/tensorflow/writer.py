"""Lowers a program to the calls that have rules, and runs its blocks on TensorFlow's symbolic tensors."""

import operator
from collections import ChainMap
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch.nn import functional

from bridge._builder import Block, Constant, Kind, Node, Size, Value, vocabulary
from bridge._builder.graph.nodes import Results, map_nodes
from bridge._builder.lowering import lowered
from bridge._builder.lowering.channels_last import with_channels_last
from bridge._builder.lowering.fixed_point import with_float_kernels
from bridge._builder.lowering.slopes import SLOPED, with_gradients_kept
from bridge._builder.operations.variables import variable
from bridge._builder.programs.program import Program
from bridge._errors import BridgeError, Unsupported
from bridge._exporters.tensorflow.layers import has_kernel
from bridge._exporters.tensorflow.ops import MOVES, RULES
from bridge._exporters.tensorflow.tensors import Tensor, array_of, dtype_of, ints, size_of, static, tf
from bridge._runtime.control_flow import If, Scan, While

_MOST_GATES = 4


def legalised(program: Program) -> Program:
    program = with_channels_last(lowered(with_float_kernels(program), _accepts))
    return lowered(with_gradients_kept(program), _accepts)


def _accepts(node: Node) -> bool:
    """A call of the core is left in its simplest form, and any other is kept only for floats."""
    if node.op in vocabulary.CORE or (node.op is functional.elu and node.args[1] != 1):
        return False
    if node.op is functional.layer_norm:
        x, shape, gain, bias, eps = node.args
        vectors = gain is not None and all(v is None or v.dims == shape[-1:] for v in (gain, bias))
        return vectors and len(shape) == 1 and len(x.dims or ()) > 1 and eps > 0
    if node.op in RULES:
        return node.args[0].dtype.is_floating_point or node.args[0].dtype.is_complex
    return node.op in (*MOVES, *SLOPED, variable) or has_kernel(node)


def _widened(x: Any) -> Any:
    """TensorFlow has few kernels for narrow dtypes, and would add up half precision's rounding errors."""
    if not tf.is_tensor(x) or x.dtype.size >= 4:
        return x
    return tf.cast(x, tf.float32 if x.dtype.is_floating else tf.int32)


class Writer:
    """Writes one block. `stored(constant, name, trainable)` gives the variable for a weight."""

    def __init__(self, stored: Callable[[Constant, str, bool], Any], outer: ChainMap[Any, Any]) -> None:
        self.stored, self.written = stored, outer.new_child()

    def run(self, block: Block, arguments: Sequence[Tensor]) -> list[Tensor]:
        self.written.update(zip(block.params, arguments, strict=True))
        self.tensors(block.nodes)  # in order, which keeps the recursion shallow
        return list(self.tensors(block.results))

    def tensors(self, argument: Any) -> Any:
        return map_nodes(argument, self._tensor)

    def _inner(self, block: Block, *arguments: Tensor) -> list[Tensor]:
        return Writer(self.stored, self.written).run(block, arguments)

    def _tensor(self, node: Node) -> Any:
        if node not in self.written:
            try:
                result = self._write(node)
                if isinstance(node, Value):
                    result = tf.cast(result, dtype_of(node.dtype))
                    result.set_shape(static(node.dims))
            except (Unsupported, TypeError, ValueError) as error:
                what = repr(node.name) if isinstance(node, Constant) else node.op_name
                raise BridgeError(f"cannot write {what} at {node.label!r} as TensorFlow: {error}") from error
            self.written[node] = result
        return self.written[node]

    def _write(self, node: Any) -> Any:
        if isinstance(node, Constant):
            if node.kind == Kind.STORED and not node.dtype.is_floating_point:
                return self.stored(node, "", False).value()
            return tf.constant(array_of(node.tensor))
        if node.op is variable:
            return self.stored(*node.args).value()
        if node.op is operator.getitem and isinstance(node.args[0], Results):
            return self._tensor(node.args[0])[node.args[1]]
        if node.op in (If, Scan, While):
            self.tensors([x for x in node.inputs if isinstance(x, Constant) and x.kind == Kind.STORED])
            control: dict[Any, Any] = {If: self._if, Scan: self._scan, While: self._while}
            return control[node.op](node, *node.args)
        if gate := _gate(node):
            return self._split(node.args[0], gate[0])[gate[1]]
        if node.op is functional.linear and (node.args[1], "transposed") in self.written:
            x, bias = map(_widened, self.tensors(node.args[::2]))
            return RULES[node.op](x, self.written[node.args[1], "transposed"], bias, transposed=True)
        if node.op in MOVES:
            return MOVES[node.op](*self.tensors(node.args), **node.kwargs)
        return RULES[node.op](*map(_widened, self.tensors(node.args)), **node.kwargs)

    def _split(self, x: Value, count: int) -> Sequence[Tensor]:
        if (x, count) not in self.written:
            self.written[x, count] = tf.split(self._tensor(x), count, x.ndim - 1)
        return self.written[x, count]

    def _if(self, node: Results, condition: Node, *branches: Block) -> Sequence[Tensor]:
        test = tf.cast(self._tensor(condition), tf.bool)
        return tf.nest.flatten(tf.cond(test, *(partial(self._inner, block) for block in branches)))

    def _scan(self, node: Results, body: Block, carried: Any, sequences: Any) -> Sequence[Tensor]:
        first, sequences = self.tensors((carried, sequences))
        if any(x.shape[0] == 1 for x in sequences):  # as in a streaming model
            results = self._inner(body, *first, *(tf.squeeze(x, 0) for x in sequences))
            return [*results[: len(first)], *(tf.expand_dims(x, 0) for x in results[len(first) :])]
        steps = tf.cast(size_of(sequences[0], 0), tf.int32)
        rows = [tf.TensorArray(x.dtype, steps).unstack(x) for x in sequences]
        for weight in (x.args[1] for x in body.nodes if x.op is functional.linear):
            if weight.scope is not body.scope:  # a step's product is faster with it transposed beforehand
                self.written.setdefault((weight, "transposed"), tf.transpose(_widened(self._tensor(weight))))

        def step(i: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
            return self._inner(body, *state, *(x.read(i) for x in rows))

        shapes = [static(x.dims) for x in body.params[: len(first)]]
        return self._loop(node.values[len(first) :], first, shapes, step, steps)

    def _while(self, node: Results, body: Block, condition: Value, carried: Any) -> Sequence[Tensor]:
        first = self.tensors((condition, *carried))
        shapes = [static(x.dims) for x in (condition, *body.params)]
        stacks = node.values[len(carried) :]
        return self._loop(stacks, first, shapes, lambda i, state: self._inner(body, *state[1:]), None)[1:]

    def _loop(self, stacks: Sequence[Value], first: Any, shapes: Any, step: Any, steps: Any) -> list[Tensor]:
        """Without `steps`, it runs while the first carried value holds."""
        array = partial(tf.TensorArray, size=0 if steps is None else steps, dynamic_size=steps is None)
        lists = [array(dtype_of(x.dtype), element_shape=static(x.dims)[1:]) for x in stacks]

        def test(i: Tensor, state: Any, lists: Any) -> Tensor:
            return state[0] if steps is None else i < steps

        def body(i: Tensor, state: Any, lists: Any) -> Any:
            results = step(i, state)
            state, rows = results[: len(first)], results[len(first) :]
            return i + 1, state, [x.write(i, row) for x, row in zip(lists, rows, strict=True)]

        invariants = (static(()), shapes, [static(None)] * len(lists))
        count, last, lists = tf.while_loop(test, body, (0, list(first), lists), invariants)
        return [*last, *(self._stacked(x, rows, count) for x, rows in zip(stacks, lists, strict=True))]

    def _stacked(self, stack: Value, rows: Any, count: Tensor) -> Tensor:
        """A list of no rows must be told their shape. A size that only a step could tell is then 0."""
        if stack.dims is None:
            return rows.stack()
        unknown = tf.where(count > 0, ints(-1), 0)
        own = [isinstance(dim, Size) and dim.args[0] is stack for dim in stack.dims[1:]]
        sizes = [
            unknown if is_own else self.tensors(dim) for is_own, dim in zip(own, stack.dims[1:], strict=True)
        ]
        shape = tf.cast(ints(sizes), tf.int32)
        return tf.raw_ops.TensorListStack(
            input_handle=rows.flow, element_shape=shape, element_dtype=rows.dtype
        )


def _gate(node: Any) -> tuple[int, int] | None:
    """The count and the place, if `node` is one of a few equal parts of a last axis. One Split makes all."""
    if node.op is not operator.getitem or len(node.args[1]) != node.args[0].ndim:
        return None
    x, (*others, part) = node.args
    if not isinstance(part, slice) or any(key != slice(None) for key in others):
        return None
    if not isinstance(width := node.shape[-1], int) or not width or (part.step or 1) != 1:
        return None
    (count, rest), (place, offset) = divmod(x.shape[-1], width), divmod(part.indices(x.shape[-1])[0], width)
    return (count, place) if count <= _MOST_GATES and rest == offset == 0 else None
