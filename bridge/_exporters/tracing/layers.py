"""Spellings for the calls behind torch's recurrent layers and packed sequences, at any length.

A packed sequence's data is the real thing, for code that works on it. It also remembers the padded tensor
that it came from. The layers read that, so the packing is usually dead code.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_packed_sequence

from bridge._errors import BridgeError
from bridge._runtime.layer_stacks import LAYERS, Layer, stack

_LONGEST = -1  # as `total_length`, in torch's own convention


class _BatchSizes:
    """Stands for a packed sequence's `batch_sizes`, whose values and length tracing cannot know."""

    device = torch.device("cpu")

    def __init__(self, lengths: Tensor, padded: Tensor) -> None:
        self.lengths, (self.steps, self.rows) = lengths.to(padded.device), padded.shape[:2]

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        raise BridgeError("a packed sequence's batch_sizes cannot be exported; use its lengths instead")

    __getattr__ = __torch_function__

    def __getitem__(self, step: Any) -> Any:
        return self.rows if isinstance(step, int) and step == 0 else self.__torch_function__()

    def size(self, dim: int = 0) -> Any:
        caller: Any = inspect.currentframe().f_back  # type: ignore[union-attr]
        return _LONGEST if caller.f_code is pad_packed_sequence.__code__ else self.longest()

    def longest(self) -> Any:
        longest = self.lengths.amax(0).item()
        torch._check(longest >= 1)
        torch._check(longest <= self.steps)
        return longest

    def mask(self) -> Tensor:
        return torch.arange(self.steps, device=self.lengths.device)[:, None] < self.lengths

    def packed(self, padded: Tensor) -> Tensor:
        data: Any = padded.flatten(0, 1).index_select(0, self.mask().flatten().nonzero()[:, 0])
        data.padded = padded, data._version
        return data

    def padded(self, data: Tensor) -> Tensor:
        """[T, B, ...], with any values past each row's length."""
        padded, version = getattr(data, "padded", (data, None))
        if version == data._version:
            return padded
        places = self.mask().flatten().long().cumsum(0) - 1
        return data.index_select(0, places).unflatten(0, (self.steps, self.rows))


def without_batch_checks(module: nn.Module) -> None:
    """torch's layers compare their state with `int(batch_sizes[0])`, which would fix the batch."""
    for part in module.modules():
        if isinstance(part, nn.RNNBase):
            vars(part)["check_forward_args"] = partial(_check_unpacked, part.check_forward_args)


def _check_unpacked(check: Callable[..., None], x: Tensor, state: Any, batch_sizes: Any) -> None:
    if batch_sizes is None:
        check(x, state, batch_sizes)


def _pack(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, _BatchSizes]:
    padded = x.transpose(0, 1) if batch_first else x
    torch._check(lengths.shape[0] == padded.shape[1])
    sizes = _BatchSizes(lengths, padded)
    return sizes.packed(padded), sizes


def _pad(data: Tensor, sizes: Any, batch_first: bool, filler: float, total: Any) -> Any:
    if not isinstance(sizes, _BatchSizes):
        return None
    x = sizes.padded(data)
    x = torch.where(sizes.mask()[(..., *[None] * (x.ndim - 2))], x, x.new_full((), filler))
    if isinstance(total, int) and total == _LONGEST:
        x = x.narrow(0, 0, sizes.longest())
    elif str(total) != str(sizes.steps):
        x = functional.pad(x, [0, 0] * (x.ndim - 1) + [0, total], value=filler).narrow(0, 0, total)
    return x.transpose(0, 1) if batch_first else x, sizes.lengths.cpu()


def _layers(layer: Layer, x: Tensor, second: Any, *rest: Any) -> Any:
    if not isinstance(second, _BatchSizes):
        return stack(layer, x, second, *rest) if isinstance(rest[1], bool) else None
    y, *finals = stack(layer, second.padded(x), *rest, False, second.lengths)  # type: ignore[call-arg]
    return second.packed(y), *finals


def _rnn(
    activation: str, x: Tensor, weights: list[Any], state: list[Tensor], lengths: Tensor | None
) -> Sequence[Tensor]:
    w_ih, w_hh, bias_ih, bias_hh = (kind and torch.stack(kind) for kind in weights)
    directions, rows, cells = state[0].shape
    bias = None if bias_ih is None else torch.cat([bias_ih, bias_hh], 1)
    y, last = torch.onnx.ops.symbolic_multi_out(
        "RNN",
        [x, w_ih, w_hh, bias, None if lengths is None else lengths.int(), state[0]],
        {
            "activations": [activation] * directions,
            "direction": "bidirectional" if directions == 2 else "forward",
            "hidden_size": cells,
        },
        dtypes=[x.dtype] * 2,
        shapes=[(x.shape[0], directions, rows, cells), state[0].shape],
    )
    return torch.cat(y.unbind(1), 2), last


_RNNS = {torch.rnn_tanh: partial(_rnn, "Tanh"), torch.rnn_relu: partial(_rnn, "Relu")}
SPELLINGS: dict[Any, Callable[..., Any]] = {
    f: partial(_layers, layer) for f, layer in (LAYERS | _RNNS).items()
}
SPELLINGS |= {torch._pack_padded_sequence: _pack, torch._pad_packed_sequence: _pad}
