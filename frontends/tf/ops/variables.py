"""Reading and writing variables, in TF1's spelling and in TF2's."""

from collections.abc import Callable
from typing import Any, NoReturn

from bridge._builder import T, Value
from bridge._builder.formats import tf_semantics
from bridge._builder.operations import indexing
from bridge._builder.operations.tensors import from_sizes
from bridge._errors import Unsupported
from bridge.frontends.registry import Ints, Sizes
from bridge.frontends.tf import protos
from bridge.frontends.tf.graph import Node
from bridge.frontends.tf.ops.movement import TensorStridedSliceUpdate
from bridge.frontends.tf.ops.table import op
from bridge.frontends.tf.variables import Store, Variable


def _without_value(*, _node: Node) -> NoReturn:
    raise Unsupported("the model holds no value for this variable; freeze the graph, or save a SavedModel")


op.add_all(dict.fromkeys(("VarHandleOp", "Variable", "VariableV2")), lambda _: _without_value)


@op
def ReadVariableOp(variable: Variable, *, dtype: int, _store: Store) -> Value:
    return _store.read(variable)


@op
def VariableShape(variable: Variable, *, out_type: int, _store: Store) -> Value:
    return from_sizes(_store.read(variable).shape, protos.dtype(out_type))


@op
def ResourceGather(
    variable: Variable, indices: Value, *, dtype: int, batch_dims: int, _store: Store
) -> Value:
    axis = batch_dims + indices.ndim if batch_dims < 0 else batch_dims
    return tf_semantics.gather(_store.read(variable), indices, axis, axis)


@op
def ResourceGatherNd(variable: Variable, indices: Value, *, dtype: int, _store: Store) -> Value:
    return indexing.gather_nd(_store.read(variable), indices)


def _update(change: Callable[..., Value]) -> Callable[..., Variable]:
    def run(variable: Variable, *operands: Value, _store: Store) -> Variable:
        return _store.write(variable, change(_store.read(variable), *operands))

    return run


def _rows(reduce: str | None, sign: int = 1) -> Callable[..., Value]:
    def change(x: Value, indices: Value, updates: Value) -> Value:
        updates = T.broadcast_to(updates * sign, [*indices.shape, *x.shape[1:]])
        return indexing.scatter_nd(x, indices[..., None], updates, reduce)

    return change


def _elements(reduce: str | None, sign: int = 1) -> Callable[..., Value]:
    return lambda x, indices, updates: indexing.scatter_nd(x, indices, updates * sign, reduce)


_ASSIGNS: dict[str, Any] = {"Assign": lambda old, new: new, "AssignAdd": T.add, "AssignSub": T.sub}
_SCATTERS = {"ScatterUpdate": _rows(None), "ScatterAdd": _rows("sum"), "ScatterSub": _rows("sum", -1)}
_SCATTERS |= {"ScatterNdUpdate": _elements(None), "ScatterNdAdd": _elements("sum")}
_SCATTERS |= {"ScatterNdSub": _elements("sum", -1)}
op.add_all(_ASSIGNS | {f"{name}VariableOp": change for name, change in _ASSIGNS.items()}, _update)
op.add_all(_SCATTERS | {f"Resource{name}": change for name, change in _SCATTERS.items()}, _update)


@op
def StridedSliceAssign(
    variable: Variable,
    begin: Sizes,
    end: Sizes,
    strides: Ints,
    updates: Value,
    *,
    _store: Store,
    **masks: int,
) -> Variable:
    changed = TensorStridedSliceUpdate(_store.read(variable), begin, end, strides, updates, **masks)
    return _store.write(variable, changed)


op.add("ResourceStridedSliceAssign", StridedSliceAssign)
