"""Times `bridge::lstm` on the CPU beside onnxruntime and `nn.LSTM`, and prints a Markdown table.

    python benchmarks/cpu_kernel.py [--seconds 1] [HIDDEN,BATCH,STEPS ...]

Above 1, a ratio means that bridge is faster. docs/performance.md explains the columns.
"""

import argparse
import platform
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numba
import numpy as np
import onnxruntime
import torch
from cpu_limits import float_lstm_seconds
from llvmlite.binding import get_host_cpu_name
from onnx import TensorProto, helper, numpy_helper
from timing import best_seconds
from torch import Tensor

import bridge
from bridge._cpu_kernels import target


class Shape(NamedTuple):
    hidden: int  # also the input size
    batch: int
    steps: int


SHAPES = [
    Shape(128, 1, 1),
    *(Shape(hidden, 1, 100) for hidden in (64, 100, 128, 256, 333, 512, 1024)),
    *(Shape(hidden, batch, 100) for batch in (4, 8) for hidden in (64, 128, 333, 512, 1024)),
    *(Shape(hidden, 16, 100) for hidden in (64, 128, 333, 512, 1024)),
    Shape(256, 64, 100),
]
# Each column divides the first contender's time by the second's.
COLUMNS = {
    "vs onnxruntime": ("onnxruntime", "float"),
    "vs nn.LSTM": ("nn.LSTM", "float"),
    "int8 vs onnxruntime int8": ("onnxruntime int8", "int8"),
    "int8 weights vs float32": ("float", "int8 weights"),
    "two threads vs one": ("float", "two threads"),
    "of the limit": ("limit", "float"),
}


def onnx_order(gates: Tensor) -> np.ndarray:
    i, f, g, o = gates.chunk(4)
    return torch.cat([i, o, f, g])[None].numpy()


def onnx_lstm(op: str, constants: dict[str, np.ndarray], feeds: dict[str, np.ndarray]) -> Callable[[], Any]:
    inputs = ["x", "w", "r", "b", "", "h0", "c0"]
    if op == "DynamicQuantizeLSTM":
        inputs += ["", "w_scale", "w_zero", "r_scale", "r_zero"]
    domain = "" if op == "LSTM" else "com.microsoft"
    node = helper.make_node(op, inputs, ["y", "h", "c"], domain=domain, hidden_size=feeds["h0"].shape[2])
    graph = helper.make_graph(
        [node],
        "lstm",
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, x.shape) for name, x in feeds.items()],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in node.output],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    opsets = [helper.make_opsetid("", 14), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    runner = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return lambda: runner.run(None, feeds)


def contenders(shape: Shape) -> dict[str, Callable[[], Any]]:
    """The same layer in each runtime. Its weights are int8 values times scales, so that all can agree."""
    torch.manual_seed(0)
    hidden, rows = shape.hidden, 4 * shape.hidden
    x, (h0, c0) = torch.randn(shape.steps, shape.batch, hidden), torch.randn(2, 1, shape.batch, hidden) / 4
    # Seven bits, because onnxruntime's integer sums saturate on processors without VNNI.
    q_ih, q_hh = (torch.randint(-63, 64, (rows, hidden), dtype=torch.int8) for _ in range(2))
    scale, bias = torch.full((rows,), 1 / (63 * hidden**0.5)), torch.randn(rows) / 4
    w_ih, w_hh = q_ih * scale[:, None], q_hh * scale[:, None]

    module = torch.nn.LSTM(hidden, hidden)
    module.load_state_dict(
        {"weight_ih_l0": w_ih, "weight_hh_l0": w_hh, "bias_ih_l0": bias, "bias_hh_l0": torch.zeros(rows)}
    )
    feeds = {"x": x.numpy(), "h0": h0.numpy(), "c0": c0.numpy()}
    floats = {
        "w": onnx_order(w_ih),
        "r": onnx_order(w_hh),
        "b": np.pad(onnx_order(bias), ((0, 0), (0, rows))),
    }
    integers = {"b": floats["b"]}
    for name, values in (("w", q_ih), ("r", q_hh)):
        integers[name] = onnx_order(values).transpose(0, 2, 1)
        integers[f"{name}_scale"], integers[f"{name}_zero"] = onnx_order(scale), np.zeros((1, rows), np.int8)

    op = torch.ops.bridge.lstm.default
    quantised = x, [q_ih], [q_hh], [bias], h0, c0, None, None, [scale], [scale]
    return {
        "nn.LSTM": lambda: module(x, (h0, c0)),
        "float": lambda: op(x, [w_ih], [w_hh], [bias], h0, c0),
        "two threads": lambda: op(x, [w_ih], [w_hh], [bias], h0, c0),
        "onnxruntime": onnx_lstm("LSTM", floats, feeds),
        "int8 weights": lambda: op(*quantised),
        "int8": lambda: op(*quantised, compute="int8"),
        "onnxruntime int8": onnx_lstm("DynamicQuantizeLSTM", integers, feeds),
    }


def check_agreement(runs: dict[str, Callable[[], Any]]) -> None:
    expected = runs["nn.LSTM"]()[0].numpy()
    for name, run in runs.items():
        tolerance = 3e-2 if name.endswith("int8") else 1e-5  # those two round their activations
        actual = np.asarray(run()[0]).reshape(expected.shape)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, err_msg=name)


