"""The version that TensorFlow's converter gives a builtin op.

A runtime refuses a version that is newer than its kernel. Given too low a version, it may misread the op.
"""

import math
from collections.abc import Sequence
from typing import Any

from bridge._builder.formats.tflite_schema import TYPE_NAMES

# The first rule whose traits an op all has gives its version, and otherwise that is 1. A trait is a type of
# the op's data, an option that is set, or one of those in `_traits`. Only ops and types that bridge writes.
_RULES = {
    "CONV_2D": "grouped 6, INT8 3, hybrid per_channel 5, hybrid 2",
    "DEPTHWISE_CONV_2D": "hybrid per_channel 6, hybrid 4, INT8 3, dilated 2",
    "TRANSPOSE_CONV": "fusedActivationFunction 4, fourth_input 3, wide 3, int8_weights 2",
    "FULLY_CONNECTED": "hybrid per_channel 12, two_inputs 6, keepNumDims 5, INT8 4, "
    "hybrid asymmetricQuantizeInputs 9, hybrid 3",
    "BATCH_MATMUL": "INT8 2, hybrid asymmetricQuantizeInputs 4",
    "UNIDIRECTIONAL_SEQUENCE_LSTM": "hybrid asymmetricQuantizeInputs 3, hybrid 2",
    "QUANTIZE": "to_INT16 2",
    "DEQUANTIZE": "FLOAT16 3, INT8 scales 5, INT8 2",
    "CAST": "to_INT8 3, wide 1, INT8 3",
    "ADD": "INT64 4, INT8 2",
    "SUB": "INT64 4, broadcasts rank_5 3, INT8 2",
    "MUL": "INT64 5, wide 2, enlarges 3, INT8 2",
    "DIV": "broadcasts rank_5 2",
    "MAXIMUM MINIMUM": "broadcasts rank_5 3, INT8 2",
    "FLOOR_DIV": "FLOAT32 2",
    "ABS": "INT32 5, INT8 2, UINT8 2",
    "RELU GELU": "INT8 2, UINT8 2",
    "LEAKY_RELU": "wide 2",
    "SIGN": "INT32 2",
    "RANGE": "INT64 2",
    "ARG_MAX ARG_MIN": "BOOL 3, INT8 2",
    "GATHER": "batchDims 5, INT16 4, BOOL 3, INT8 2",
    "GATHER_ND": "BOOL 5, INT16 3",
    "TRANSPOSE": "rank_6 6, INT16 5, rank_5 4, BOOL 3, INT8 2",
    "STRIDED_SLICE": "ellipsisMask 6, newAxisMask 6, rank_5 4, BOOL 3, INT8 2",
    "SLICE": "rank_5 5, INT16 4, INT8 2",
    "PAD PADV2": "BOOL 5, rank_5 4, INT16 3, INT8 2",
    "PACK CONCATENATION MIRROR_PAD": "INT16 3, INT8 2",
    "REVERSE_V2": "INT8 3, BOOL 2",
    "TILE": "INT8 3",
    "FILL": "to_INT16 3, to_INT8 3, to_BOOL 2",
    "BROADCAST_TO": "INT16 3, INT8 3, 2",
    "DYNAMIC_UPDATE_SLICE": "INT16 4",
    "RESIZE_BILINEAR": "halfPixelCenters 3, INT8 2",
    "RESIZE_NEAREST_NEIGHBOR": "halfPixelCenters 3, alignCorners 3, INT8 2",
    "EXP LOG SQRT RSQRT TANH LOGISTIC RELU6 SOFTMAX LOG_SOFTMAX L2_NORMALIZATION SQUARED_DIFFERENCE "
    "MAX_POOL_2D AVERAGE_POOL_2D SUM MEAN REDUCE_MAX REDUCE_MIN REDUCE_PROD TOPK_V2 "
    "EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL": "INT8 2",
}
_PARSED = {
    type: [(set(traits), int(number)) for *traits, number in map(str.split, rules.split(","))]
    for types, rules in _RULES.items()
    for type in types.split()
}


def version(type: str, operator: Any, tensors: Sequence[Any]) -> int:
    """`operator` and `tensors` are the schema's objects."""
    traits = _traits(type, operator, tensors) if type in _PARSED else set()
    return next((number for needed, number in _PARSED.get(type, ()) if needed <= traits), 1)


def _traits(type: str, operator: Any, tensors: Sequence[Any]) -> set[str]:
    inputs, result = [tensors[i] for i in operator.inputs if i >= 0], tensors[operator.outputs[0]]
    x, other = inputs[2 if type == "TRANSPOSE_CONV" else 0], inputs[:2][-1]
    shape, other_shape = ([] if t.shape is None else list(t.shape) for t in (x, other))
    scales, other_scales, result_scales = map(_scales, (x, other, result))
    options = vars(operator.builtinOptions) if operator.builtinOptions else {}
    rank, int8_weights = max(len(shape), len(other_shape)), TYPE_NAMES[other.type] == "INT8"
    # The converter gives an op on quantised int16 the version that it has for int8.
    wide = TYPE_NAMES[x.type] == "INT16" and scales not in ([], [1.0])
    traits = {
        "INT8" if wide else TYPE_NAMES[x.type]: True,
        "wide": wide,
        f"to_{TYPE_NAMES[result.type]}": True,
        "scales": len(scales) > 1,
        "rank_5": rank >= 5,
        "rank_6": rank >= 6,
        "broadcasts": shape != other_shape,
        "enlarges": scales and result_scales and math.prod(scales + other_scales) >= result_scales[0],
        "two_inputs": len(operator.inputs) == 2,
        "fourth_input": len(inputs) == 4,
        "int8_weights": int8_weights,
        "hybrid": int8_weights and TYPE_NAMES[x.type] == "FLOAT32",
        "per_channel": other_shape and len(other_scales) == other_shape[-1 if "DEPTHWISE" in type else 0],
        "grouped": shape[-1:] != other_shape[-1:],
        "dilated": options.get("dilationHFactor", 1) * options.get("dilationWFactor", 1) != 1,
    }
    return {name for name, holds in (options | traits).items() if holds}


def _scales(tensor: Any) -> list[float]:
    return (
        []
        if not tensor.quantization or tensor.quantization.scale is None
        else list(tensor.quantization.scale)
    )
