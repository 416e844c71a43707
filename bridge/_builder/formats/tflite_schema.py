"""The names and numbers of TFLite's schema, for its reader and its writer."""

import torch
from ai_edge_litert import schema_py_generated as schema

__all__ = ["DTYPES", "OP_NAMES", "TYPE_NAMES", "names_of", "schema"]


def names_of(enum: type) -> dict[int, str]:
    return {number: name for name, number in vars(enum).items() if not name.startswith("_")}


OP_NAMES = names_of(schema.BuiltinOperator)
TYPE_NAMES = names_of(schema.TensorType)
DTYPES: dict[int, torch.dtype] = {
    number: getattr(torch, name.lower())
    for number, name in TYPE_NAMES.items()
    if name.endswith(("INT8", "16", "32", "64", "128", "BOOL"))
}
