"""Sampling at computed coordinates, as gathers."""

import itertools
import operator
from functools import reduce

import torch
from torch.nn import functional

from bridge._builder.graph.nodes import Dim, Value
from bridge._builder.graph.sizes import product
from bridge._builder.lowering.table import decomposes
from bridge._builder.lowering.widening import in_float32
from bridge._builder.operations.indexing import gather
from bridge._builder.operations.tensors import along, as_value, cast, move_axis
from bridge._builder.recorder.record import T

_CUBIC = -0.75


@decomposes(functional.grid_sample)
@in_float32
def _grid_sample(x: Value, grid: Value, mode: str, padding_mode: str, align_corners: bool) -> Value:
    images, channels, *sizes = x.shape
    pixels = T.reshape(move_axis(x, 1, -1), [product([images, *sizes]), channels])
    axes = [_taps(grid[..., -1 - i], size, mode, padding_mode, align_corners) for i, size in enumerate(sizes)]
    terms = []
    for corner in itertools.product(*axes):
        row = along(T.arange(images), 0, grid.ndim - 1)
        places, insides, weights = zip(*corner, strict=True)
        for place, size in zip(places, sizes, strict=True):
            row = row * size + place
        value = T.where(reduce(operator.and_, insides)[..., None], gather(pixels, 0, row), 0.0)
        terms.append(value if mode == "nearest" else value * reduce(operator.mul, weights)[..., None])
    return move_axis(reduce(operator.add, terms), -1, 1)


def _taps(at: Value, size: Dim, mode: str, padding: str, aligned: bool) -> list[tuple[Value, Value, Value]]:
    """Along one axis, each neighbour's index, whether it lies inside, and its weight."""
    length = as_value(size, at.dtype)
    at = (at + 1.0) * ((length - 1.0) * 0.5) if aligned else (at + 1.0) * (length * 0.5) - 0.5

    def padded(at: Value) -> Value:
        if padding == "reflection":
            edge, span = (0.0, T.maximum(length - 1.0, 1.0)) if aligned else (0.5, length)
            at = span - T.abs(T.abs(at + edge) % (span * 2.0) - span) - edge
        return at if padding == "zeros" else T.minimum(T.maximum(at, 0.0), length - 1.0)

    if mode == "bicubic":
        places = [T.floor(at) + step for step in (-1.0, 0.0, 1.0, 2.0)]
        gaps = [T.abs(at - place) for place in places]
        near = [((_CUBIC + 2) * d - (_CUBIC + 3)) * d * d + 1.0 for d in gaps[1:3]]
        far = [(((d - 5.0) * d + 8.0) * d - 4.0) * _CUBIC for d in gaps[::3]]
        places, weights = list(map(padded, places)), [far[0], *near, far[1]]
    else:
        share = (at := padded(at)) - T.floor(at)
        places = [T.round(at)] if mode == "nearest" else [T.floor(at), T.floor(at) + 1.0]
        weights = [1.0 - share, share]
    insides = [(place >= 0.0) & (place < length) for place in places]
    return [
        (cast(T.where(inside, place, 0.0), torch.int64), inside, weight)
        for place, inside, weight in zip(places, insides, weights, strict=False)
    ]