def set_threads(contender: str) -> None:
    torch.set_num_threads(2 if contender == "two threads" else 1)


def hardware() -> str:
    info = Path("/proc/cpuinfo")
    names = [line for line in info.read_text().splitlines() if "model name" in line] if info.exists() else []
    name = names[0].split(": ")[1] if names else platform.processor()
    return (
        f"{name} ({get_host_cpu_name()}), {32 * target.LANES}-bit vectors, VNNI {target.HAS_VNNI}; "
        f"torch {torch.__version__}, "
        f"onnxruntime {onnxruntime.__version__}, Numba {numba.__version__}"
    )


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def plot(ratios: dict[Shape, list[float]], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    axes = figure.subplots()
    for column, (label, marker) in enumerate(zip(list(COLUMNS)[:3], "os^", strict=True)):
        axes.plot([row[column] for row in ratios.values()], marker, label=label)
    axes.axhline(1, color="grey", linewidth=1)
    axes.set_yscale("log")
    axes.set_yticks(ticks := [0.5, 0.75, 1, 1.5, 2, 3, 4], [f"{tick:g}x" for tick in ticks])
    axes.minorticks_off()
    axes.set_xticks(range(len(ratios)), [", ".join(map(str, shape)) for shape in ratios], rotation=90)
    axes.set(xlabel="hidden, batch, steps", ylabel="speed of bridge, one thread")
    axes.legend(ncols=3)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shapes", nargs="*", type=lambda text: Shape(*map(int, text.split(","))))
    parser.add_argument("--seconds", type=float, default=1, help="spent on each shape, at least")
    parser.add_argument("--plot", help="an image file to draw the ratios in")
    arguments = parser.parse_args()
    torch.set_num_threads(1)

    print(hardware(), end="\n\n")
    print_row("Hidden, batch, steps", "float32 µs", *COLUMNS)
    print_row("---", *["--:"] * (1 + len(COLUMNS)))
    ratios = {}
    for shape in arguments.shapes or SHAPES:
        runs = contenders(shape)
        with torch.no_grad(), bridge.use_backend("cpu"):
            check_agreement(runs)
            times = best_seconds(runs, arguments.seconds, set_threads)
        times["limit"] = float_lstm_seconds(*shape)
        ratios[shape] = [times[other] / times[ours] for other, ours in COLUMNS.values()]
        print_row(
            ", ".join(map(str, shape)), f"{1e6 * times['float']:,.0f}", *(f"{r:.2f}" for r in ratios[shape])
        )
    for label, batches in (("up to 8", range(1, 9)), ("above 8", range(9, 2**31))):
        if rows := [row for shape, row in ratios.items() if shape.batch in batches and shape.steps > 1]:
            means = (f"{statistics.geometric_mean(column):.2f}" for column in zip(*rows, strict=True))
            print_row(f"Geometric mean, batch {label}", "", *means)
    if arguments.plot:
        plot(ratios, arguments.plot)


if __name__ == "__main__":
    main()
