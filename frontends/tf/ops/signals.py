"""Complex numbers, Fourier transforms and audio features."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from bridge._builder import FFT, Constant, T, Value, call
from bridge._builder.formats.tf_semantics import ranked
from bridge._builder.graph.constants import literal
from bridge._builder.graph.sizes import axis_of, largest
from bridge._builder.operations import indexing
from bridge._builder.operations.tensors import as_value, cast
from bridge._errors import Invalid, Unsupported
from bridge.frontends.registry import Sizes
from bridge.frontends.tf.ops.axes import permuted
from bridge.frontends.tf.ops.table import op

_LONGEST_WINDOW = 1 << 20
_MEL_FLOOR = 1e-12
_PARTS_OF_A_HERTZ = 2**20  # a float32 of 8 or more has no finer ones


def not_complex(x: Value) -> Value:
    if x.dtype.is_complex:
        raise Unsupported("it is not supported on complex numbers")
    return x


def conjugate(x: Value) -> Value:
    return T.complex(T.real(x), -T.imag(x)) if x.dtype.is_complex else x


_PARTS = {
    "Real": T.real,
    "Imag": T.imag,
    "ComplexAbs": T.abs,
    "Angle": lambda x: T.atan2(T.imag(x), T.real(x)),
}
op.add_all(_PARTS, lambda function: lambda x, *, Tout: function(x))
op.add("Complex", lambda real, imag, *, Tout: T.complex(real, imag))
op.add("Conj", conjugate)


@op
def ConjugateTranspose(x: Value, order: Sizes) -> Value:
    return conjugate(permuted(x, order))


def _complex_fft(function: Callable[..., Value], axes: int) -> Callable[[Value], Value]:
    def run(x: Value) -> Value:
        for axis in range(-axes, 0):
            x = function(x, x.shape[axis_of(axis, x.ndim)], axis)
        return x

    return run


def _rfft(x: Value, lengths: Sizes, *, Tcomplex: int) -> Value:
    x = FFT.rfft(x, lengths[-1], -1)
    for axis in range(-len(lengths), -1):
        x = FFT.fft(x, lengths[axis], axis)
    return x


def _irfft(x: Value, lengths: Sizes, *, Treal: int) -> Value:
    for axis in range(-len(lengths), -1):
        x = FFT.ifft(x, lengths[axis], axis)
    return FFT.irfft(x, lengths[-1], -1)


for _axes, _suffix in enumerate(("", "2D", "3D"), 1):
    op.add(f"FFT{_suffix}", _complex_fft(FFT.fft, _axes))
    op.add(f"IFFT{_suffix}", _complex_fft(FFT.ifft, _axes))
    op.add(f"RFFT{_suffix}", _rfft)
    op.add(f"IRFFT{_suffix}", _irfft)


@op
def AudioSpectrogram(samples: Value, *, window_size: int, stride: int, magnitude_squared: bool) -> Value:
    if not 2 <= window_size <= _LONGEST_WINDOW or stride < 1:
        raise Invalid(f"a window of {window_size} and a stride of {stride} are out of range")
    channels = T.permute(samples, [1, 0])
    count = largest((channels.shape[1] + (stride - window_size)) // stride, 0)
    frames = indexing.gather(channels, 1, T.arange(count)[:, None] * stride + T.arange(window_size))
    window = literal(torch.hann_window(window_size, dtype=torch.float64), samples.dtype)
    spectrum = FFT.rfft(frames * window, 1 << (window_size - 1).bit_length(), -1)
    real, imag = T.real(spectrum), T.imag(spectrum)
    return real * real + imag * imag if magnitude_squared else T.abs(spectrum)


def _float64(x: Value) -> Value:
    return call(Tensor.to, x, torch.float64)


@op
def Mfcc(
    power: Value,
    rate: Value,
    *,
    upper_frequency_limit: float,
    lower_frequency_limit: float,
    filterbank_channel_count: int,
    dct_coefficient_count: int,
) -> Value:
    low, high, bands = lower_frequency_limit, upper_frequency_limit, filterbank_channel_count
    if not (0 <= low < high and 1 <= dct_coefficient_count <= bands):
        raise Invalid("its frequency limits or its counts are out of range")
    power = ranked(power, 3)
    rate, bins = cast(T.reshape(rate, []), torch.int64), T.arange(power.shape[2])[:, None]
    span = 2 * (power.shape[2] - 1)  # a bin's frequency is its number times the rate, over this
    # TensorFlow takes the bins between the limits. In whole numbers, no rounding moves those.
    lowest, highest = (
        as_value(span, torch.int64) * round(limit * _PARTS_OF_A_HERTZ) for limit in (2 * low, high)
    )
    fine = rate * _PARTS_OF_A_HERTZ
    used = ((bins * 2 - 1) * fine > lowest) & (bins * fine <= highest)
    # Constants fold in float64. TFLite has none at run time.
    wide = _float64 if isinstance(bins * rate, Constant) else lambda x: cast(x, power.dtype)
    spacing = (math.log1p(high / 700) - math.log1p(low / 700)) / (bands + 1)
    position = (T.log1p(wide(bins * rate) / (span * 700)) - math.log1p(low / 700)) / spacing
    triangles = T.relu(1.0 - T.abs(position - wide(T.arange(bands) + 1)))  # evenly spaced in mel
    energies = T.sqrt(power) @ cast(T.where(used, triangles, 0.0), power.dtype)
    angles = (_float64(T.arange(bands))[:, None] + 0.5) * _float64(T.arange(dct_coefficient_count))
    cosines = T.cos(angles * (math.pi / bands)) * math.sqrt(2 / bands)
    return T.log(T.clamp(energies, _MEL_FLOOR)) @ cast(cosines, power.dtype)
