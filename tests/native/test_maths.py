"""The error bounds that docs/compile.md states. BRIDGE_NATIVE_ROUNDS makes the samples denser."""

import math

import pytest
import torch

import bridge
from bridge._builder import call
from tests.calls import module_of
from tests.native.checks import natively
from tests.native.machines import ROUNDS, running_on

ULPS = {
    torch.exp: 1.5,
    torch.log: 1.5,
    torch.sigmoid: 3,
    torch.tanh: 3,
    torch.erf: 2,
    torch.sin: 2,
    torch.cos: 2,
    torch.atan2: 2.5,
    torch.pow: 1.5,
}
BINARY = (torch.atan2, torch.pow)
FLUSHED_SIGMOID = 2.0**-126  # a subnormal result may be zero
SPECIAL = [
    0.0,
    2.0**-149,
    2.0**-127,
    2.0**-126,
    0.5,
    1.0,
    1.5,
    2.0,
    3.0,
    88.7228,
    88.7229,
    103.9,
    2.0**24 - 1,
]
SPECIAL += [2.0**24, math.pi / 2, math.pi, 7.729179e28, torch.finfo().max, math.inf, math.nan]


def arguments(count):
    """Of every scale, then where results change most, and then each pair of special values."""
    bits = torch.arange(-(2**31), 2**31, 2**32 // count | 1).to(torch.int32).view(torch.float32)
    special = torch.tensor([*SPECIAL, *(-number for number in SPECIAL)])
    spans = torch.cat([(torch.rand(count // 4) * 2 - 1) * most for most in (1, 4, 10, 105)])
    powers = (torch.rand(len(bits)) * 280 - 151) / bits.abs().log2()  # whose results span the range
    near_one = 1 + torch.randn(count // 4) * 1e-3
    pairs = [
        (bits, bits[torch.randperm(len(bits))]),
        (bits.abs(), powers),
        (near_one, torch.randn(len(near_one)) * 3e4),
        (spans, spans.roll(1)),
        (spans, (spans.roll(1) * 3).round()),
        torch.cartesian_prod(special, special).T,
    ]
    return [torch.cat(column) for column in zip(*pairs, strict=True)]


def ulps(got, exact):
    """An infinity counts as the first power of two beyond the range."""
    got, exact = (y.double().clamp(-(2.0**128), 2.0**128) for y in (got, exact))
    return (got - exact).abs() / 2.0 ** (exact.abs().log2().floor().clamp(-126, 127) - 23)


@pytest.mark.parametrize(("cpu", "count"), [("host", 2**16), ("sse4", 2**16), ("neon", 2**8)])
def test_error_bounds(cpu, count):
    """SSE4 has no fused multiply-add."""
    inputs, worst = arguments(count), dict.fromkeys(ULPS, 0.0)
    module = module_of(lambda x, y: [call(op, x, *[y][: op in BINARY]) for op in ULPS], inputs)
    with running_on(cpu, "guard after") as calls:
        fast = bridge.compile(module)
        for offset in range(ROUNDS):
            x, y = arguments(count)
            x[:count] = (x[:count].view(torch.int32) + offset * 4099).view(torch.float32)
            for op, got in zip(ULPS, natively(fast, [x, y], calls)[0], strict=True):
                exact = op(x.double(), *[y.double()][: op in BINARY])
                assert torch.equal(got.isnan(), exact.isnan()), op
                assert torch.equal(got.isinf(), exact.float().isinf()), op
                assert torch.equal(got.signbit() & ~got.isnan(), exact.signbit() & ~got.isnan()), op
                flushed = (got == 0) & (exact < FLUSHED_SIGMOID) & (op is torch.sigmoid)
                worst[op] = max(worst[op], ulps(got, exact)[~(flushed | exact.isnan())].max().item())
    print({op.__name__: round(error, 2) for op, error in worst.items()})
    assert not {op.__name__: error for op, error in worst.items() if error > ULPS[op]}
