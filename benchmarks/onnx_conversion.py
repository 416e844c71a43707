"""How the time and memory of `to_torch` grow with an ONNX file. Each figure comes from a fresh process.

python benchmarks/onnx_conversion.py
python benchmarks/onnx_conversion.py MODEL [--data FILE.npz]  # the memory of `bridge convert` with its check
"""

import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

MB = 10**6


def write_layers(path: Path, layers: int, width: int, external: bool = False) -> None:
    """Each layer is five nodes, with a weight and a bias of its own."""
    info = [helper.make_tensor_value_info(f"x{i}", TensorProto.FLOAT, ["n", width]) for i in (0, layers)]
    model = helper.make_model(helper.make_graph([], "layers", info[:1], info[1:]))
    weight = np.random.default_rng(0).random((width, width), np.float32)
    for i in range(layers):
        for op_type, inputs, output in (
            ("MatMul", [f"x{i}", f"w{i}"], f"a{i}"),
            ("Add", [f"a{i}", f"b{i}"], f"c{i}"),
            ("Tanh", [f"c{i}"], f"d{i}"),
            ("Mul", [f"d{i}", f"c{i}"], f"e{i}"),
            ("Add", [f"e{i}", f"x{i}"], f"x{i + 1}"),
        ):
            model.graph.node.append(helper.make_node(op_type, inputs, [output]))
        model.graph.initializer.extend(map(numpy_helper.from_array, (weight, weight[0]), (f"w{i}", f"b{i}")))
    onnx.save(model, path, save_as_external_data=external)


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def convert(path: Path, tiny: Path) -> tuple[float, int]:
    """CPU seconds, and the rise in peak memory, once a tiny model has loaded all the code."""
    import bridge

    bridge.to_torch(tiny)
    start, before = time.process_time(), peak_bytes()
    bridge.to_torch(path)
    return time.process_time() - start, peak_bytes() - before


def convert_and_check(source: str, *flags: str) -> tuple[int, int]:
    """The peak memory after the imports, and at the end."""
    import onnxruntime  # noqa: F401

    import bridge._cli.convert  # noqa: F401
    from bridge._cli.commands import app

    imports = peak_bytes()
    with tempfile.TemporaryDirectory() as folder:
        app(["convert", source, f"{folder}/model.onnx", *flags], standalone_mode=False)
    return imports, peak_bytes()


def apart(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def measure(layers: int, width: int, external: bool = False) -> tuple[float, int, int]:
    with tempfile.TemporaryDirectory() as name:
        path, tiny = Path(name, "model.onnx"), Path(name, "tiny.onnx")
        apart(write_layers, path, layers, width, external)
        size = sum(file.stat().st_size for file in path.parent.iterdir())
        write_layers(tiny, 1, 4)
        return *apart(convert, path, tiny), size


def main() -> None:
    if sys.argv[1:]:
        (imports, peak), size = apart(convert_and_check, *sys.argv[1:]), Path(sys.argv[1]).stat().st_size
        print(f"Imports: {imports / MB:.0f} MB. Above those: {(peak - imports) / size:.1f} times the file")
        return
    print("| Nodes | Seconds | Microseconds a node |\n|---:|---:|---:|")
    for nodes in (1_000, 10_000, 30_000, 100_000):
        seconds, _, _ = measure(nodes // 5, 4)
        print(f"| {nodes:,} | {seconds:.1f} | {seconds / nodes * 1e6:.0f} |", flush=True)
    print("\n| Weights | File, MB | Seconds | Peak, MB | Peak over file |\n|---|---:|---:|---:|---:|")
    for name, layers, width, external in (
        ("120 matrices", 120, 1024, False),
        ("120 matrices, external data", 120, 1024, True),
        ("one matrix", 1, 11200, False),
    ):
        seconds, peak, size = measure(layers, width, external)
        print(
            f"| {name} | {size / MB:.0f} | {seconds:.1f} | {peak / MB:.0f} | {peak / size:.2f} |", flush=True
        )


if __name__ == "__main__":
    main()
