"""Seeded mutants of small models. Each converts or raises BridgeError, and none crashes or hangs."""

import os
import random
import sys

import numpy as np
import pytest

import bridge
from tests.bad_input.capped import outcomes
from tests.onnx_models import normal, parse

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the caps need Linux")
MUTANTS = int(os.environ.get("BRIDGE_FUZZ_MUTANTS", 150))  # of each format
EDGES = (0, 1, 2, 3, -1, -2, 7, 255, 1 << 16, (1 << 31) - 1, -(1 << 31))

MODEL = """g (float[2, 3, 6] x) => (y) {
    c = Conv<pads = [1, 1], strides = [1]>(x, k)
    p = MaxPool<kernel_shape = [2], strides = [2]>(c)
    t = Transpose<perm = [2, 0, 1]>(p)
    s, h = LSTM<hidden_size = 2>(t, w, r)
    flat = Reshape(s, shape)
    last, sums = Scan<num_scan_inputs = 1, body = b (total, row) => (next, out) {
        next = Add(total, row) out = Tanh(next) }>(zero, flat)
    picked = Gather<axis = 0>(sums, index)
    y = Softmax<axis = -1>(picked) }"""


def onnx_seed():
    weights = {"k": normal(3, 3, 3), "w": normal(1, 8, 3), "r": normal(1, 8, 2), "zero": normal(4)}
    return parse(MODEL, shape=[3, 4], index=[2, 0], **weights)


def with_a_byte_changed(content, rng):
    at = rng.randrange(len(content))
    return content[:at] + bytes([rng.choice([0, 1, 2, 127, 255, rng.randrange(256)])]) + content[at + 1 :]


def with_a_field_changed(message, rng):
    """Changed bytes seldom get past the parser. These reach the ops."""
    (mutant := type(message)()).CopyFrom(message)
    messages, places = [mutant], []
    for holder in messages:
        for field, value in holder.ListFields():
            if field.message_type and field.message_type.GetOptions().map_entry:
                messages += [value[key] for key in sorted(value) if hasattr(value[key], "ListFields")]
            elif field.message_type:
                messages += value if field.is_repeated else [value]
            else:
                places += [(holder, field, x) for x in (value if field.is_repeated else [value])]
    holder, field, old = rng.choice(places)
    if isinstance(old, bytes):
        new = with_a_byte_changed(old or b"\0", rng)
    elif isinstance(old, str) or field.enum_type or isinstance(old, bool):
        new = rng.choice([x for _, other, x in places if other is field])
    else:
        new = rng.choice(EDGES)
    if rng.random() < 0.1:
        holder.ClearField(field.name)
    elif field.is_repeated:
        values = getattr(holder, field.name)
        values[list(values).index(old)] = new
    else:
        setattr(holder, field.name, new)
    return mutant.SerializeToString(deterministic=True)


def assert_survives(seed, folder, *libraries):
    rng, is_message = random.Random(0), not isinstance(seed, bytes)
    content = seed.SerializeToString(deterministic=True) if is_message else seed
    paths = [folder / str(i) for i in range(MUTANTS + 1)]
    paths[0].write_bytes(content)
    for i, path in enumerate(paths[1:]):
        by_field = is_message and i % 4
        path.write_bytes(with_a_field_changed(seed, rng) if by_field else with_a_byte_changed(content, rng))
    first, *rest = outcomes(paths, *libraries)
    assert first == "converted"
    assert 0 < rest.count("converted") < MUTANTS
    assert all(x == "converted" or str(path) in x for path, x in zip(paths[1:], rest, strict=True))


def test_onnx(tmp_path):
    assert_survives(onnx_seed(), tmp_path)


def test_tflite(tmp_path):
    pytest.importorskip("ai_edge_litert")
    assert_survives(bridge.to_tflite(bridge.to_torch(onnx_seed())), tmp_path)


def test_tensorflow(tmp_path):
    tf = pytest.importorskip("tensorflow")
    with tf.Graph().as_default() as graph:
        x = tf.nn.conv1d(tf.compat.v1.placeholder(tf.float32, [2, 6, 3], "x"), normal(3, 3, 3), 1, "SAME")
        x = tf.transpose(tf.nn.max_pool1d(x, 2, 2, "VALID"), [1, 0, 2])
        sums = tf.scan(lambda total, row: tf.tanh(total @ normal(3, 3) + row), x, np.zeros([2, 3], "f"))
        tf.nn.softmax(tf.gather(sums[:, :1], [2, 0]), name="y")
    seed = tf.compat.v1.graph_util.extract_sub_graph(graph.as_graph_def(), ["y"])
    assert_survives(seed, tmp_path, "tensorflow")
