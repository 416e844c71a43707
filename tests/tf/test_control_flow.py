"""Each program is built twice: from TF1's frames, and from functional While and If."""

import numpy as np
import pytest
import torch

import bridge
from bridge._builder.programs.lift import to_program
from bridge._runtime.control_flow import If, Scan, While
from tests.helpers import assert_same, count_calls, outputs_of
from tests.tf.models import check_calls, check_graph, floats, graph_of, ints, normal, tf, traced, v1

both_kinds = pytest.mark.parametrize("frames", [True, False], ids=["frames", "functional"])
W = normal(3, 3) * 0.5


def array(size, **options):
    return tf.TensorArray(tf.float32, size, **options)


def steps(x):
    return tf.shape(x)[0]


def recurrence(x, n):
    rows = array(steps(x)).unstack(x)

    def step(t, h, out):
        h = tf.tanh(rows.read(t) + h @ W)
        return t + 1, h, out.write(t, h)

    _, h, out = tf.while_loop(lambda t, *_: t < steps(x), step, [0, tf.zeros_like(x[0]), array(steps(x))])
    return h, out.stack()


def indexed_by_hand(x, n):
    by_batch = tf.transpose(x, [1, 0, 2])

    def step(t, h):
        return t + 1, tf.tanh(h + by_batch[:, t] * tf.gather(x, steps(x) - 1 - t))

    return tf.while_loop(lambda t, h: t < steps(x), step, [0, x[0]])


def strided_counter(x, n):
    return tf.while_loop(lambda i, y: n * 2 >= i, lambda i, y: (i + 3, y + tf.cast(i, tf.float32)), [1, x])


def counting_down(x, n):
    return tf.while_loop(lambda i, y: i > 0, lambda i, y: (i - 2, y * 0.5 + x), [n, x])


def limited(x, n):
    return tf.while_loop(lambda i, y: i < n, lambda i, y: [i + 1, y + 1], [0, x], maximum_iterations=3)


def late_start(x, n):
    def step(t, out):
        return t + 1, out.write(t, x[t] - x[t - 1])

    return tf.while_loop(lambda t, _: t < steps(x), step, [1, array(steps(x)).write(0, x[0])])[1].stack()


def early_stop(x, n):
    def step(t, out):
        return t + 1, out.write(t, x[t, 0] * 2)

    bound = tf.clip_by_value(n, 1, steps(x))
    return tf.while_loop(lambda t, _: t < bound, step, [0, array(steps(x), element_shape=[3])])[1].stack()


def until_small(x, n):
    return tf.while_loop(lambda i, y: tf.reduce_max(abs(y)) > 0.1, lambda i, y: (i + 1, y / 2), [0, x])


def until_small_keeping_all(x, n):
    def step(i, y, out):
        return i + 1, y / 2, out.write(i, y)

    first = [0, x, array(0, dynamic_size=True)]
    return tf.while_loop(lambda i, y, _: tf.reduce_max(abs(y)) > 0.1, step, first)[2].stack()


def bound_that_moves(x, n):
    return tf.while_loop(lambda i, m: i < m, lambda i, m: (i + 2, tf.minimum(m + 1, 9)), [0, n])


def growing(x, n):
    def step(i, y):
        return i + 1, tf.concat([y, y[-1:] * 2], 0)

    shapes = [tf.TensorShape([]), tf.TensorShape([None, None, 3])]
    return tf.while_loop(lambda i, y: steps(y) < 7, step, [0, x], shapes)


def reading_what_was_written(x, n):
    def step(t, out):
        return t + 1, out.write(t, out.read(t - 1) * 0.5 + x[t])

    first = array(steps(x), clear_after_read=False).write(0, x[0])
    return tf.while_loop(lambda t, _: t < steps(x), step, [1, first])[1].stack()


def writing_out_of_order(x, n):
    def step(t, out):
        return t + 1, out.write((t + 1) % steps(x), x[t])

    return tf.while_loop(lambda t, _: t < steps(x), step, [0, array(steps(x))])[1].stack()


def swapping(x, n):
    return tf.while_loop(lambda i, *_: i < n, lambda i, a, b: (i + 1, b, a + b), [0, x, -x * 3])[1]


