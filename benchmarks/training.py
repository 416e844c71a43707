"""Times a training step of `bridge.nn.LSTM` on the CPU, measures its memory, and prints a Markdown table.

    python benchmarks/training.py [--seconds 2] [--threads 1] [HIDDEN,BATCH,STEPS ...]

Each shape also runs at ten times its length. Above 1, a ratio means that bridge is faster.
docs/performance.md explains the columns. Memory is measured only on Linux.
"""

import argparse
from collections.abc import Callable

import torch
from llvmlite.binding import get_host_cpu_name
from memory import peak_megabytes
from timing import best_seconds
from torch import Tensor, nn

import bridge

SHAPES = ["64,1,100", "256,1,100", "128,16,100", "333,8,100", "512,16,50", "128,1,1"]
COLUMNS = [
    *("Hidden, batch, steps", "ms", "vs nn.LSTM", "Peak MB", "nn.LSTM's peak MB"),
    *("Peephole ms", "vs compiled loop"),
]

Step = Callable[[], tuple[Tensor, ...]]


@torch.compile(dynamic=False, fullgraph=True)
def peephole_cell(
    sums: Tensor, h: Tensor, c: Tensor, w_hh: Tensor, peephole: Tensor
) -> tuple[Tensor, Tensor]:
    (i, f, g, o), (p_i, p_f, p_o) = torch.addmm(sums, h, w_hh.T).chunk(4, 1), peephole.chunk(3)
    c = torch.sigmoid(f + p_f * c) * c + torch.sigmoid(i + p_i * c) * torch.tanh(g)
    return torch.sigmoid(o + p_o * c) * torch.tanh(c), c


def peephole_loop(layer: nn.Module, x: Tensor) -> Tensor:
    """The input product is hoisted, and the cell compiled. Unrolled, the loop would compile for minutes."""
    w_ih, w_hh, b_ih, b_hh, peephole = layer.parameters()
    h, c = (x.new_zeros(x.shape[1], w_hh.shape[1], requires_grad=True) for _ in range(2))
    outputs = []
    for sums in nn.functional.linear(x, w_ih, b_ih + b_hh).unbind():
        h, c = peephole_cell(sums, h, c, w_hh, peephole)
        outputs.append(h)
    return torch.stack(outputs)


def contenders(hidden: int, batch: int, steps: int) -> dict[str, Step]:
    """Each runs forward, then returns the gradients of the input and of every parameter."""
    torch.manual_seed(0)
    x, dy = torch.randn(steps, batch, hidden, requires_grad=True), torch.randn(steps, batch, hidden)
    stock, plain = nn.LSTM(hidden, hidden), bridge.nn.LSTM(hidden, hidden)
    plain.load_state_dict(stock.state_dict())
    peephole = bridge.nn.LSTM(hidden, hidden, peephole=True)

    def step(layer: nn.Module, forward: Callable[[], Tensor] | None = None) -> Step:
        inputs = [x, *layer.parameters()]
        return lambda: torch.autograd.grad(forward() if forward else layer(x)[0], inputs, dy)

    return {
        "plain": step(plain),
        "nn.LSTM": step(stock),
        "peephole": step(peephole),
        "loop": step(peephole, lambda: peephole_loop(peephole, x)),
    }


def check_agreement(ours: Step, theirs: Step) -> None:
    for actual, expected in zip(ours(), theirs(), strict=True):
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4 * float(expected.abs().max()))


def measure(hidden: int, batch: int, length: int, seconds: float) -> list[str]:
    steps = contenders(hidden, batch, length)
    check_agreement(steps["plain"], steps["nn.LSTM"])
    check_agreement(steps["peephole"], steps["loop"])
    times = best_seconds(steps, seconds)
    return [
        f"{hidden}, {batch}, {length}",
        f"{1e3 * times['plain']:.2f}",
        f"{times['nn.LSTM'] / times['plain']:.2f}",
        *(f"{peak_megabytes(steps[name]):.1f}" for name in ("plain", "nn.LSTM")),
        f"{1e3 * times['peephole']:.2f}",
        f"{times['loop'] / times['peephole']:.2f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shapes", nargs="*", default=SHAPES, metavar="HIDDEN,BATCH,STEPS")
    parser.add_argument("--seconds", type=float, default=2, help="the least time to spend on each row")
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    print(f"{get_host_cpu_name()}, threads: {options.threads}, torch {torch.__version__}\n")
    print("|", " | ".join(COLUMNS), "|\n|" + "---|" * len(COLUMNS))
    for shape in options.shapes:
        hidden, batch, length = map(int, shape.split(","))
        torch.compiler.reset()  # or the shapes would add up to the limit on recompiles
        for factor in (1, 10):
            print("|", " | ".join(measure(hidden, batch, factor * length, options.seconds)), "|", flush=True)


if __name__ == "__main__":
    main()
