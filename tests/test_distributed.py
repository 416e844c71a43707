import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import torch

import bridge
from tests.onnx_models import normal, parse

EXAMPLE = Path(__file__).parent.parent / "examples" / "distributed.py"
# h is carried from call to call, so a rank that saw another's state would learn other weights.
STATEFUL = """g (float[n, 5, 3] x, float[1, n, 4] h) => (y, h_next) {
    steps = Transpose<perm = [1, 0, 2]>(x)
    rows = Shape<end = 1>(x)
    shape = Concat<axis = 0>(one, rows, four)
    start = Expand(h, shape)
    all, h_next = LSTM<hidden_size = 4>(steps, w, r, "", "", start)
    last = Gather(h_next, zero)
    y = MatMul(last, head) }"""


def test_two_processes_learn_what_one_does_on_the_joined_batch(tmp_path):
    weights = {"w": normal(1, 16, 3), "r": normal(1, 16, 4), "head": normal(4, 2)}
    model = parse(STATEFUL, h=np.zeros((1, 1, 4), np.float32), one=[1], four=[4], zero=0, **weights)
    x, y = normal(24, 5, 3), normal(24, 2)
    onnx.save(model, tmp_path / "model.onnx")
    np.savez(tmp_path / "data.npz", x=x, y=y)
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = ["--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *address, EXAMPLE]
    environment = (
        os.environ
        | {"CUDA_VISIBLE_DEVICES": ""}
        | ({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {})
    )
    arguments = ["model.onnx", "data.npz", "tuned.pt", "--batch=8", "--epochs=1"]
    subprocess.run([*launch, *arguments], cwd=tmp_path, env=environment, check=True, timeout=300)

    module, state = bridge.to_torch(model, state="explicit"), None
    optimiser = torch.optim.SGD(module.parameters(), lr=0.05)
    for rows, targets in zip(np.split(x, 3), np.split(y, 3), strict=True):
        predicted, state = module(rows, None if state is None else state.detach())
        optimiser.zero_grad()
        torch.nn.functional.mse_loss(predicted, torch.from_numpy(targets)).backward()
        optimiser.step()
    torch.testing.assert_close(torch.load(tmp_path / "tuned.pt"), module.state_dict())
