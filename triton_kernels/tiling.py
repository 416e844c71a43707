"""Shares a layer's hidden units and batch rows among programs.

The bounds come from compiling, not from timing: they are the largest blocks that stay in registers.
"""

from functools import lru_cache
from typing import NamedTuple

import torch

from bridge._calls import GruCall, LstmCall
from bridge.triton_kernels import devices
from bridge.triton_kernels.cells import Cell, cell_of
from bridge.triton_kernels.devices import Limits

MAX_HIDDEN = 1024
MAX_INT8_HIDDEN = 2048
_MAX_GRID_AXIS = 65535
_REGISTER_BYTES = 128 * 1024  # half of a multiprocessor's: the rest hold the state and addresses
_LEAST_SLICED_WIDTH = 128  # each of 8 warps sums at least 16 columns
_OPERAND_BYTES = {"fp16": 2, "bf16": 2, "tf32": 4, "tf32x3": 8}  # tf32x3 holds each value in two parts


class Tiling(NamedTuple):
    precision: str  # of the recurrent product
    width: int  # the hidden size, padded to a power of two
    slices: int  # programs that share one tile of the batch
    units: int  # per program
    tile: int  # batch rows per program
    keeps_int8: bool = False  # the weights stay int8 on chip, and the product is an integer one

    @property
    def warps(self) -> int:
        return 4 if self.width == 16 else 8

    def is_persistent(self, limits: Limits) -> bool:
        """Slices wait for each other, so they must all be running at once."""
        return self.slices <= limits.processors

    def swaps(self, limits: Limits) -> bool:
        return self.slices > 1 and self.is_persistent(limits)

    def tiles_per_launch(self, limits: Limits) -> int:
        """Over all directions."""
        return limits.processors // self.slices if self.swaps(limits) else _MAX_GRID_AXIS


def tiling_for(call: LstmCall | GruCall) -> Tiling | None:
    """None if the layer does not fit the device."""
    batch, directions, limits = call.x.shape[1], len(call.w_hh), devices.limits(call.x.device)
    return choose_tiling(cell_of(call), batch, directions, precision_of(call.x.dtype), limits)


def backward_tiling_for(call: LstmCall | GruCall) -> Tiling | None:
    """Half precision unwinds in TF32, which holds its weights exactly and has the range for any gradient."""
    precision = precision_of(call.x.dtype) if call.x.dtype == torch.float32 else "tf32"
    limits = devices.limits(call.x.device)
    tiling = choose_tiling(cell_of(call), call.x.shape[1], len(call.w_hh), precision, limits)
    return tiling if tiling and tiling.is_persistent(limits) and not tiling.keeps_int8 else None


@lru_cache(maxsize=1024)
def choose_tiling(cell: Cell, batch: int, directions: int, precision: str, limits: Limits) -> Tiling | None:
    """The tiling that needs the fewest rounds of the whole device, and then the least work in each."""

    def cost(tiling: Tiling) -> tuple[bool, int, int]:
        tiles = directions * -(-batch // tiling.tile)
        if tiling.is_persistent(limits):
            return False, -(-tiles // (limits.processors // tiling.slices)), tiling.units * tiling.tile
        return True, -(-tiles * tiling.slices // limits.processors), tiling.units * tiling.tile

    tilings = fitting_one_multiprocessor(cell, precision, limits)
    if cell.swaps_within_a_step:
        tilings = [tiling for tiling in tilings if tiling.is_persistent(limits)]
    return min(tilings, key=cost, default=None)


def fitting_one_multiprocessor(cell: Cell, precision: str, limits: Limits) -> list[Tiling]:
    size = max(cell.hidden, cell.outputs)
    width = max(16, 1 << (size - 1).bit_length())
    if size > MAX_HIDDEN:
        # Only int8 weights get here. Two digits of h are too few for full float32.
        fits = limits.shared_bytes >= _REGISTER_BYTES and precision != "tf32x3"
        return [Tiling(precision, width, -(-size // 16), 16, 8, keeps_int8=True)] if fits else []
    rows = 8 if cell.projects else 4  # of weights, per unit
    row_bytes = width * _OPERAND_BYTES[precision]
    # Weights pass through shared memory on their way to the registers: in Triton 3.6, both parts of tf32x3.
    most_units = min(_REGISTER_BYTES, limits.shared_bytes) // (rows * row_bytes)
    most_cells = 128 if cell.normalises else 256 if precision == "tf32x3" else 512  # tile times units
    if width <= most_units:
        return [
            Tiling(precision, width, 1, width, tile) for tile in (1, 2, 4, 8) if tile * width <= most_cells
        ]
    return [
        Tiling(precision, max(width, _LEAST_SLICED_WIDTH), -(-size // units), units, tile)
        for units in ((8, 16) if most_units >= 8 else (4,))
        for tile in (8, 16, 32)
        if units <= most_units and tile * units <= most_cells
        if tile == 8 or (rows * units + 2 * tile) * row_bytes <= _REGISTER_BYTES
    ]


def precision_of(dtype: torch.dtype) -> str:
    if dtype == torch.float32:
        switch = torch.backends.cudnn.rnn.fp32_precision  # type: ignore[attr-defined]
        return "tf32" if switch == "tf32" else "tf32x3"
    return "fp16" if dtype == torch.float16 else "bf16"
