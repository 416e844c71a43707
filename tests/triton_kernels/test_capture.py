"""What CUDA graphs and streams need of the launcher, as far as it shows without a GPU."""

from unittest import mock

import pytest
import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.jit import JITFunction

from bridge import triton_kernels
from bridge._calls import Gradients
from tests.triton_kernels.cases import GPUS, Case, on_device
from tests.triton_kernels.workers import compiled_offline

CASES = [Case(11).with_everything(), Case(300, "fp16", batch=300).with_everything(), Case(600, steps=2)]


class Recorder(TorchDispatchMode):
    """The torch ops and the launches of one call, without running any kernel."""

    def __init__(self, call):
        super().__init__()
        self.results, self.launches = [], []

        tape, *rest = (torch.empty(4) for _ in range(5))  # no kernel will look at their sizes
        gradients = Gradients(*rest)

        def launch(function, **arguments):
            self.launches.append(arguments)

        with on_device(GPUS[90]), mock.patch.object(JITFunction, "run", launch), self:
            triton_kernels.lstm(call, tape)
            if triton_kernels.why_not_unwind(call) is None:
                triton_kernels.unwind_lstm(call, tape, gradients)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.results.append((op, op(*args, **kwargs or {})))
        return self.results[-1][1]


def storages(tree):
    return {t.untyped_storage().data_ptr() for t in pytree.tree_leaves(tree) if isinstance(t, torch.Tensor)}


@pytest.mark.parametrize("case", CASES, ids=str)
@compiled_offline
def test_the_host_never_reads_or_makes_a_value(case):
    """Either would be frozen into a graph, or end its capture."""
    ops = [op for op, _ in Recorder(case.call()).results]
    waiting = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    assert ops
    assert not [op for op in ops if waiting & set(op.tags) or op is torch.ops.aten.lift_fresh.default]


@pytest.mark.parametrize("case", CASES, ids=str)
@compiled_offline
def test_calls_share_only_their_arguments(case):
    call = case.call()
    first, second = Recorder(call), Recorder(call)
    assert storages(first.launches) & storages(second.launches) == storages(call)


@compiled_offline
def test_each_launch_zeroes_counters_of_its_own():
    """A replay repeats only what ran on the stream during the call."""
    recorder = Recorder(CASES[1].call())
    counters = [launch["counters"] for launch in recorder.launches if "counters" in launch]
    zeroed = [result for op, result in recorder.results if op is torch.ops.aten.new_zeros.default]
    assert "dsteps" in recorder.launches[-1]
    assert len(storages(counters)) == len(counters) > 1
    assert storages(counters) <= storages(zeroed)
