"""`auto` on a GPU whose kernels go wrong in each way, played by the interpreter."""

import os
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import bridge
from bridge._runtime import backends, probes, recurrent_ops
from bridge._runtime.gpu import cudnn, guarded, routes, trials, verdicts
from bridge.triton_kernels import devices, launch
from bridge.triton_kernels.devices import Limits
from bridge.triton_kernels.tiling import tiling_for
from tests.triton_kernels.cases import (
    GPUS,
    TOLERANCES,
    Case,
    allow_tf32,
    assert_matches_float64,
    map_tensors,
    on_device,
    run,
)
from tests.triton_kernels.forked_grid import ForkedGrid
from tests.triton_kernels.gradients import expected_gradients, gradients, relative_error
from tests.triton_kernels.pretend import as_cuda
from tests.triton_kernels.workers import interpreted

PLAIN, PEEPHOLE = Case(5, steps=2, batch=1), Case(5, steps=2, batch=1, tensors="bias peephole")
CAUSES = {"compile": "ptxas", "launch": "too many blocks", "wrong": "from the reference", "nan": "NaN"}


class Spy:
    """A kernel that notes its launches, and can be made to go wrong."""

    def __init__(self, name, fault=None):
        self.name, self.kernel, self.fault, self.launches = name, getattr(launch, name), fault, []

    def __getitem__(self, grid):
        if self.fault == "compile":
            raise OSError("ptxas was not found")
        return partial(self._launch, grid)

    def _launch(self, grid, **arguments):
        self.launches.append(arguments)
        if self.fault == "launch":
            raise RuntimeError("too many blocks in cooperative launch")
        self.kernel[grid](**arguments)
        if self.fault:
            result = arguments["y" if self.name == "time_loop" else "dsteps"]
            result.view(-1)[-1] += 1e-3 if self.fault == "wrong" else torch.nan


@contextmanager
def a_process(cache=None, winner="triton", **faults):
    """As a new process would be. It gives the forward's and the backward's spy, and the warnings."""
    spies = {name: Spy(name, faults.get(name)) for name in ("time_loop", "reverse_loop")}

    def seconds(route, x):
        route()
        return 1 if (route.func in (cudnn.run, cudnn.gradients)) == (winner == "cudnn") else 2

    with (
        tempfile.TemporaryDirectory() as empty,
        mock.patch.dict(os.environ, XDG_CACHE_HOME=str(cache or empty)),
        mock.patch.object(guarded, "verdicts", verdicts),
        mock.patch.object(verdicts, "_known", {}),
        mock.patch.object(routes, "_warned", set()),
        mock.patch.multiple(trials, _seconds=seconds, _ROUNDS=1),
        mock.patch.multiple(launch, **spies),
        mock.patch.object(torch, "are_deterministic_algorithms_enabled", return_value=False),
        allow_tf32(torch.backends.cudnn.rnn, False),
        as_cuda(),
        warnings.catch_warnings(record=True, action="always", category=RuntimeWarning) as caught,
    ):
        verdicts._machine.cache_clear()
        yield *spies.values(), caught


def route_of(case):
    """Of one call under `auto`, whose results must be right whatever the route."""
    call = case.call()
    with backends.routes_taken() as taken:
        assert_matches_float64(run(call, backend="auto"), call, TOLERANCES["fp32"])
    (route,) = taken
    return route


def assert_trains(case, forward=None):
    call = case.call()
    found = gradients(forward or partial(run, backend="auto"), call)
    assert relative_error(found, expected_gradients(call)) <= TOLERANCES["fp32"]


def assert_one_warning(caught, cause):
    assert len(caught) == 1
    assert cause in str(caught[0].message)


@pytest.mark.parametrize("fault", CAUSES)
@interpreted
def test_a_forward_that_fails_gives_way_with_one_warning(fault):
    for case, safe in ((PLAIN, "cudnn"), (PEEPHOLE, "reference")):
        with a_process(time_loop=fault) as (forward, _, caught):
            assert [route_of(case), route_of(case)] == [safe, safe]
            assert len(forward.launches) <= 1
            assert_one_warning(caught, CAUSES[fault])
            with pytest.raises(bridge.BridgeError, match=CAUSES[fault]):
                run(case.call())


@pytest.mark.parametrize("fault", CAUSES)
@interpreted
def test_a_backward_that_fails_gives_way_with_one_warning(fault):
    for case in (replace(PLAIN, gru=True), PEEPHOLE):
        with a_process(reverse_loop=fault) as (_, backward, caught):
            assert_trains(case)
            assert_trains(case)
            assert len(backward.launches) <= 1
            assert_one_warning(caught, CAUSES[fault])
            with pytest.raises(bridge.BridgeError, match=CAUSES[fault]):
                gradients(run, case.call())


