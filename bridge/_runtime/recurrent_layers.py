"""`nn.LSTM` and `nn.GRU` on bridge's ops.

They are not subclasses of torch's layers, because `torch.compile` refuses those.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from bridge._calls import parse_activations
from bridge._errors import BridgeError
from bridge._runtime import recurrent_ops


class Recurrent(nn.Module):
    """A quantised layer holds each weight as an int8 buffer, with its scales in `<weight>_scale`."""

    gate_count: int
    compute = "float"
    peephole = layer_norm = False

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if min(input_size, hidden_size, num_layers) < 1 or not 0 <= proj_size < hidden_size:
            raise ValueError("sizes and num_layers must be positive, and proj_size less than hidden_size")
        if not 0 <= dropout <= 1:
            raise ValueError(f"dropout must be a probability, not {dropout}")
        self.input_size, self.hidden_size, self.num_layers = input_size, hidden_size, num_layers
        self.bias, self.batch_first, self.dropout = bias, batch_first, float(dropout)
        self.bidirectional, self.proj_size = bidirectional, proj_size
        rows, out = self.gate_count * hidden_size, proj_size or hidden_size
        for layer in range(num_layers):
            shapes = {
                "weight_ih": [rows, out * (1 + bidirectional) if layer else input_size],
                "weight_hh": [rows, out],
            }
            shapes |= {"bias_ih": [rows], "bias_hh": [rows]} if bias else {}
            shapes |= {"weight_hr": [out, hidden_size]} if proj_size else {}
            shapes |= {"peephole": [rows - hidden_size]} if self.peephole else {}
            shapes |= {"norm_gain": [rows]} if self.layer_norm else {}
            for suffix in self._suffixes(layer):
                for name, shape in shapes.items():
                    setattr(self, name + suffix, nn.Parameter(torch.empty(shape, device=device, dtype=dtype)))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.hidden_size)
        for name, parameter in self.named_parameters():
            if name.startswith("norm_gain"):
                nn.init.ones_(parameter)
            else:
                nn.init.uniform_(parameter, -bound, bound)

    @property
    def all_weights(self) -> list[list[nn.Parameter]]:
        suffixes = [suffix for layer in range(self.num_layers) for suffix in self._suffixes(layer)]
        return [[p for name, p in self.named_parameters() if name.endswith(suffix)] for suffix in suffixes]

    def flatten_parameters(self) -> None:
        """The kernels read weights where they are. This is for code written against torch's layer."""

    def extra_repr(self) -> str:
        return nn.RNNBase.extra_repr(self)  # type: ignore[arg-type]

    def _suffixes(self, layer: int) -> list[str]:
        return [f"_l{layer}", f"_l{layer}_reverse"] if self.bidirectional else [f"_l{layer}"]

    def _tensors(self, name: str, layer: int, ending: str = "") -> list[Tensor]:
        """Only a pruned, parametrised or quantised weight needs `getattr`, which takes a microsecond."""
        keys, parameters = [name + suffix + ending for suffix in self._suffixes(layer)], self._parameters
        return [parameters[key] if key in parameters else getattr(self, key) for key in keys]  # type: ignore[misc]

    def _scales(self, layer: int) -> dict[str, Any]:
        """The op's arguments for int8 weights."""
        scales = {}
        for field, name in (("w_ih", "weight_ih"), ("w_hh", "weight_hh"), ("w_proj", "weight_hr")):
            key = f"{name}_l{layer}_scale"
            if key in self._buffers or key in self._parameters:
                scales[f"{field}_scale"] = self._tensors(name, layer, "_scale")
        return scales

    def _layer(self, x: Tensor, layer: int, state: list[Any], *skipping: Tensor | None) -> tuple[Tensor, ...]:
        raise NotImplementedError

    def _run(self, input: Any, state: list[Any], mask: Tensor | None = None) -> tuple[Any, list[Tensor]]:
        packed, lengths = input if isinstance(input, PackedSequence) else None, None
        if packed is not None:
            # While a module is traced, the padded length is known, and the longest row's is not.
            x, cpu_lengths = pad_packed_sequence(
                packed, total_length=getattr(packed.batch_sizes, "steps", None)
            )
            lengths = cpu_lengths.to(x.device)
            if mask is not None:
                raise BridgeError("a PackedSequence takes no mask")
        elif input.dim() == 2:
            x, state = input.unsqueeze(1), [s if s is None else s.unsqueeze(1) for s in state]
            mask = None if mask is None else mask.unsqueeze(1)
        elif input.dim() == 3:
            x = input.transpose(0, 1) if self.batch_first else input
            mask = mask.transpose(0, 1) if self.batch_first and mask is not None else mask
        else:
            raise BridgeError(f"the input must have rank 2 or 3, not {input.dim()}")
        if x.shape[2] != self.input_size:
            raise BridgeError(f"the input's last size must be {self.input_size}, not {x.shape[2]}")
        directions, finals = 1 + self.bidirectional, []
        if any(s is not None and s.shape[0] != directions * self.num_layers for s in state):
            raise BridgeError(
                f"an initial state must hold {directions * self.num_layers} layers and directions"
            )
        for layer in range(self.num_layers):
            x = F.dropout(x, self.dropout) if layer and self.training and self.dropout else x
            rows = slice(layer * directions, (layer + 1) * directions)
            first = [s if s is None or self.num_layers == 1 else s[rows] for s in state]
            x, *last = self._layer(x, layer, first, lengths, mask)
            finals.append(last)
        stacked = [parts[0] if len(parts) == 1 else torch.cat(parts) for parts in zip(*finals, strict=True)]
        if packed is not None:
            return _packed_like(x, cpu_lengths, packed), stacked
        if input.dim() == 2:
            return x.squeeze(1), [s.squeeze(1) for s in stacked]
        return x.transpose(0, 1) if self.batch_first else x, stacked


