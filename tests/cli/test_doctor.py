import json
from unittest import mock

import pytest
import torch
from typer.testing import CliRunner

from bridge import _cpu_kernels
from bridge._cli import doctor
from bridge._cli.commands import app


def examine(*flags):
    return CliRunner().invoke(app, ["doctor", *flags])


def faults(report, backend):
    (checks,) = (found["checks"] for found in report["backends"] if found["name"] == backend)
    return {(check["layer"], check["direction"]): check["fault"] for check in checks}


def test_a_healthy_machine():
    result = examine("--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["passed"]) == (0, True)
    assert report["versions"]["torch"].startswith(torch.__version__.partition("+")[0])
    assert report["cpu"]["vector_features"]
    assert list(faults(report, "cpu").values()) == [None] * 12


@pytest.mark.parametrize(("name", "direction"), [("gru", "forward"), ("unwind_lstm", "backward")])
def test_a_wrong_backend_is_named(name, direction):
    def slightly_wrong(call, *rest, right=getattr(_cpu_kernels, name)):  # noqa: B008
        return right(call._replace(w_hh=[weight.roll(1, 0) for weight in call.w_hh]), *rest)

    with mock.patch.object(_cpu_kernels, name, slightly_wrong):
        result = examine()
    failing = [line for line in result.stdout.splitlines() if "FAILS" in line]
    assert (result.exit_code, len(failing)) == (1, 3)
    assert all(name.removeprefix("unwind_") in line and f"{direction} FAILS" in line for line in failing)


def test_the_checks_of_cudnn_on_torchs_cpu_layers():
    backend = doctor._Backend("cudnn", torch.device("cpu"), doctor._on_cudnn)
    assert [check["fault"] for check in doctor._examined(backend)["checks"]] == [None] * 8
    with mock.patch.object(torch, "gru", side_effect=RuntimeError("refused")):
        assert [bool(check["fault"]) for check in doctor._examined(backend)["checks"]] == [False] * 4 + [
            True
        ] * 4
