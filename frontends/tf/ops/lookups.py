"""Lookup tables of integer keys, as tensors. In a tokenizer those keys are the handles of strings."""

from dataclasses import dataclass

import torch
from torch import Tensor

from bridge._builder import T, Value
from bridge._builder.graph.constants import literal
from bridge._builder.operations.indexing import gather
from bridge._builder.operations.tensors import cast, full
from bridge._errors import Unsupported
from bridge.frontends.tf import protos, tables
from bridge.frontends.tf.graph import Node
from bridge.frontends.tf.ops import hashes  # noqa: F401, for the keys that a table lacks
from bridge.frontends.tf.ops.table import op

_SPARSEST, _SMALL = 8, 1 << 12  # a slot for each possible key: so many for each real one, or so many in all


@dataclass(frozen=True)
class Table:
    keys: Tensor  # sorted, as int64
    values: Tensor


@op.also(*tables.TABLES)
def HashTable(*, _node: Node) -> Table:
    if tables.KEYS not in _node.attrs:
        raise Unsupported(_node.attr(tables.FAULT) or "it is made inside a loop or a branch")
    keys, values = (protos.tensor(_node.attr(name)) for name in (tables.KEYS, tables.VALUES))
    keys, order = keys.long().sort()
    return Table(keys, values[order])


def _position(keys: Tensor, x: Value) -> Value:
    """Where each of `x` is among the keys, if it is there at all."""
    low, high = int(keys[0]), int(keys[-1])
    if high - low < max(_SPARSEST * len(keys), _SMALL):
        slots = torch.zeros(high - low + 1, dtype=torch.int64).index_put_(
            (keys - low,), torch.arange(len(keys))
        )
        return gather(literal(slots), 0, T.where((x >= low) & (x <= high), x - low, 0))
    position, count, ordered = full(x.shape, 0, torch.int64), len(keys), literal(keys)
    while count > 1:  # a binary search, in as many steps for every key
        middle = position + count // 2
        position, count = T.where(gather(ordered, 0, middle) <= x, middle, position), count - count // 2
    return position


@op.also("LookupTableFind")
def LookupTableFindV2(table: Table, x: Value, default: Value) -> Value:
    keys, values, x = table.keys, table.values, cast(x, torch.int64)
    if not len(keys):
        return T.broadcast_to(default, [*x.shape, *values.shape[1:]])
    position = _position(keys, x)
    found = T.eq(gather(literal(keys), 0, position), x)
    return T.where(
        found[..., None] if values.ndim > 1 else found, gather(literal(values), 0, position), default
    )


@op.also("LookupTableSize")
def LookupTableSizeV2(table: Table) -> Value:
    return literal(len(table.keys), torch.int64)
