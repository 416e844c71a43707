"""The barrier on real hardware: under load, on two streams, in a graph, and when it times out."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.triton_kernels.cases import TOLERANCES, Case, assert_matches_float64, run

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

CASE = Case(1024, "fp16", batch=16, steps=1024, inputs=1024)


def test_results_repeat_bit_for_bit_under_load():
    call, side = CASE.call("cuda"), torch.cuda.Stream()
    first = run(call)
    assert_matches_float64(first, call, TOLERANCES["fp16"])
    for _ in range(50):
        with torch.cuda.stream(side):
            torch.rand(2**24, device="cuda").sort()
        assert all(map(torch.equal, run(call), first))


def test_two_streams():
    first = CASE.call("cuda")
    calls, streams = [first, first._replace(x=-first.x)], [torch.cuda.Stream(), torch.cuda.Stream()]
    torch.cuda.synchronize()
    results = {}
    for _ in range(10):
        for index, stream in enumerate(streams):
            with torch.cuda.stream(stream):
                results[index] = run(calls[index])
    torch.cuda.synchronize()
    for index, call in enumerate(calls):
        assert_matches_float64(results[index], call, TOLERANCES["fp16"])


def test_a_graph_replays_on_new_inputs():
    call, graph = CASE.call("cuda"), torch.cuda.CUDAGraph()
    run(call)
    with torch.cuda.graph(graph):
        results = run(call)
    for _ in range(2):
        call.x.neg_()
        graph.replay()
        assert_matches_float64(results, call, TOLERANCES["fp16"])


def test_a_timeout_is_an_error():
    """In its own process, because a failed assertion on the device ends the CUDA context."""
    script = (
        "from bridge.triton_kernels import launch\n"
        "from tests.gpu.test_concurrency import CASE, run\n"
        "launch.PATIENCE = 0\n"
        "print('returned', run(CASE.call('cuda'))[0].sum().item())\n"
    )
    root = Path(__file__).parents[2]
    child = subprocess.run(
        [sys.executable, "-c", script], cwd=root, capture_output=True, text=True, timeout=120
    )
    assert "returned" not in child.stdout
    assert "device-side assert" in child.stderr
