"""Arithmetic on extents, and the checks that it leaves, against Python's own on ints."""

import operator
import random

import pytest

from bridge._native import extents
from bridge._native.calls import Sizes
from bridge._native.extents import NeedsFixedSize, Unknowns, bounds, largest, quotient, same, smallest

OPS = {op: op for op in (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod)}
OPS |= {largest: max, smallest: min}


@pytest.mark.parametrize("seed", range(4))
def test_what_holds_in_the_example_holds_wherever_the_checks_pass(seed):
    r, passed = random.Random(seed), 0
    for _ in range(150):
        unknowns, example = Unknowns(), r.choices(range(1, 20), k=2)
        values = [*(unknowns.given(n, 16) for n in example), *r.choices(range(-9, 10), k=3)]
        numbers, steps, answers = values[2:], [], []
        while len(steps) < 8:
            op, (i, j) = r.choice(list(OPS)), r.choices(range(len(values)), k=2)
            if op not in (operator.floordiv, operator.mod) or extents.example(values[j]) > 0:
                values.append(op(values[i], values[j]))
                steps.append((OPS[op], i, j))
            if r.random() < 0.15:
                answers.append((i, j, values[i] < values[j], same(values[i], values[j])))
        for given in (example, *(r.choices([1, 2, 3, 7, 16, 33, 1000], k=2) for _ in range(10))):
            sizes, expected = Sizes(unknowns, dict(enumerate(given)), (), 0, [], [], 0), [*given, *numbers]
            if all(sizes.of(x) >= 0 for x in unknowns.nonnegative) and not any(map(sizes.of, unknowns.zero)):
                for op, i, j in steps:
                    expected.append(op(expected[i], expected[j]))
                assert list(map(sizes.of, values)) == expected
                assert all(bounds(x)[0] <= n <= bounds(x)[1] for x, n in zip(values, expected, strict=True))
                for i, j, is_less, is_same in answers:
                    assert (expected[i] < expected[j]) == is_less and (expected[i] == expected[j]) >= is_same
                passed += 1
            else:
                assert given != example
    assert passed > 700


def test_common_identities_need_no_check():
    unknowns = Unknowns()
    batch, steps = unknowns.given(2, 16), unknowns.given(9, 16)
    assert quotient(batch * (steps + 2) * 64, (steps + 2) * 4) == batch * 16
    assert (steps * 32 + 5) % 16 == 5 and (steps + 3) // 2 == (steps + 1) // 2 + 1
    assert smallest(steps, 1) == 1 and smallest(steps, 2**63 - 1) == steps and steps % 4 < 4
    assert not unknowns.nonnegative and not unknowns.zero
    with pytest.raises(NeedsFixedSize):
        range(steps)
