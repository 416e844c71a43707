"""Everything that the kernel needs to run one direction of one call."""

import ctypes

from bridge._cpu_kernels.activations import Function
from bridge._cpu_kernels.compiler import jit
from bridge._cpu_kernels.matrix import Matrix
from bridge._cpu_kernels.memory import Arena, Bytes, Floats, Ints, copy_bytes, struct
from bridge._cpu_kernels.team import Table, Team

CELLS = ("ifgo", "igo", "fgo", "gru_reset_after", "gru_reset_before")
IFGO, IGO, FGO, GRU_RESET_AFTER, GRU_RESET_BEFORE = range(5)


@struct
class Options(ctypes.Structure):
    cell: int  # an index into CELLS
    reverse: int
    repeat_output: int
    gate_function: Function
    candidate_function: Function
    cell_function: Function
    gate_clip: float
    cell_clip: float
    proj_clip: float
    norm_eps: float


@struct
class Parameters(ctypes.Structure):
    """The weights that are vectors. Absent ones are null."""

    bias: Floats
    recurrent_bias: Floats  # GRU
    peephole: Floats
    norm_gain: Floats
    proj_bias: Floats


@struct
class Unwinding(ctypes.Structure):
    """What only the reverse time loop needs. In its plan, `y` and the states stand for their gradients,
    which start at `h0` and end in `final_h`, and the matrices are transposed."""

    # Set by the caller, from the `Gradients`.
    steps: Floats
    step_width: int
    totals: Parameters

    # Scratch. `values`, `slopes` and `normalized` have a row for each gate, as `Plan.gates` has.
    kept: Floats  # a padded copy of a row of the tape
    values: Floats
    slopes: Floats
    normalized: Floats
    inverse_deviations: Floats
    next_c: Floats
    unclipped_c: Floats
    squashed: Floats
    squash_slopes: Floats
    spare: Floats
    repeated: Floats  # for each row, the gradient of the outputs that repeat its next step to unwind


@struct
class Plan(ctypes.Structure):
    # Set by the caller. Tensors are contiguous, and absent ones are null.
    options: Options
    steps: int
    batch: int
    hidden: int
    x: Floats
    lengths: Ints
    mask: Bytes
    h0: Floats
    c0: Floats
    y: Floats
    y_stride: int
    final_h: Floats
    final_c: Floats
    tape: Floats
    tape_width: int
    unwinding: Unwinding
    given: Parameters
    w_ih: Matrix
    w_hh: Matrix
    w_second: Matrix  # follows w_hh within a step: the projection, or GRU_RESET_BEFORE's candidate

    # Scratch. Rows of floats are padded to whole vectors, and what the padding holds has no meaning.
    arena: Arena
    padded: Parameters  # absent biases are zero
    stride: int  # between rows of h, c and gates
    h: Floats
    c: Floats
    gates: Floats
    x_row: Floats
    live_rows: Ints  # the rows that run, for one step after another
    live_counts: Ints  # how many at each step
    team: Team


PLAN_BYTES = ctypes.sizeof(Plan)


@struct
class Order(ctypes.Structure):
    """A time loop's arguments. The addresses of the call's tensors follow."""

    table: Table
    draft: Bytes  # a plan, in which a pointer may still be an offset into a tensor
    pointers: Ints  # for each of those, its word of the plan and the number of its tensor
    pointer_count: int


_ORDER_WORDS = ctypes.sizeof(Order) // 8


@jit
def _add_addresses(words: Ints, order: Order, arguments: Ints) -> None:
    for i in range(order.pointer_count):
        words[order.pointers[2 * i]] += arguments[_ORDER_WORDS + order.pointers[2 * i + 1]]


@jit
def complete(plan: Plan, order: Order, helpers: Ints) -> None:
    """Makes the plan for one call, which is the first thing in its scratch."""
    copy_bytes(plan, order.draft, PLAN_BYTES)
    _add_addresses(plan, order, order)
    team = plan.team
    team.size, team.task = min(team.size, helpers[1]) if helpers else 1, order.table.task
    if team.size > 1:
        team.helpers = helpers
