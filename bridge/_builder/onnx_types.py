"""ONNX's codes for element types, which its reader and its writer share."""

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
ONNX_DTYPES = {dtype: code for code, dtype in TORCH_DTYPES.items()}
