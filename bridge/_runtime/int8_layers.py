"""torch's linear and convolution layers with int8 weights. `quantize` makes them."""

from typing import Any

from torch import Tensor, nn

from bridge._runtime import int8
from bridge._runtime.quantization import dequantize


class _Int8Weight(nn.Module):
    weight_int8: Tensor
    weight_scale: Tensor  # broadcasts against the weight
    compute: str

    @property
    def weight(self) -> Tensor:
        return dequantize(self.weight_int8, self.weight_scale)


class Linear(_Int8Weight, nn.Linear):  # type: ignore[override]
    def forward(self, input: Tensor) -> Tensor:
        if self.compute == "int8":
            return int8.linear(input, self.weight_int8, self.weight_scale[:, 0], self.bias)
        return super().forward(input)


class _Conv(_Int8Weight):
    def forward(self, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self.compute == "int8":  # one scale for each item of the batch
            input = int8.round_rows(input, list(range(1 - self.weight_int8.ndim, 0)))
        return super().forward(input, *args, **kwargs)


class Conv1d(_Conv, nn.Conv1d): ...  # type: ignore[override]


class Conv2d(_Conv, nn.Conv2d): ...  # type: ignore[override]


class Conv3d(_Conv, nn.Conv3d): ...  # type: ignore[override]


class ConvTranspose1d(_Conv, nn.ConvTranspose1d): ...  # type: ignore[override]


class ConvTranspose2d(_Conv, nn.ConvTranspose2d): ...  # type: ignore[override]


class ConvTranspose3d(_Conv, nn.ConvTranspose3d): ...  # type: ignore[override]


BY_FLOAT_LAYER = {
    layer.__bases__[1]: layer
    for layer in (Linear, Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d)
}