@interpreted
def test_a_timeout_is_read_from_its_flag():
    """The programs run one after another here, so the first waits for the rest in vain."""
    with (
        a_process() as (_, _, caught),
        on_device(Limits(5, 227 * 1024)),
        mock.patch.object(launch, "PATIENCE", 3),
        mock.patch.object(torch, "_assert_async") as ends_the_context,
    ):
        assert route_of(Case(65, steps=1)) == "cudnn"
    assert not ends_the_context.called
    assert_one_warning(caught, "timed out")


@interpreted
def test_a_trial_crosses_the_barrier_with_whole_tiles():
    call, grid = Case(65, batch=1).call(), ForkedGrid(launch.time_loop)
    with on_device(Limits(5, 227 * 1024)), mock.patch.multiple(launch, time_loop=grid, PATIENCE=3000):
        assert trials.forward_fault("lstm", call, taped=False) == ""
    assert grid.grids == [(5, 1, 1)]


@pytest.mark.parametrize("gpu", GPUS)
def test_a_probe_has_its_calls_configuration(gpu):
    with on_device(GPUS[gpu]):
        for hidden, batch in ((20, 1), (20, 700), (64, 5000), (200, 3), (200, 100), (300, 1000)):
            call = Case(hidden, "fp16", batch=batch, steps=1).with_everything().call()
            probe = trials._filling(call, tiling_for)
            probe.check()
            assert trials.configuration(probe, True) == trials.configuration(call, True)
            assert probe.x.shape[1] % tiling_for(call).tile == 0


@interpreted
def test_a_launch_that_is_refused_later_gives_way_too():
    with a_process() as (forward, backward, caught):
        assert route_of(PLAIN) == "triton"
        forward.fault = "launch"
        assert route_of(PLAIN) == "cudnn"
        forward.fault = None
        assert route_of(PLAIN) == "cudnn"
        assert_one_warning(caught, CAUSES["launch"])

        def refused_after_the_forward(call):
            results = run(call, backend="auto")
            backward.fault = "launch"
            return results

        assert_trains(PEEPHOLE, refused_after_the_forward)
        count = len(backward.launches)
        assert_trains(PEEPHOLE)
        assert len(backward.launches) == count > 1


@interpreted
def test_running_out_of_memory_is_not_held_against_a_kernel():
    with a_process() as (_, _, caught):
        with mock.patch.object(probes, "seeded_like", side_effect=torch.OutOfMemoryError):
            assert route_of(PEEPHOLE) == "reference"
        assert route_of(PEEPHOLE) == "triton"
    assert not caught


@pytest.mark.parametrize("winner", ["triton", "cudnn"])
@interpreted
def test_the_faster_route_is_kept_unless_the_run_must_be_deterministic(winner):
    with a_process(winner=winner) as (forward, backward, caught):
        assert route_of(PLAIN) == winner
        assert_trains(PLAIN)
        forward.launches.clear()
        backward.launches.clear()
        assert_trains(PLAIN)
        assert len(forward.launches) == len(backward.launches) == (winner == "triton")
        with mock.patch.object(torch, "are_deterministic_algorithms_enabled", return_value=True):
            assert route_of(PLAIN) == "triton"
    assert not caught


@interpreted
def test_a_traced_graph_trains_on_cudnn_too():
    def forward(call):
        with (
            mock.patch.object(recurrent_ops, "_PLAIN_CUDA", None),
            mock.patch.object(recurrent_ops, "_PLAIN_CPU", None),
        ):
            return run(call, backend="auto")

    for case in (replace(PLAIN, directions=2, int8="row"), replace(PLAIN, gru=True)):
        with (
            a_process(time_loop="compile"),
            mock.patch.object(cudnn, "gradients", wraps=cudnn.gradients) as used,
        ):
            assert_trains(case, forward)
        assert used.called


@interpreted
def test_a_trial_leaves_the_callers_state_alone():
    call = PLAIN.call()
    before, random = map_tensors(torch.clone, call), torch.get_rng_state()
    with a_process() as (forward, _, caught):
        with torch.inference_mode(), torch.device("meta"):
            run(call, backend="auto")
        trial = forward.launches[0]
        assert_trains(
            PLAIN,
            lambda call: checkpoint(run, call, backend="auto", use_reentrant=False, preserve_rng_state=False),
        )
    assert not caught
    assert trial["weight"][0].data_ptr() != call.w_hh[0].data_ptr()
    assert torch.equal(torch.get_rng_state(), random)
    torch.testing.assert_close(call[:6], before[:6], atol=0, rtol=0)


