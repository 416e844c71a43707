"""Products, windows and reductions at sizes round each tile's edge. Their sums are exact in any order."""

import random

import torch

from bridge._builder import F, T, call, vocabulary
from tests.calls import module_of
from tests.native.checks import check, check_sizes, check_together, stored, whole
from tests.native.machines import seeds

EDGES = (1, 2, 3, 4, 5, 7, 8, 9, 13, 15, 16, 17, 25, 31, 32, 33, 47, 49, 63, 65, 97, 129)
SMALL = EDGES[:9]


def in_any_layout(r, x):
    """An input, and the function that makes `x` of it: permuted, reversed, or with gaps."""
    order, axis, step = r.sample(range(x.ndim), x.ndim), r.randrange(x.ndim), r.choice([2, 3, 5])
    match r.randrange(6):
        case 0 | 1:
            return x.permute(order).contiguous(), lambda v: T.permute(
                v, list(map(order.index, range(x.ndim)))
            )
        case 2:
            return x.flip(axis), lambda v: T.flip(v, [axis])
        case 3:
            return x.repeat_interleave(step, axis), lambda v: v[
                *[slice(None)] * axis, slice(None, None, step)
            ]
    return x, lambda v: v


def followed(r, y):
    """By something that may join the kernel that makes `y`."""
    axis = r.randrange(y.ndim)
    return r.choice(
        [
            lambda: y,
            lambda: T.relu(y) * stored(whole(*y.shape[axis:])),
            lambda: T.permute(y, r.sample(range(y.ndim), y.ndim)) + 1.0,
            lambda: T.flip(y, [axis]),
            lambda: y[*[slice(None)] * axis, slice(y.shape[axis] // 3, None, r.choice([1, 2]))],
            lambda: T.reshape(y, [-1]) > 0.0,
            lambda: sum((T.clamp(y, -bound, bound) for bound in (1.0, 2.0, 4.0, 8.0, 16.0)), y),
        ]
    )()


def case(r, function, x, *others):
    """Each of the `others` is stored, or else an input."""
    inputs = [in_any_layout(r, part) for part in (x, *others)]
    is_stored = [False, *(r.random() < 0.6 for _ in others)]

    def recorded(*params):
        parts = zip(params, inputs, (x, *others), is_stored, strict=True)
        return [followed(r, function(*(stored(w) if kept else move(v) for v, (_, move), w, kept in parts)))]

    return recorded, *(given for given, _ in inputs)


def linear(r):
    rows, depth, outputs = r.choices(SMALL, k=r.randrange(3)), *r.choices(EDGES, k=2)
    return case(r, F.linear, whole(*rows, depth), whole(outputs, depth), *[whole(outputs)] * r.randrange(2))


def matmul(r):
    (m, k, n), batch = r.choices(EDGES[:-2], k=3), r.choices([1, 2, 3], k=r.randrange(3))
    a, b = ([r.choice([1, size, size]) for size in batch][r.randrange(2) :] for _ in range(2))
    return case(r, T.matmul, whole(*a, m, k), whole(*b, k, n))


def window(r, axes):
    """The input's sizes, the kernel, stride, padding and dilation."""
    kernel = r.choices([1, 2, 3, 3, 5][: 6 - axes], k=axes)
    stride, dilation = (r.choices([1, 1, 1, 2, 3], k=axes) for _ in range(2))
    beyond = r.choices((EDGES[:16], SMALL, SMALL[:4])[axes - 1], k=axes)
    sizes = [d * (k - 1) + more for k, d, more in zip(kernel, dilation, beyond, strict=True)]
    return sizes, kernel, stride, [r.randint(0, k // 2) for k in kernel], dilation


def conv(r):
    sizes, kernel, *options = window(r, axes := r.choice([1, 2, 2, 3]))
    dense, grouped = (1, *r.choices(EDGES[:16], k=2)), (r.choice([2, 3]), *r.choices(SMALL, k=2))
    groups, inputs, outputs = r.choice([dense, dense, grouped, (r.choice(EDGES[:16]), 1, r.choice([1, 2]))])
    pads = r.choices([0, 0, 1, 2], k=2 * axes * r.randrange(2))

    def layer(x, w, bias):
        return call(vocabulary.CONVS[axes - 1], F.pad(x, pads) if pads else x, w, bias, *options, groups)

    x = whole(r.choice([1, 1, 2]), groups * inputs, *sizes)
    return case(r, layer, x, whole(groups * outputs, inputs, *kernel), whole(groups * outputs))


def transposed_conv(r):
    axes, groups, (inputs, outputs) = r.choice([1, 1, 2, 3]), r.choice([1, 1, 2]), r.choices(EDGES[:12], k=2)
    stride = [r.randint(1 + (not axis), 5 - axes) for axis in range(axes)]
    kernel, extra = [step * r.randint(1, 2) for step in stride], [r.randrange(step) for step in stride]
    padding = [r.randrange(k) for k in kernel]

    def layer(x, w, bias):
        return call(
            vocabulary.TRANSPOSED_CONVS[axes - 1], x, w, bias, stride, padding, extra, groups, [1] * axes
        )

    x = whole(r.choice([1, 2]), groups * inputs, *r.choices([3, 4, 7], k=axes))
    return case(r, layer, x, whole(groups * inputs, outputs, *kernel), whole(groups * outputs))


def transpose(r):
    x = whole(*r.choices([1, 3], k=r.randrange(2)), r.choice(EDGES[5:]), r.choice(EDGES[-6:]), most=1000)
    return (
        lambda a, b: [T.permute(a, [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2]) - b],
        x,
        whole(*x.mT.shape),
    )


def pool(r):
    sizes, *options = window(r, axes := r.choice([1, 2, 2, 3]))
    x = whole(r.choice([1, 2]), r.choice(EDGES[:16]), *sizes, most=50)
    if r.random() < 0.5:
        return case(r, lambda x: call(vocabulary.MAX_POOLS[axes - 1], x, *options), x)
    average = vocabulary.AVERAGE_POOLS[axes - 1]
    return case(r, lambda x: call(average, x, *options[:3], count_include_pad=True), x)


def reduction(r):
    shape = r.sample([r.choice(EDGES), *r.choices(SMALL, k=2)], r.randint(1, 3))
    x, axes = whole(*shape, most=50), r.sample(range(len(shape)), r.randint(1, len(shape)))
    if (dtype := r.choice([torch.float32] * 3 + [torch.float64, torch.int64, torch.int8])).is_floating_point:
        x.view(-1)[r.randrange(x.numel())] = r.choice([torch.nan, torch.inf, -torch.inf, 0])
    function = r.choice(
        [
            *(lambda x, op=op: call(op, x, axes, True) for op in (torch.sum, torch.amax, torch.amin)),
            *(lambda x, op=op: call(op, x, axes[0], True) for op in (torch.argmax, torch.argmin)),
            lambda x: T.prod(T.sign(x), axes[0], True),
            lambda x: T.cumsum(x, axes[0]),
        ]
    )
    given, move = in_any_layout(r, x.to(dtype))
    return lambda v: [function(move(v))], given


@seeds(21)
def test_awkward_sizes(seed):
    r = random.Random(seed)
    kinds = linear, linear, matmul, matmul, conv, conv, conv, pool, reduction, reduction, reduction
    kinds += (r.choice([transposed_conv, transpose]),)
    check_together([kind(r) for kind in kinds], seed=seed, tolerance=0)


@seeds(2)
def test_dynamic_rows_columns_and_sums(seed):
    r = random.Random(seed)
    depth, outputs = r.choices(EDGES[3:-3], k=2)
    w, filters = whole(outputs, depth), whole(depth, 3, 4)

    def products(both, live):
        x, y, across = both[:, 0], both[0], T.permute(both[0], [1, 0])
        layers = [F.linear(x, stored(w)), F.linear(x, live), F.linear(x, y), x @ across @ y, across @ y]
        return [*layers, F.conv_transpose1d(across[None], stored(filters), None, [2], [1], [0], 1, [1])]

    calls = [(whole(m, r.choice(EDGES[:-3]), depth), w) for m in (r.choice(EDGES), *range(1, 16))]
    module = module_of(products, calls[0], dynamic=(0, 1))
    assert all(check_sizes(module, [("m", "n", depth), w.shape], *calls, seed=seed, tolerance=0))


def test_dynamic_axes_that_leave_a_fixed_rest():
    def product(x):
        rows = F.pad(T.reshape(x, [-1, 3]), [0, 0, 0, 5])
        return rows @ T.permute(rows * 2.0, [1, 0])

    calls = [[whole(blocks, 32, 3)] for blocks in (2, 1, 3)]
    assert all(check_sizes(module_of(product, calls[0], (0,)), [("n", 32, 3)], *calls, seed=1, tolerance=0))


def test_blocks_of_dynamic_rows():
    """So many weights are not all in the cache at once."""
    w, calls = whole(300, 400), [[whole(rows, 400)] for rows in (2, 251, 257, 263, 800)]
    module = module_of(lambda x: F.linear(x, stored(w)), calls[0], dynamic=(0,))
    assert all(check_sizes(module, [("rows", 400)], *calls, seed=1, tolerance=0))


def test_a_long_sum_keeps_its_digits():
    check(lambda x: T.sum(x, [0]), torch.full([300_000, 2], 0.1))


def test_a_bias_may_vary_with_the_row():
    check(F.linear, whole(3, 5), whole(4, 5), whole(3, 4), tolerance=0)
