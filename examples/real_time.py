"""Denoise audio frame by frame, at the pace of a microphone, and report against the deadline."""

import time

import numpy as np
import torch
from torch import nn

import bridge

RATE, FRAME, HIDDEN = 16000, 128, 128


class Denoiser(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.mask = nn.LSTM(FRAME, HIDDEN, num_layers=2), nn.Linear(HIDDEN, FRAME)

    def forward(self, frames: torch.Tensor, *state: torch.Tensor) -> tuple[torch.Tensor, ...]:
        hidden, state = self.lstm(frames, state)
        return frames * self.mask(hidden).sigmoid(), *state


def main(seconds: float = 2.0) -> None:
    torch.manual_seed(0)
    model, silence = Denoiser().eval(), (torch.zeros(2, 1, HIDDEN),) * 2
    audio = torch.randn(int(seconds * RATE / FRAME), 1, FRAME)
    fast = bridge.compile(model, (audio[:1], *silence))  # now, rather than at the first frame
    print(fast)

    deadline, state, cleaned, took = FRAME / RATE, silence, [], []
    start = time.perf_counter()
    for i, frame in enumerate(audio.split(1)):
        time.sleep(max(0.0, start + i * deadline - time.perf_counter()))
        arrived = time.perf_counter()
        clean, *state = fast(frame, *state)
        took.append(time.perf_counter() - arrived)
        cleaned.append(clean)

    with torch.no_grad():
        torch.testing.assert_close(torch.cat(cleaned), model(audio, *silence)[0], atol=1e-5, rtol=0)
    median, slow = np.percentile(took, [50, 99]) * 1e6
    print(f"Deadline {deadline * 1e6:,.0f} µs: median {median:.0f} µs, 99th percentile {slow:.0f} µs")


if __name__ == "__main__":
    main()
