"""Reading and writing variables, in TF1's spelling and in TF2's."""

from collections.abc import Callable
from typing import Any

from bridge._builder import T, Value
from bridge._builder.formats import tf_semantics
from bridge._builder.operations.tensors import from_sizes
from bridge.frontends.registry import Sizes
from bridge.frontends.tf import protos
from bridge.frontends.tf.ops.movement import GatherNd, Policy, TensorStridedSliceUpdate, scatter
from bridge.frontends.tf.ops.table import op, refuse
from bridge.frontends.tf.variables import Store, Variable

_NO_VALUE = "the model holds no value for this variable; freeze the graph, or save a SavedModel"
refuse(_NO_VALUE, "VarHandleOp", "Variable", "VariableV2")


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
    return GatherNd(_store.read(variable), indices)


def _update(change: Callable[..., Value]) -> Callable[..., Variable]:
    def run(variable: Variable, *operands: Value, bad_indices_policy: Policy = "", _store: Store) -> Variable:
        options = {"bad_indices_policy": bad_indices_policy} if bad_indices_policy else {}
        return _store.write(variable, change(_store.read(variable), *operands, **options))

    return run


def _rows(how: str) -> Callable[..., Value]:
    def change(x: Value, indices: Value, updates: Value, **policy: str) -> Value:
        updates = T.broadcast_to(updates, [*indices.shape, *x.shape[1:]])
        return scatter(how)(x, indices[..., None], updates, **policy)

    return change


_ASSIGNS: dict[str, Any] = {"Assign": lambda old, new: new, "AssignAdd": T.add, "AssignSub": T.sub}
_SCATTERS = {f"Scatter{how}": _rows(how) for how in ("Update", "Add", "Sub")}
_SCATTERS |= {f"ScatterNd{how}": scatter(how) for how in ("Update", "Add", "Sub")}
op.add_all(_ASSIGNS | {f"{name}VariableOp": change for name, change in _ASSIGNS.items()}, _update)
op.add_all(_SCATTERS | {f"Resource{name}": change for name, change in _SCATTERS.items()}, _update)


@op.also("ResourceStridedSliceAssign")
def StridedSliceAssign(
    variable: Variable,
    begin: Sizes,
    end: Sizes,
    strides: Sizes,
    updates: Value,
    *,
    _store: Store,
    **masks: int,
) -> Variable:
    changed = TensorStridedSliceUpdate(_store.read(variable), begin, end, strides, updates, **masks)
    return _store.write(variable, changed)
