"""What TFLite Micro runs. It ends the process on some of the rest, and misreads a little of it."""

from typing import Any

import torch

from bridge._errors import BridgeError
from bridge._exporters.tflite.graph import LAYERS, Graph, Operator, Tensor

_FLOAT, _QUANTIZED = {torch.float32}, {torch.int8, torch.int16}
_NUMBERS = _FLOAT | _QUANTIZED | {torch.int32}
_ANY = _NUMBERS | {torch.bool, torch.uint8}
_COMPARED = _FLOAT | {torch.int8, torch.int32}
_BY_DTYPES: list[tuple[set[Any], str]] = [
    (_FLOAT, "NEG EXP LOG SQRT SIN COS FLOOR CEIL ROUND SQUARE FLOOR_DIV FLOOR_MOD CUMSUM"),
    (_FLOAT | {torch.int8}, "HARD_SWISH ELU PRELU L2_NORMALIZATION LOG_SOFTMAX RESIZE_BILINEAR"),
    (_FLOAT | {torch.int8}, "REDUCE_MAX REDUCE_MIN ARG_MAX ARG_MIN GATHER GATHER_ND MIRROR_PAD SVDF"),
    (
        _FLOAT | _QUANTIZED,
        "ABS RSQRT RELU RELU6 LEAKY_RELU LOGISTIC TANH SOFTMAX SUM MEAN SELECT_V2 TRANSPOSE",
    ),
    (_FLOAT | _QUANTIZED, "CONV_2D DEPTHWISE_CONV_2D TRANSPOSE_CONV FULLY_CONNECTED BATCH_MATMUL"),
    (_FLOAT | _QUANTIZED, "MAX_POOL_2D AVERAGE_POOL_2D RESIZE_NEAREST_NEIGHBOR UNIDIRECTIONAL_SEQUENCE_LSTM"),
    (_NUMBERS, "ADD SUB MUL MAXIMUM MINIMUM PACK PAD PADV2 DYNAMIC_UPDATE_SLICE"),
    (_NUMBERS | {torch.bool}, "CAST CONCATENATION SLICE STRIDED_SLICE"),
    (_COMPARED, "DIV SQUARED_DIFFERENCE FILL LESS LESS_EQUAL GREATER GREATER_EQUAL"),
    (_COMPARED | {torch.bool}, "EQUAL NOT_EQUAL"),
    ({torch.bool}, "LOGICAL_AND LOGICAL_OR LOGICAL_NOT"),
    (_ANY, "QUANTIZE DEQUANTIZE RESHAPE EXPAND_DIMS SQUEEZE BROADCAST_TO REVERSE_V2 SHAPE"),
    (_ANY | {None}, "IF WHILE CALL_ONCE VAR_HANDLE READ_VARIABLE ASSIGN_VARIABLE"),
]
# The dtypes of an op's data, which is its first input unless `_DATA_AT` says otherwise.
DTYPES = {type: dtypes for dtypes, types in _BY_DTYPES for type in types.split()}
_DATA_AT = {"SELECT_V2": 1, "FILL": 1, "TRANSPOSE_CONV": 2}
MOST_AXES = {"STRIDED_SLICE": 4, "PRELU": 4, "TRANSPOSE": 5, "BROADCAST_TO": 5, "SLICE": 5, "MIRROR_PAD": 5}
MOST_JOINED = 10
_LSTM_EXTRAS = {"peepholes": 10, "a projection": 16, "layer norm": 21}  # by an input that each needs
_ODD_METHODS = {"PADV2": "PadV2", "CUMSUM": "CumSum"}
_ODD_METHODS |= {"UNIDIRECTIONAL_SEQUENCE_LSTM": "UnidirectionalSequenceLSTM"}


def data_of(operator: Operator) -> Tensor | None:
    return operator.inputs[_DATA_AT.get(operator.type, 0)] if operator.inputs else None


def lack(operator: Operator) -> str | None:
    """What Micro would need for this operator."""
    type, inputs, x = operator.type, operator.inputs, data_of(operator)
    if any(t is not None and -1 in t.signature for t in inputs):  # the op that made it has the blame
        return None
    if type not in DTYPES:
        return type
    if any(-1 in y.signature for y in operator.outputs):
        return f"{type} whose size depends on values"
    if any(t is not None and 0 in t.shape for t in (*inputs, *operator.outputs)) and not _makes_scalar(
        operator
    ):
        return f"{type} of an empty tensor"
    if x is None:
        return None
    results = {y.dtype for y in operator.outputs}
    if x.dtype not in DTYPES[type]:
        return f"{type} of {x.dtype}"
    if type in ("CAST", "QUANTIZE") and torch.uint8 in (both := {x.dtype, *results}):
        return (
            None if type == "QUANTIZE" and torch.int8 in both else f"{type} between {sorted(map(str, both))}"
        )
    if max(len(t.shape) for t in (x, *operator.outputs)) > MOST_AXES.get(type, 6):
        return f"{type} of so many axes"
    is_lstm = type == "UNIDIRECTIONAL_SEQUENCE_LSTM"
    if (type in LAYERS or is_lstm) and x.dtype == torch.float32 and inputs[1 + is_lstm].dtype == torch.int8:
        return f"hybrid {type}"
    return _lstm_lack(inputs) if is_lstm else None


def _makes_scalar(operator: Operator) -> bool:
    """Its shape is an empty tensor, which Micro does not read."""
    return operator.type == "RESHAPE" and not operator.outputs[0].shape


def _lstm_lack(inputs: list[Tensor | None]) -> str | None:
    extras = [name for name, at in _LSTM_EXTRAS.items() if at < len(inputs) and inputs[at] is not None]
    extras += ["coupled gates"] * (inputs[1] is None)
    return f"LSTM with {' and '.join(extras)}; quantize with lstm='loop'" if extras else None


def check(main: Graph) -> None:
    causes: dict[str, str] = {}
    for graph in main.with_subgraphs():
        for operator in graph.operators:
            if cause := lack(operator):
                causes.setdefault(cause, next((y.name for y in operator.outputs), "its state"))
    if causes:
        lines = "".join(f"\n  at {name!r}: it has no {cause}" for cause, name in causes.items())
        raise BridgeError(f"TFLite Micro cannot run this module:{lines}")


def method(type: str) -> str:
    """The call of `MicroMutableOpResolver` that registers an op."""
    return f"Add{_ODD_METHODS.get(type) or type.title().replace('_', '')}"
