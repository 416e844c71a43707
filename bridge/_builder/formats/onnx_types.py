"""ONNX's codes for element types, which its reader and its writer share."""

from typing import NamedTuple

import torch

TORCH_DTYPES = {
    1: torch.float32,
    2: torch.uint8,
    3: torch.int8,
    4: torch.uint16,
    5: torch.int16,
    6: torch.int32,
    7: torch.int64,
    9: torch.bool,
    10: torch.float16,
    11: torch.float64,
    12: torch.uint32,
    13: torch.uint64,
    16: torch.bfloat16,
}
FLOAT8_DTYPES = {
    17: torch.float8_e4m3fn,
    18: torch.float8_e4m3fnuz,
    19: torch.float8_e5m2,
    20: torch.float8_e5m2fnuz,
}
ONNX_DTYPES = {dtype: code for code, dtype in (TORCH_DTYPES | FLOAT8_DTYPES).items()}


class NarrowType(NamedTuple):
    """A type that weights are stored in, and that nothing is computed in."""

    bits: int
    holder: torch.dtype  # has every value of the type


NARROW_TYPES = {
    **{code: NarrowType(8, dtype) for code, dtype in FLOAT8_DTYPES.items()},
    21: NarrowType(4, torch.uint8),
    22: NarrowType(4, torch.int8),
    23: NarrowType(4, torch.float8_e4m3fn),  # float4e2m1
    24: NarrowType(8, torch.float32),  # float8e8m0
    25: NarrowType(2, torch.uint8),
    26: NarrowType(2, torch.int8),
    27: NarrowType(6, torch.float8_e4m3fn),  # float6e2m3
    28: NarrowType(6, torch.float8_e4m3fn),  # float6e3m2
}