def nested_loops(x, n):
    def outer(i, y):
        return i + 1, y + tf.while_loop(lambda j, _: j < i, lambda j, z: (j + 1, z * 0.5 + x), [0, y])[1]

    return tf.while_loop(lambda i, _: i < n, outer, [0, x])


def branches(x, n):
    def then():
        y = tf.tanh(x)
        return y + 1, y * 2, tf.constant(1)

    return tf.cond(n > 2, then, lambda: (x, -x, n))


def one_predicate_twice(x, n):
    large = n > 2
    y = tf.cond(large, lambda: x * 2, lambda: x - 1)
    return tf.cond(large, lambda: y + 3, lambda: y * y)


def nested_branches(x, n):
    return tf.cond(n > 0, lambda: tf.cond(n > 2, lambda: x[:1], lambda: x * 2) + 1, lambda: -x)


def branch_in_loop(x, n):
    def step(i, y):
        return i + 1, tf.cond(tf.equal(i % 2, 0), lambda: y + x, lambda: y * 0.5)

    return tf.while_loop(lambda i, _: i < n, step, [0, x])


def loop_in_branch(x, n):
    return tf.cond(n > 2, lambda: recurrence(x, n)[1], lambda: x * 2)


def list_through_branch(x, n):
    def step(t, out):
        return t + 1, tf.cond(t < n, lambda: out.write(t, x[t, 0]), lambda: out)

    return tf.while_loop(lambda t, _: t < steps(x), step, [0, array(steps(x), element_shape=[3])])[1].stack()


def cases(x, n):
    return tf.switch_case(n, [lambda: x, lambda: x + 1, lambda: x * 2, lambda: -x])


def fixed_branch(x, n):
    training = v1.placeholder_with_default(False, [])
    return tf.cond(training, lambda: tf.math.lgamma(x), lambda: x * 2)


def mapped(x, n):
    return tf.map_fn(lambda row: tf.map_fn(tf.nn.softmax, row), x)


def scanned(x, n):
    return [tf.scan(lambda h, row: h * 0.5 + row, x, reverse=reverse) for reverse in (False, True)]


def folded(x, n):
    return tf.foldl(lambda h, row: h * row + 1, x), tf.foldr(lambda h, row: h * 0.5 - row, x, x[0])


# With the numbers of scans, data-dependent loops and branches that each must become.
PROGRAMS = {
    recurrence: (1, 0, 0),
    indexed_by_hand: (1, 0, 0),
    strided_counter: (1, 0, 0),
    counting_down: (1, 0, 0),
    limited: (1, 0, 0),
    late_start: (1, 0, 0),
    early_stop: (1, 0, 0),
    until_small: (0, 1, 0),
    until_small_keeping_all: (0, 1, 0),
    bound_that_moves: (0, 1, 0),
    growing: (0, 1, 0),
    reading_what_was_written: (1, 0, 0),
    writing_out_of_order: (1, 0, 0),
    swapping: (1, 0, 0),
    nested_loops: (2, 0, 0),
    branches: None,
    one_predicate_twice: (0, 0, 2),
    nested_branches: (0, 0, 2),
    branch_in_loop: (1, 0, 1),
    loop_in_branch: (1, 0, 1),
    list_through_branch: (1, 0, 1),
    cases: (0, 0, 3),
    fixed_branch: (0, 0, 0),
    mapped: (2, 0, 0),
    scanned: (2, 0, 0),
    folded: (2, 0, 0),
}


def kinds_in(module):
    return tuple(sum(isinstance(part, kind) for part in module.modules()) for kind in (Scan, While, If))


def built(program, shape=(None, None, 3)):
    return lambda: program(floats(*shape), v1.placeholder(tf.int32, [], "n"))


@both_kinds
@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)
def test_program_matches_tensorflow(program, frames):
    calls = [normal(4, 2, 3), ints(5)], [normal(2, 1, 3), ints(0)], [normal(3, 3, 3), ints(2)]
    module = check_graph(built(program), *calls, frames=frames)
    assert PROGRAMS[program] in (None, kinds_in(module))
    check_graph(built(program, (4, 2, 3)), calls[0], frames=frames, onnx=False)