@interpreted
def test_no_trial_runs_inside_a_capture():
    with a_process() as (forward, _, caught):
        with as_cuda(capturing=True):
            assert [route_of(PLAIN), route_of(PEEPHOLE)] == ["cudnn", "reference"]
            with pytest.raises(bridge.BridgeError, match="before the graph's capture"):
                run(PLAIN.call())
        assert not forward.launches
        route_of(PLAIN)
        with as_cuda(capturing=True):
            assert route_of(PLAIN) == "triton"
    assert not caught


def launches_of_a_first_call(cache):
    with a_process(cache) as (forward, _, caught):
        assert route_of(PEEPHOLE) == "triton"
    assert not caught
    return len(forward.launches)


@interpreted
def test_a_verdict_holds_for_later_processes_on_the_same_machine(tmp_path):
    assert [launches_of_a_first_call(tmp_path) for _ in range(2)] == [2, 1]
    for change in (
        mock.patch.object(devices, "describe", return_value={"driver": "another"}),
        mock.patch.object(torch, "__version__", "3.0"),
        mock.patch.object(Path, "read_text", return_value="other kernels"),
    ):
        with change:
            assert launches_of_a_first_call(tmp_path) == 2


@interpreted
def test_a_failure_holds_for_later_processes_and_warns_in_each(tmp_path):
    for fault in ("wrong", None):
        with a_process(tmp_path, time_loop=fault) as (_, _, caught):
            assert route_of(PEEPHOLE) == "reference"
        assert_one_warning(caught, CAUSES["wrong"])


@interpreted
def test_a_cache_that_cannot_be_used_costs_only_a_trial(tmp_path):
    launches_of_a_first_call(tmp_path)
    (file,) = tmp_path.glob("bridge/gpu/*")
    for damage in (b"", b"\xff" * 32, file.read_bytes() + b"more"):
        file.write_bytes(damage)
        assert launches_of_a_first_call(tmp_path) == 2
    assert launches_of_a_first_call(tmp_path) == 1
    assert launches_of_a_first_call(file) == 2  # nothing can be written below a file


@interpreted
def test_writers_at_the_same_moment_leave_a_whole_verdict(tmp_path):
    device, answers = torch.device("cpu"), ["triton" * 1000, "cudnn"] * 8
    with a_process(tmp_path), ThreadPoolExecutor(8) as pool:
        assert (
            len(set(pool.map(lambda answer: verdicts.settle(device, "race", lambda: answer), answers))) == 1
        )
    with a_process(tmp_path):
        assert verdicts.settle(device, "race", lambda: "again") in answers


@pytest.mark.parametrize("obstacle", ["rocm", "no triton"])
def test_a_machine_without_the_kernels_takes_the_safe_route(obstacle):
    card = mock.Mock(major=9)
    with (
        as_cuda(),
        mock.patch.object(torch.version, "hip", "6.4"),
        mock.patch.object(torch.cuda, "get_device_properties", return_value=card),
        mock.patch.object(
            devices, "why_not_on", lambda _, ask=devices.why_not_on.__wrapped__: ask(torch.device("cuda", 0))
        ),
        mock.patch.object(
            routes, "imported", lambda _: guarded if obstacle == "rocm" else "it cannot be imported"
        ),
        warnings.catch_warnings(action="error", category=RuntimeWarning),
    ):
        assert [route_of(PLAIN), route_of(PEEPHOLE)] == ["cudnn", "reference"]
        assert_trains(PLAIN)
        with pytest.raises(bridge.BridgeError, match="NVIDIA" if obstacle == "rocm" else "imported"):
            run(PLAIN.call())


def test_a_call_that_cudnn_refuses_runs_on_the_reference():
    with (
        as_cuda(),
        mock.patch.object(routes, "_warned", set()),
        mock.patch.object(torch, "lstm", side_effect=RuntimeError("CUDNN_STATUS_NOT_SUPPORTED")),
        pytest.warns(RuntimeWarning, match="NOT_SUPPORTED"),
    ):
        assert route_of(PLAIN) == "reference"
        assert_trains(PLAIN)


@pytest.mark.parametrize("fault", [None, "wrong"])
@interpreted
def test_the_doctor_checks_the_interpreted_kernels(fault):
    from bridge._cli import doctor

    (backend,) = (backend for backend in doctor._backends([]) if backend.name == "triton")
    with a_process(reverse_loop=fault):
        checks = doctor._examined(backend._replace(weights=("int8 weights",)))["checks"]
    assert [bool(check["fault"]) for check in checks] == [False, bool(fault)] * 2
