"""What pickles, source folders and exported programs name. Nothing here may move or change its meaning.

A graph leaves out each argument that has its default, so the defaults are part of what is stored.
"""

import inspect
import io
import pickle
import pkgutil
import re

import pytest
import torch

import bridge._conversion  # noqa: F401, which completes the vocabulary
from bridge._builder import vocabulary
from bridge._runtime import int8_layers, small_inputs, storage
from bridge._runtime.fixed_point import ops, tables
from tests.saving.test_saving import FORMATS

# Each may gain defaulted parameters at its end.
PARAMETERS = {
    "calibrated:Layer": "name snr alone",
    "calibrated:Report": "layers outputs input_grids output_grids",
    "fixed_point.kernel:Kernel": "name inputs output options={} activation='NONE' rest=()",
    "gradients:elu": "x alpha",
    "gradients:reciprocal": "x",
    "gradients:refuse": "y sources message",
    "gradients:rsqrt": "x",
    "gradients:sqrt": "x",
    "gradients:with_slope": "y x slope",
    "int8:round_rows": "x dims=(-1,)",
    "int8:round_rows_asymmetric": "x dims=(-1,)",
    "int8:round_whole": "x dims=()",
    "integer:dynamic_quantize": "x",
    "integer:integer_conv": "x weight x_zero weight_zero stride padding dilation groups",
    "integer:integer_matmul": "a b a_zero b_zero",
    "module:restore": "cls fields graph",
    "old_weights:unrounded": "module state prefix _",
    "precision:gelu": "x",
    "precision:log_softmax": "x dim",
    "precision:widen": "x",
    "quantization:dequantize": "q scale zero=None",
    "quantization:fake_quantize": "x scale zero levels ties='even'",
    "quantization:fake_quantize_range": "x high low inverse scale ties='up' form='product'",
    "quantization:quantize": "x scale zero levels ties='even'",
    "quantization:requantize": "sums multiplier zero levels units",
    "small_inputs:amax": "x dim keepdim=False",
    "small_inputs:amin": "x dim keepdim=False",
    "small_inputs:fft": "x n dim",
    "small_inputs:ifft": "x n dim",
    "small_inputs:irfft": "x n dim",
    "small_inputs:pool": "x kind kernel stride padding dilation overhang",
    "small_inputs:rfft": "x n dim",
    "state:State": "name initial kept",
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
    "training:batch_norm": "x mean var weight bias mask=None eps momentum unbiased=False training=False",
    "training:dropout": "x rate shared_axes=() training=False",
    "training:dropout_mask": "x shape rate training=False",
    "training:refuse": "message training=False",
}
# These are restored from their attributes, which the fixtures hold them to.
CLASSES = [
    "calibrated:CalibratedModule",
    *(f"control_flow:{name}" for name in ("If", "Scan", "While")),
    *(f"int8_layers:Conv{kind}{rank}d" for kind in ("", "Transpose") for rank in (1, 2, 3)),
    "int8_layers:Linear",
    "module:ConvertedModule",
    "module:StoredGraph",
]
STABLE = {"bridge:compile", "bridge.nn:GRU", "bridge.nn:LSTM"}
STABLE |= {f"bridge._runtime.{name}" for name in (*PARAMETERS, *CLASSES)}
SCHEMAS = [torch._C.parse_schema(line) for line in (FORMATS[1] / "schemas.txt").read_text().splitlines()]
# The names in the JSON that `bridge::fixed_point` takes.
KERNELS = """
    ABS ADD AVERAGE_POOL_2D BATCH_MATMUL CONCATENATION CONV_2D DEPTHWISE_CONV_2D DIV ELU EQUAL EXP
    FULLY_CONNECTED GELU GREATER GREATER_EQUAL HARD_SWISH L2_NORMALIZATION LEAKY_RELU LESS LESS_EQUAL LOG
    LOGISTIC LOG_SOFTMAX MEAN MUL NEG NOT_EQUAL PRELU QUANTIZE REDUCE_PROD RELU RELU6 RELU_0_TO_1
    RELU_N1_TO_1 RESIZE_BILINEAR RSQRT SOFTMAX SQRT SQUARED_DIFFERENCE SUB SUM SVDF SVDF-state TANH
    TRANSPOSE_CONV
"""


def unstable_names(module):
    """The names of bridge's that a pickle of `module` holds and may not, and the private ones of torch's."""
    names = set()

    class Naming(pickle.Unpickler):
        def find_class(self, home, name):
            names.add(f"{home}:{name}")
            return super().find_class(home, name)

    Naming(io.BytesIO(content := pickle.dumps(module))).load()
    names |= {name.decode() for name in re.findall(rb"bridge[\w.]*:\w+", content)}  # the calls of its graphs
    return {name for name in names if name.startswith(("bridge", "torch._C"))} - STABLE


@pytest.mark.parametrize("name", PARAMETERS)
def test_a_stored_call_still_resolves(name):
    function, pinned = pkgutil.resolve_name(f"bridge._runtime.{name}"), PARAMETERS[name].split()
    parameters = inspect.signature(function).parameters.values()
    found = [x.name if x.default is x.empty else f"{x.name}={x.default!r}" for x in parameters]
    assert found[: len(pinned)] == pinned
    assert all("=" in parameter for parameter in found[len(pinned) :])


def test_a_stored_class_still_resolves():
    assert all(
        issubclass(pkgutil.resolve_name(f"bridge._runtime.{name}"), torch.nn.Module) for name in CLASSES
    )


@pytest.mark.parametrize("old", SCHEMAS, ids=lambda schema: schema.name)
def test_a_stored_op_has_only_gained_defaulted_arguments(old):
    def described(schema, kwarg_only):
        arguments = (x for x in schema.arguments if x.kwarg_only == kwarg_only)
        return [(x.name, str(x.real_type), x.default_value, x.has_default_value()) for x in arguments]

    new = getattr(torch.ops.bridge, old.name.removeprefix("bridge::")).default._schema
    assert [str(x.type) for x in new.returns] == [str(x.type) for x in old.returns]
    for kwarg_only in (False, True):
        before, now = described(old, kwarg_only), described(new, kwarg_only)
        assert now[: len(before)] == before and all(has_default for *_, has_default in now[len(before) :])


def test_the_integer_kernels_keep_their_names():
    assert {name.replace(" ", "-") for name in (*ops.FORMS, *tables.FLOATS)} == set(KERNELS.split())


def test_all_that_a_module_can_hold_is_listed():
    held = (*vocabulary.RULES, *small_inputs.ORIGINALS, *int8_layers.BY_FLOAT_LAYER.values())
    names = {storage.name_of(op) for op in held if getattr(torch.Tensor, op.__name__, None) is not op}
    names.discard("bridge._runtime.fixed_point.generic:high_half")  # which only lowering records
    assert {name for name in names if name.startswith("bridge._runtime")} <= STABLE
    ops = {name.split(".")[2] for name in names if name.startswith("torch:ops.bridge.")}
    assert "lstm" in ops and {f"bridge::{op}" for op in ops} <= {schema.name for schema in SCHEMAS}


def test_every_torch_call_is_stored_under_a_public_name():
    functions = (op for op in vocabulary.RULES if getattr(torch.Tensor, op.__name__, None) is not op)
    names = {op: storage.name_of(op) for op in functions}
    assert all(pkgutil.resolve_name(name) is op for op, name in names.items())
    assert not [name for name in names.values() if "._" in name and not name.startswith("bridge.")]
