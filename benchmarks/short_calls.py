"""Times one step of a tiny LSTM in eager mode, which is nearly all Python and torch's dispatcher.

The dispatcher's share is an op with the same schema, whose kernel returns at once.
"""

import argparse

import torch
from timing import best_seconds

import bridge
from bridge._builder import Block, Constant, Kind, Value, call
from bridge._builder.graph import scope
from bridge._builder.programs.emit import to_module
from bridge._builder.programs.program import Program, State, placeholder
from bridge._runtime.signature import Port, Signature

LSTM, HIDDEN = torch.ops.bridge.lstm.default, 8
SHAPE = (1, 1, HIDDEN)


def with_kept_state(weights: list[torch.Tensor]) -> torch.nn.Module:
    """What a stateful Keras layer converts to."""
    with scope.program_scope():
        x = placeholder(port := Port("x", torch.float32, SHAPE))
        h, c = Value(x.type), Value(x.type)
        results = call(LSTM, x, *([Constant(weight, "weight", Kind.WEIGHT)] for weight in weights), h, c)
        state = tuple(State(name, Constant(torch.zeros(SHAPE)), SHAPE) for name in "hc")
        return to_module(Program(Signature((port,), ("y",)), Block([x, h, c], results), state))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=3)
    options = parser.parse_args()
    torch.set_num_threads(1)
    x, h, c = (torch.randn(SHAPE) for _ in range(3))
    w_ih, w_hh, bias = (
        torch.randn(4 * HIDDEN, HIDDEN),
        torch.randn(4 * HIDDEN, HIDDEN),
        torch.randn(4 * HIDDEN),
    )
    library = torch.library.Library("benchmark", "DEF")
    library.define(str(LSTM._schema).removeprefix("bridge::"))
    library.impl("lstm", lambda keys, *tensors: (x, h, c), "Autograd", with_keyset=True)
    empty, kept = torch.ops.benchmark.lstm.default, with_kept_state([w_ih, w_hh, bias])
    ours, theirs = bridge.nn.LSTM(HIDDEN, HIDDEN), torch.nn.LSTM(HIDDEN, HIDDEN)
    runs = {
        "The dispatcher alone": lambda: empty(x, [w_ih], [w_hh], [bias], h, c),
        "`torch.ops.bridge.lstm`": lambda: LSTM(x, [w_ih], [w_hh], [bias], h, c),
        "`bridge.nn.LSTM`": lambda: ours(x, (h, c)),
        "A converted module with kept state": lambda: kept(x),
        "`nn.LSTM`": lambda: theirs(x, (h, c)),
    }
    with torch.no_grad():
        times = best_seconds(runs, options.seconds)
    print("| One step | µs | vs nn.LSTM |\n|---|--:|--:|")
    for name, seconds in times.items():
        print(f"| {name} | {1e6 * seconds:.1f} | {times['`nn.LSTM`'] / seconds:.2f} |")


if __name__ == "__main__":
    main()
