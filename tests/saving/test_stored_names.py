"""Stored graphs call these by name. Each may gain defaulted parameters, and may not move."""

import inspect
import pkgutil

import pytest
import torch

import bridge._conversion  # noqa: F401, which completes the vocabulary
from bridge._builder import vocabulary
from bridge._runtime import storage

PARAMETERS = {
    "gradients:elu": "x alpha",
    "gradients:reciprocal": "x",
    "gradients:refuse": "y sources message",
    "gradients:rsqrt": "x",
    "gradients:sqrt": "x",
    "gradients:with_slope": "y x slope",
    "int8:round_rows": "x dims",
    "int8:round_rows_asymmetric": "x dims",
    "int8:round_whole": "x dims",
    "integer:dynamic_quantize": "x",
    "integer:integer_conv": "x weight x_zero weight_zero stride padding dilation groups",
    "integer:integer_matmul": "a b a_zero b_zero",
    "old_weights:unrounded": "module state prefix _",
    "quantization:dequantize": "q scale zero",
    "quantization:fake_quantize": "x scale zero levels ties",
    "quantization:fake_quantize_range": "x high low inverse scale ties form",
    "quantization:quantize": "x scale zero levels ties",
    "quantization:requantize": "sums multiplier zero levels units",
    "precision:gelu": "x",
    "precision:log_softmax": "x dim",
    "precision:widen": "x",
    "small_inputs:pool": "x kind kernel stride padding dilation overhang",
    "strings:bucket": "x count key",
    "strings:decode": "x",
    "strings:encode": "codes splits",
    "strings:join": "xs separator",
    "strings:length": "x unicode",
    "strings:lower": "x unicode",
    "strings:matches": "x pattern",
    "strings:ngrams": "x splits widths separator pads pad_width keeps_short",
    "strings:replace": "x pattern rewrite everywhere",
    "strings:split": "x separator most",
    "strings:split_at_any": "x delimiters skip_empty",
    "strings:strip": "x",
    "strings:upper": "x",
    "tokenizer:Tokenizer": "ports counts words graph",
    "training:batch_norm": "x mean var weight bias mask eps momentum unbiased training",
    "training:dropout": "x rate shared_axes training",
    "training:dropout_mask": "x shape rate training",
    "training:refuse": "message training",
}


@pytest.mark.parametrize("name", PARAMETERS)
def test_a_stored_call_still_resolves(name):
    function, pinned = pkgutil.resolve_name(f"bridge._runtime.{name}"), PARAMETERS[name].split()
    parameters = list(inspect.signature(function).parameters.values())
    assert [parameter.name for parameter in parameters[: len(pinned)]] == pinned
    assert all(parameter.default is not parameter.empty for parameter in parameters[len(pinned) :])


def test_every_function_that_a_graph_can_call_is_listed():
    functions = filter(inspect.isfunction, vocabulary.RULES)
    ours = {f"{f.__module__}:{f.__name__}" for f in functions if f.__module__.startswith("bridge._runtime")}
    assert ours and ours <= {f"bridge._runtime.{name}" for name in PARAMETERS}


def test_every_torch_call_is_stored_under_a_public_name():
    functions = (op for op in vocabulary.RULES if getattr(torch.Tensor, op.__name__, None) is not op)
    names = {op: storage.name_of(op) for op in functions}
    assert all(pkgutil.resolve_name(name) is op for op, name in names.items())
    assert not [name for name in names.values() if "._" in name and not name.startswith("bridge.")]