def _packed_like(padded: Tensor, lengths: Tensor, packed: PackedSequence) -> PackedSequence:
    if packed.sorted_indices is not None:
        padded, lengths = padded.index_select(1, packed.sorted_indices), lengths[packed.sorted_indices.cpu()]
    return packed._replace(data=pack_padded_sequence(padded, lengths).data)


class LSTM(Recurrent):
    """`torch.nn.LSTM`'s constructor, parameters, initialisation and results, on `bridge::lstm`.

    Keywords add what torch's layer lacks:

    - `peephole`: the gates also see the cell, through `peephole_l0` and so on;
    - `coupled_gates`: the forget gate is one minus the input gate, and has no weights;
    - `layer_norm`: each gate is normalised and scaled by `norm_gain_l0`, before its bias;
    - `gate_clip`, `cell_clip`, `proj_clip`: bounds on the gates' inputs, the cell and the projection;
    - `activations`: the functions of the gates, the candidate and the cell's output.
    """

    __module__ = "bridge.nn"
    # A layer that `accelerate` has converted takes these defaults.
    mode, gate_count, coupled_gates = "LSTM", 4, False
    gate_clip = cell_clip = proj_clip = 0.0
    activations: tuple[str, ...] = ("sigmoid", "tanh", "tanh")

    def __init__(
        self,
        *args: Any,
        peephole: bool = False,
        coupled_gates: bool = False,
        layer_norm: bool = False,
        gate_clip: float = 0.0,
        cell_clip: float = 0.0,
        proj_clip: float = 0.0,
        activations: Sequence[str] = activations,
        **kwargs: Any,
    ) -> None:
        self.peephole, self.coupled_gates, self.layer_norm = peephole, coupled_gates, layer_norm
        self.gate_clip, self.cell_clip, self.proj_clip = map(float, (gate_clip, cell_clip, proj_clip))
        self.gate_count, self.activations = 4 - coupled_gates, tuple(a.replace(" ", "") for a in activations)
        parse_activations(" ".join(self.activations), 3, 1)
        super().__init__(*args, **kwargs)
        if proj_clip and not self.proj_size:
            raise ValueError("proj_clip needs proj_size")

    def extra_repr(self) -> str:
        names = (
            "peephole",
            "coupled_gates",
            "layer_norm",
            "gate_clip",
            "cell_clip",
            "proj_clip",
            "activations",
        )
        changed = (name for name in names if getattr(self, name) != getattr(LSTM, name))
        return ", ".join([super().extra_repr(), *(f"{name}={getattr(self, name)}" for name in changed)])

    def forward(
        self, input: Any, hx: tuple[Tensor, Tensor] | None = None, *, mask: Tensor | None = None
    ) -> tuple[Any, tuple[Tensor, Tensor]]:
        """`mask` is bool, shaped like `input` without its last axis. A false step holds the state and
        outputs zeros."""
        output, (h, c) = self._run(input, [None, None] if hx is None else list(hx), mask)
        return output, (h, c)

    def _layer(self, x: Tensor, layer: int, state: list[Any], *skipping: Tensor | None) -> tuple[Tensor, ...]:
        halves = [self._tensors(name, layer) for name in ("bias_ih", "bias_hh") if self.bias]
        return recurrent_ops.lstm(
            x,
            self._tensors("weight_ih", layer),
            self._tensors("weight_hh", layer),
            [a + b for a, b in zip(*halves, strict=True)] or None,
            *state,
            *skipping,
            **self._scales(layer),
            w_proj=self._tensors("weight_hr", layer) if self.proj_size else None,
            peephole=self._tensors("peephole", layer) if self.peephole else None,
            norm_gain=self._tensors("norm_gain", layer) if self.layer_norm else None,
            gates="igo" if self.coupled_gates else "ifgo",
            activations=" ".join(self.activations),
            gate_clip=self.gate_clip,
            cell_clip=self.cell_clip,
            proj_clip=self.proj_clip,
            compute=self.compute,
        )


class GRU(Recurrent):
    """`torch.nn.GRU`'s constructor, parameters, initialisation and results, on `bridge::gru`."""

    __module__ = "bridge.nn"
    mode, gate_count = "GRU", 3

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.proj_size:
            raise ValueError("proj_size is only for an LSTM")

    def forward(
        self, input: Any, hx: Tensor | None = None, *, mask: Tensor | None = None
    ) -> tuple[Any, Tensor]:
        """`mask` is as for `LSTM`."""
        output, (h,) = self._run(input, [hx], mask)
        return output, h

    def _layer(self, x: Tensor, layer: int, state: list[Any], *skipping: Tensor | None) -> tuple[Tensor, ...]:
        return recurrent_ops.gru(
            x,
            *(self._tensors(name, layer) for name in ("weight_ih", "weight_hh")),
            *(self._tensors(name, layer) if self.bias else None for name in ("bias_ih", "bias_hh")),
            *state,
            *skipping,
            **self._scales(layer),
            compute=self.compute,
        )
