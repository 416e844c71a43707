"""The barrier on real hardware: under load, on two streams, in a graph, and when it times out."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

from bridge._runtime.gpu import cudnn, verdicts
from bridge.triton_kernels import launch
from bridge.triton_kernels.coverage import why_not
from tests.triton_kernels.cases import TOLERANCES, Case, allow_tf32, assert_matches_float64, run
from tests.triton_kernels.gradients import expected_gradients, gradients, relative_error

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

CASE = Case(1024, "fp16", batch=16, steps=1024, inputs=1024)
ROUTES = {
    "one program": Case(64, "fp16", batch=16, steps=64),
    "slices": replace(CASE, steps=64),
    "several launches": Case(650, "bf16", batch=70, steps=20).with_everything(),
    "a launch per step": Case(1000, steps=20),
    "int8 on chip": Case(2048, "fp16", steps=20, int8="row"),
    "cudnn": Case(256, steps=64),
    "backward": Case(512, "fp16", batch=16, steps=20, tensors="bias h0 c0 lengths"),
}


@pytest.fixture(autouse=True)
def _without_tf32():
    """Set once, because the switch is shared by all threads."""
    with allow_tf32(torch.backends.cudnn.rnn, False):
        yield


def prepare(route):
    """A call, a function that runs such calls, and a check of its results."""
    case = ROUTES[route]
    call = case.call("cuda")
    if reason := why_not(call):
        pytest.skip(reason)

    def check(results, call):
        assert_matches_float64(results, call, TOLERANCES[case.precision])

    def check_gradients(found, call):
        assert relative_error(found, expected_gradients(call)) <= TOLERANCES[case.precision]

    if route == "backward":
        return call, partial(gradients, run), check_gradients
    return call, cudnn.run if route == "cudnn" else run, check


def test_results_repeat_bit_for_bit_under_load():
    call, side = CASE.call("cuda"), torch.cuda.Stream()
    first = run(call)
    assert_matches_float64(first, call, TOLERANCES["fp16"])
    for _ in range(50):
        with torch.cuda.stream(side):
            torch.rand(2**24, device="cuda").sort()
        assert all(map(torch.equal, run(call), first))


@pytest.mark.parametrize("route", ROUTES)
def test_two_streams_in_two_threads(route):
    first, function, check = prepare(route)
    calls = [first, first._replace(x=-first.x)]
    expected = [function(call) for call in calls]
    torch.cuda.synchronize()

    def repeat(call):
        with torch.cuda.stream(torch.cuda.Stream()):
            return [function(call) for _ in range(10)]

    with ThreadPoolExecutor(2) as pool:
        repeats = list(pool.map(repeat, calls))
    torch.cuda.synchronize()
    for call, alone, results in zip(calls, expected, repeats, strict=True):
        for result in (alone, *results):
            check(result, call)


@pytest.mark.parametrize("route", ROUTES)
def test_graphs_replay_side_by_side_on_new_inputs_and_weights(route):
    first, function, check = prepare(route)
    calls = [first, first._replace(x=-first.x)]
    graphs, results = [torch.cuda.CUDAGraph() for _ in calls], []
    function(first)
    for call, graph in zip(calls, graphs, strict=True):
        with torch.cuda.graph(graph):
            results.append(function(call))
    for _ in range(2):
        for tensor in (calls[0].x, calls[1].x, first.w_hh[0]):
            tensor.copy_(tensor.flip(0))
        torch.cuda.synchronize()
        for graph in graphs:
            with torch.cuda.stream(torch.cuda.Stream()):
                graph.replay()
        torch.cuda.synchronize()
        for call, result in zip(calls, results, strict=True):
            check(result, call)


def test_a_trial_that_times_out_leaves_the_context_usable(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(verdicts, "_known", {})
    monkeypatch.setattr(launch, "PATIENCE", 0)
    call = ROUTES["slices"].call("cuda")
    with torch.no_grad(), pytest.warns(RuntimeWarning, match="timed out"):
        results = run(call, backend="auto")
    assert all(map(torch.equal, results, cudnn.run(call)))


def test_a_timeout_after_the_trial_is_an_error():
    """In its own process, because a failed assertion on the device ends the CUDA context."""
    script = (
        "from bridge.triton_kernels import launch\n"
        "from tests.gpu.test_concurrency import CASE, run\n"
        "run(CASE.call('cuda'))\n"
        "launch.PATIENCE = 0\n"
        "print('returned', run(CASE.call('cuda'))[0].sum().item())\n"
    )
    root = Path(__file__).parents[2]
    child = subprocess.run(
        [sys.executable, "-c", script], cwd=root, capture_output=True, text=True, timeout=120
    )
    assert "returned" not in child.stdout
    assert "device-side assert" in child.stderr
