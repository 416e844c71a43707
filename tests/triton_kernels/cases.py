"""Seeded calls of the recurrent ops and their float64 results, for the CPU and GPU suites alike."""

from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from unittest import mock

import torch

import bridge
from bridge._calls import GruCall, LstmCall
from bridge._runtime import reference
from bridge.triton_kernels import devices, tiling

DTYPES = {"fp32": torch.float32, "tf32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
PRODUCTS = {"fp32": "tf32x3", "tf32": "tf32", "fp16": "fp16", "bf16": "bf16"}  # as a `Tiling` names them
TOLERANCES = {"fp32": 1e-5, "tf32": 2e-3, "fp16": 2e-3, "bf16": 2e-2}
GPUS = {
    90: devices.Limits(processors=132, shared_bytes=227 * 1024),  # H100
    80: devices.Limits(processors=108, shared_bytes=163 * 1024),  # A100
    86: devices.Limits(processors=82, shared_bytes=99 * 1024),  # RTX 3090
    89: devices.Limits(processors=128, shared_bytes=99 * 1024),  # RTX 4090
    100: devices.Limits(processors=148, shared_bytes=227 * 1024),  # B200
    120: devices.Limits(processors=170, shared_bytes=99 * 1024),  # RTX 5090
}


@dataclass(frozen=True)
class Case:
    hidden: int
    precision: str = "fp32"
    batch: int = 3
    steps: int = 3
    inputs: int = 5
    directions: int = 1
    tensors: str = "bias h0 c0"  # the optional tensors that are given
    int8: str = ""  # "row" or "tensor", for the scales and zero points
    options: dict = field(default_factory=dict)
    projection: int = 0  # its size
    norm: bool = False
    gru: bool = False

    def __str__(self):
        extras = [name for name in ("gru", "projection", "norm", "int8", "options") if getattr(self, name)]
        return "-".join([self.precision, f"h{self.hidden}", f"b{self.batch}", *extras])

    def with_everything(self, int8="row", clips=True):
        """Every optional tensor at once, which also takes the most registers."""
        options = {"repeat_output": True}
        if clips:
            options |= {"gate_clip": 1.5} | ({} if self.gru else {"cell_clip": 0.7})
        tensors = "bias h0 c0 peephole lengths mask zero"
        return replace(self, directions=2, tensors=tensors, int8=int8, options=options | self.options)

    def call(self, device="cpu"):
        generator = torch.Generator().manual_seed(self.hidden)
        given = self.tensors.split()
        rows = self.hidden * (3 if self.gru else len(self.options.get("gates", "ifgo")))
        outputs = self.projection or self.hidden

        def floats(*shape, bound=1.0):
            values = (torch.rand(shape, generator=generator) * 2 - 1) * bound
            return values.to(device, DTYPES[self.precision])

        def integers(low, high, *shape, dtype=torch.int8):
            return torch.randint(low, high, shape, generator=generator).to(device, dtype)

        def each(make, *arguments, **keywords):
            return [make(*arguments, **keywords) for _ in range(self.directions)]

        fields = {"x": floats(self.steps, self.batch, self.inputs, bound=2)}
        weights = {"w_ih": (rows, self.inputs), "w_hh": (rows, outputs)}
        if self.projection:
            weights["w_proj"] = outputs, self.hidden
        for name, shape in weights.items():
            bound = shape[1] ** -0.5
            if not self.int8:
                fields[name] = each(floats, *shape, bound=bound)
                continue
            count = shape[0] if self.int8 == "row" else 1
            fields[name] = each(integers, -128, 128, *shape)
            fields[f"{name}_scale"] = [(s + 2) * (bound / 384) for s in each(floats, count)]
            if "zero" in given:
                fields[f"{name}_zero"] = each(integers, -128, 128, count)
        optional = {
            "bias": each(floats, rows),
            "peephole": each(floats, rows - self.hidden),
            "h0": floats(self.directions, self.batch, outputs),
            "c0": floats(self.directions, self.batch, self.hidden),
            "lengths": self.steps - torch.arange(self.batch, device=device) * 2 % (self.steps + 1),
            "mask": integers(0, 3, self.steps, self.batch) > 0,
        }
        fields |= {name: optional[name] for name in given if name != "zero"}
        if "bias" in given:
            fields |= {"bias_ih": each(floats, rows), "bias_hh": each(floats, rows)}
            fields["proj_bias"] = each(floats, outputs, bound=0.3) if self.projection else None
        if self.norm:
            fields["norm_gain"] = each(floats, rows)
        kind = GruCall if self.gru else LstmCall
        return kind(**{name: fields[name] for name in kind._fields if name in fields}, **self.options)


_HARD = "hard_sigmoid(0.2,0.5)"
# Each option alone, as keywords of `Case`.
VARIANTS = {
    "plain": {},
    "no bias or state": {"tensors": ""},
    "h0 alone": {"tensors": "h0"},
    "c0 alone": {"tensors": "c0"},
    "reverse": {"options": {"reverse": True}},
    "two directions": {"directions": 2},
    "peepholes": {"tensors": "c0 peephole"},
    "coupled forget": {"tensors": "bias c0 peephole", "options": {"gates": "igo"}},
    "coupled input": {"tensors": "bias c0 peephole", "options": {"gates": "fgo"}},
    "gate clip": {"options": {"gate_clip": 0.4}},
    "cell clip": {"tensors": "c0 peephole", "options": {"cell_clip": 0.2}},
    "lengths": {"tensors": "h0 c0 lengths", "directions": 2},
    "mask": {"tensors": "h0 c0 mask", "directions": 2},
    "repeat output": {"tensors": "h0 mask lengths", "directions": 2, "options": {"repeat_output": True}},
    "hard sigmoid": {"options": {"activations": "hard_sigmoid(0.9,0.4) tanh tanh"}},
    "functions by direction": {
        "directions": 2,
        "options": {"activations": f"{_HARD} sigmoid tanh sigmoid tanh {_HARD}"},
    },
    "int8 per row": {"int8": "row"},
    "int8 per tensor": {"int8": "tensor", "directions": 2},
    "zero points per row": {"int8": "row", "tensors": "h0 zero", "directions": 2},
    "zero points per tensor": {"int8": "tensor", "tensors": "h0 zero"},
    "gru": {"gru": True},
    "gru with no bias or state": {"gru": True, "tensors": "", "options": {"reverse": True}},
    "gru with a clip and masks": {
        "gru": True,
        "tensors": "bias h0 mask lengths",
        "directions": 2,
        "int8": "row",
        "options": {"gate_clip": 0.6, "repeat_output": True, "activations": f"{_HARD} tanh"},
    },
}
# These swap within a step, so slices can run them only side by side.
SWAPPING_VARIANTS = {
    "projection": {"projection": 6, "tensors": "h0 c0"},
    "projection with a bias and a clip": {"projection": 9, "directions": 2, "options": {"proj_clip": 0.2}},
    "int8 projection per row": {"projection": 6, "int8": "row", "tensors": "bias h0 mask"},
    "int8 projection per tensor": {"projection": 6, "int8": "tensor"},
    "layer norm": {"norm": True, "tensors": "bias h0 c0 peephole"},
    "coupled layer norm": {"norm": True, "tensors": "h0", "options": {"gates": "fgo", "norm_eps": 0.1}},
    "gru that resets first": {"gru": True, "int8": "row", "options": {"reset_after": False}},
}
_IN_CUDNN = ["plain", "no bias or state", "h0 alone", "c0 alone", "reverse", "two directions", "projection"]
_IN_CUDNN += ["int8 per row", "int8 per tensor", "zero points per row", "zero points per tensor"]
_IN_CUDNN += ["gru", "gru with no bias or state"]
CUDNN_VARIANTS = {name: (VARIANTS | SWAPPING_VARIANTS)[name] for name in _IN_CUDNN} | {
    "int8 gru in two directions": {"gru": True, "int8": "row", "directions": 2},
    "int8 projection in two directions": {"projection": 6, "int8": "row", "tensors": "c0", "directions": 2},
}


def map_tensors(function, call):
    def convert(value):
        if isinstance(value, list):
            return [function(tensor) for tensor in value]
        return function(value) if isinstance(value, torch.Tensor) else value

    return type(call)(*map(convert, call))


def in_float64(call):
    return getattr(reference, _op(call))(
        map_tensors(lambda t: t.double() if t.is_floating_point() else t, call)
    )


def run(call, precision="fp32", backend="triton"):
    """Through the public op."""
    with bridge.use_backend(backend), allow_tf32(torch.backends.cudnn.rnn, precision == "tf32"):
        return getattr(torch.ops.bridge, _op(call))(**call._asdict())


def _op(call):
    return "gru" if isinstance(call, GruCall) else "lstm"


@contextmanager
def allow_tf32(switch, allowed):
    before, switch.fp32_precision = switch.fp32_precision, "tf32" if allowed else "ieee"
    try:
        yield
    finally:
        switch.fp32_precision = before


@contextmanager
def on_device(limits):
    """Has the launcher plan for a GPU with these limits, wherever the tensors are."""
    with mock.patch.multiple(devices, limits=lambda device: limits, why_not_on=lambda device: None):
        yield


@contextmanager
def keeping_int8_above(hidden):
    """Brings the int8 kernel down to sizes that are quick to interpret."""
    uncached = tiling.choose_tiling.__wrapped__
    with mock.patch.multiple(tiling, MAX_HIDDEN=hidden, choose_tiling=uncached):
        yield


def error(results, expected):
    """The largest difference, which is NaN if any is."""
    differences = [(a.double() - b).abs().max() for a, b in zip(results, expected, strict=True)]
    return torch.stack(differences).max().item()


def assert_matches_float64(results, call, tolerance):
    for actual, expected in zip(results, in_float64(call), strict=True):
        assert actual.dtype == call.x.dtype
        assert actual.is_contiguous()
        torch.testing.assert_close(actual.double(), expected, rtol=0, atol=tolerance, equal_nan=True)
