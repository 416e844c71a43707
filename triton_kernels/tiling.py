"""Shares a layer's hidden units and batch rows among programs.

The bounds come from compiling, not from timing: they are the largest blocks that stay in registers.
"""

from functools import lru_cache
from typing import NamedTuple

from bridge.triton_kernels.devices import Limits

MAX_HIDDEN = 1024
_MAX_GRID_AXIS = 65535
_REGISTER_BYTES = 128 * 1024  # half of a multiprocessor's: the rest hold the state and addresses
_STORED_BYTES = {"fp16": 2, "bf16": 2, "tf32": 4, "tf32x3": 4}


class Tiling(NamedTuple):
    precision: str  # of the recurrent product
    width: int  # the hidden size, padded to a power of two
    slices: int  # programs that share one tile of the batch
    units: int  # per program
    tile: int  # batch rows per program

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


@lru_cache(maxsize=1024)
def choose_tiling(hidden: int, batch: int, directions: int, precision: str, limits: Limits) -> Tiling:
    """The tiling that needs the fewest rounds of the whole device, and then the least work in each."""

    def cost(tiling: Tiling) -> tuple[bool, int, int]:
        tiles = directions * -(-batch // tiling.tile)
        if tiling.is_persistent(limits):
            return False, -(-tiles // (limits.processors // tiling.slices)), tiling.units * tiling.tile
        return True, -(-tiles * tiling.slices // limits.processors), tiling.units * tiling.tile

    return min(tilings(hidden, precision, limits), key=cost)


def tilings(hidden: int, precision: str, limits: Limits) -> list[Tiling]:
    """Every tiling that fits a multiprocessor."""
    width = max(16, 1 << (hidden - 1).bit_length())
    stored = width * _STORED_BYTES[precision]
    held = 2 * stored if precision == "tf32x3" else stored  # as a leading and a trailing part
    # Weights pass through shared memory on their way to the registers.
    most_units = min(_REGISTER_BYTES // held, limits.shared_bytes // stored) // 4
    if width <= most_units:
        return [Tiling(precision, width, 1, width, tile) for tile in (1, 2, 4, 8) if tile * width <= 512]
    return [
        Tiling(precision, width, -(-hidden // units), units, tile)
        for units in ((8, 16) if most_units >= 8 else (4,))
        for tile in (8, 16, 32)
        if units <= most_units and (tile == 8 or (4 * units + 2 * tile) * held <= _REGISTER_BYTES)
    ]