@both_kinds
@pytest.mark.parametrize(("program", "carried", "sequences"), [(recurrence, 1, 1), (indexed_by_hand, 1, 2)])
def test_a_counted_loop_keeps_no_counter_and_indexes_nothing(program, carried, sequences, frames):
    graph = graph_of(lambda: built(program)()[1], frames=frames)
    module = bridge.to_torch(graph, outputs=["y0"], fuse=False)
    (scan,) = (node for node in to_program(module).body.nodes if node.op is Scan)
    body, *operands = scan.args
    assert list(map(len, operands)) == [carried, sequences]
    assert all(node.dtype == torch.float32 and node.op is not torch.select for node in body.nodes)


@both_kinds
def test_a_carried_value_that_nothing_needs_is_not_converted(frames):
    def build():
        x = floats(3)
        return tf.while_loop(
            lambda i, *_: i < 3, lambda i, a, b: (i + 1, a * 2, tf.math.lgamma(b)), [0, x, x]
        )[1]

    check_graph(build, [normal(3)], frames=frames)


@both_kinds
def test_branch_results_that_share_work_do_it_once(frames):
    module = bridge.to_torch(graph_of(built(branches), frames=frames), outputs=["y0", "y1"])
    assert count_calls(module, torch.tanh) == 1


@both_kinds
def test_a_loop_past_the_end_of_its_sequence_fails(frames):
    def build():
        x = floats(None, 3)
        return tf.while_loop(lambda t, _: t < 4, lambda t, y: (t + 1, y + x[t]), [0, x[0]])[1]

    module = check_graph(build, [normal(5, 3)], frames=frames)
    with pytest.raises(RuntimeError):
        module(normal(3, 3))


def test_a_branch_that_cannot_run_becomes_an_assertion():
    def build():
        x, flag = floats(None, name="x"), v1.placeholder(tf.bool, [], "flag")
        return tf.cond(flag, lambda: tf.reshape(x, [5, 1]), lambda: x[:, None])

    module = check_graph(build, [normal(4), np.array(False)], shapes={"x": (4,)})
    with pytest.raises(RuntimeError, match="cannot run"):
        module(normal(4), True)


def test_tensor_array_ops_of_tf1():
    def build():
        x = floats(3, 2, 4)
        rows = array(4, clear_after_read=False).scatter([3, 0, 1], x).write(2, x[0] * 2)
        return rows.gather([2, 3]), rows.concat(), rows.size(), rows.read(1)

    check_graph(build, [normal(3, 2, 4)])


def test_autograph_loops_and_calls():
    @tf.function
    def halved(y):
        return y / 2 if tf.reduce_sum(y) > 0 else y + 1

    def function(x):
        out, total = array(0, dynamic_size=True), tf.zeros([3])
        for t in tf.range(steps(x)):
            total = halved(total + x[t])
            out = out.write(t, total)
        for row in x:
            if row[0] > 1:
                break
            total += row
        return out.stack(), total

    concrete = traced(function, normal(4, 3), dynamic=lambda i, axis: axis == 0, autograph=True)
    module = check_calls(bridge.to_torch(concrete), concrete, [normal(4, 3)], [normal(9, 3)])
    assert kinds_in(module)[:2] == (1, 1)


def test_a_loop_that_was_differentiated_drops_its_accumulators():
    def function(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = recurrence(x, 0)[0]
        tape.gradient(y, x)
        return y

    concrete = traced(function, x := normal(4, 2, 3))
    module = check_calls(bridge.to_torch(concrete, fuse=False), concrete, [x])
    (scan,) = (node for node in to_program(module).body.nodes if node.op is Scan)
    assert len(scan.values) == 1


def test_a_graph_deeper_than_python_can_recurse():
    graph_def = graph_of(lambda: floats(2)).as_graph_def()
    for i in reversed(range(3000)):  # and listed last node first
        graph_def.node.add(name=f"n{i}", op="Neg", input=[f"n{i - 1}" if i else "x"])
    assert_same(outputs_of(bridge.to_torch(graph_def, outputs=["n2998"]), normal(2)), [-normal(2)])
