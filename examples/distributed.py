"""Fine-tune an imported model on several processes.

    torchrun --nproc-per-node 2 examples/distributed.py model.onnx data.npz tuned.pt

data.npz holds `x` and `y`, each with one row per example. Every process takes an equal share of each batch.
"""

import argparse
import gc

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.nn  # imported later, it would hold on to the process group for good
from torch.nn.parallel import DistributedDataParallel

import bridge


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("model", "data", "output"):
        parser.add_argument(name)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--epochs", type=int, default=3)
    arguments = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", dist.get_node_local_rank()))
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()

    module = bridge.to_torch(arguments.model).to(device).train()
    parallel = DistributedDataParallel(module)
    optimiser = torch.optim.SGD(parallel.parameters(), lr=0.05)
    x, y = (torch.from_numpy(np.load(arguments.data)[name]).to(device) for name in "xy")
    for epoch in range(arguments.epochs):
        bridge.reset_state(module)  # a stateful model keeps its own state in each process
        for start in range(0, len(x) - arguments.batch + 1, arguments.batch):
            share = slice(start + rank, start + arguments.batch, ranks)
            loss = torch.nn.functional.mse_loss(parallel(x[share]), y[share])
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
        if rank == 0:
            print(f"epoch {epoch}: loss {loss.item():.4f}")
    if rank == 0:
        torch.save(module.cpu().state_dict(), arguments.output)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
    gc.collect()  # ends gloo's threads, which can abort a Python that is shutting down
