"""Families of calls that passes and writers treat alike."""

import operator

import torch
import torch.nn.functional as F
from torch import Tensor

import bridge._runtime.gradients as _gradients
import bridge._runtime.quantization as _quantization
import bridge._runtime.training as _training
from bridge._runtime import precision

FLOAT_UNARY = (
    *(torch.exp, torch.expm1, torch.log, torch.log1p, torch.sqrt, torch.rsqrt, torch.reciprocal, torch.erf),
    *(torch.sin, torch.cos, torch.tan, torch.asin, torch.acos, torch.atan),
    *(torch.sinh, torch.cosh, torch.tanh, torch.asinh, torch.acosh, torch.atanh),
    *(torch.erfc, torch.sigmoid, F.softplus, F.softsign, F.silu, F.mish, F.hardswish, precision.gelu),
)
UNARY = (
    torch.abs,
    torch.neg,
    torch.sign,
    torch.floor,
    torch.ceil,
    torch.round,
    torch.relu,
    torch.bitwise_not,
)
ARITHMETIC = (torch.add, torch.sub, torch.mul, torch.pow, torch.fmod, torch.remainder)
BITWISE = (torch.bitwise_and, torch.bitwise_or, torch.bitwise_xor)
SHIFTS = (torch.bitwise_left_shift, torch.bitwise_right_shift)
COMPARISONS = (torch.eq, torch.ne, torch.lt, torch.le, torch.gt, torch.ge)
LOGICAL = (torch.logical_and, torch.logical_or, torch.logical_xor)
BINARY = (
    *ARITHMETIC,
    torch.div,
    torch.atan2,
    torch.maximum,
    torch.minimum,
    *BITWISE,
    *SHIFTS,
    *COMPARISONS,
    *LOGICAL,
)
REDUCTIONS = (torch.sum, torch.mean, torch.amax, torch.amin, torch.logsumexp)
SOFTMAXES = (torch.softmax, torch.log_softmax, precision.log_softmax)
CASTS = (Tensor.to, Tensor.type_as)
# Each computes what its decomposition does, and has another gradient.
KINKED = (
    *(torch.clamp_min, torch.clamp_max, F.relu6),
    *(_gradients.elu, _gradients.sqrt, _gradients.rsqrt, _gradients.reciprocal),
)
REROUTING = (torch.detach, _gradients.with_slope, _gradients.refuse)  # folding would lose a gradient's route
QUANTIZATION = tuple(_quantization.CALLS.values())
ELEMENTWISE = (
    *(*FLOAT_UNARY, *UNARY, *BINARY, *CASTS, torch.where, torch.clamp, torch.clone, torch.logical_not),
    *(*QUANTIZATION, *KINKED, torch.detach),
    *(F.elu, F.leaky_relu, F.gelu, torch.isnan, torch.isinf, torch.real, torch.imag, torch.complex),
)
TRAINING = (_training.dropout, _training.dropout_mask, _training.batch_norm, _training.refuse)
RANDOM = (torch.rand_like, torch.randn_like)
VIEWS = (torch.reshape, torch.permute, torch.unsqueeze, torch.select, torch.broadcast_to, operator.getitem)
FFTS = (torch.fft.fft, torch.fft.ifft, torch.fft.rfft, torch.fft.irfft)
FACTORIES = (torch.arange, torch.full)  # they make int64 tensors on the module's device
# Indexed by the number of spatial axes, less one.
CONVS = (F.conv1d, F.conv2d, F.conv3d)
TRANSPOSED_CONVS = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)
MAX_POOLS = (F.max_pool1d, F.max_pool2d, F.max_pool3d)
AVERAGE_POOLS = (F.avg_pool1d, F.avg_pool2d, F.avg_pool3d)
