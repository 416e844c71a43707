"""Seeded mutants of small models. Each converts or raises BridgeError, and none crashes or hangs."""

import itertools
import json
import os
import random
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import bridge
from tests.bad_input.capped import outcomes
from tests.bad_input.models import keras_model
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


def with_a_value_changed(content, rng):
    """Of JSON."""
    holders, places = [document := json.loads(content)], []
    for holder in holders:
        places += [(holder, key) for key in (holder if isinstance(holder, dict) else range(len(holder)))]
        holders += [
            x for x in (holder.values() if isinstance(holder, dict) else holder) if isinstance(x, dict | list)
        ]
    (holder, key), (other, other_key) = rng.choice(places), rng.choice(places)
    holder[key] = rng.choice([None, [], *rng.sample(EDGES, 2), json.loads(json.dumps(other[other_key]))])
    return json.dumps(document).encode()


def mutants(seed, folder):
    """Their paths, after that of the seed itself."""
    rng, is_message = random.Random(0), not isinstance(seed, bytes)
    content = seed.SerializeToString(deterministic=True) if is_message else seed
    paths = [folder / str(i) for i in range(MUTANTS + 1)]
    paths[0].write_bytes(content)
    for i, path in enumerate(paths[1:]):
        by_field = is_message and i % 4
        path.write_bytes(with_a_field_changed(seed, rng) if by_field else with_a_byte_changed(content, rng))
    return paths


def folder_mutants(model, **messages):
    """Of a model in several files. `messages` has the type of each protobuf among them, by its ending."""
    rng, paths = random.Random(0), [model]
    for file, i in itertools.product(sorted(model.parent.iterdir()), range(MUTANTS // 10)):
        content, ending = file.read_bytes(), file.suffix[1:]
        if i % 4 and ending in messages:
            content = with_a_field_changed(messages[ending].FromString(content), rng)
        elif i % 4 and ending == "json":
            content = with_a_value_changed(content, rng)
        else:
            content = with_a_byte_changed(content, rng) if i else content[: rng.randrange(len(content))]
        folder = shutil.copytree(model.parent, f"{model.parent}-{len(paths)}")
        Path(folder, file.name).write_bytes(content)
        paths.append(Path(folder, model.name))
    return paths


def assert_survive(families, *libraries):
    """They share one process, because it is slow to start."""
    found = iter(outcomes([path for paths in families for path in paths], *libraries))
    for paths in families:
        first, *rest = itertools.islice(found, len(paths))
        assert first == "converted"
        assert 0 < rest.count("converted") < len(rest)
        assert all(x == "converted" or str(path) in x for path, x in zip(paths[1:], rest, strict=True))


def test_onnx(tmp_path):
    assert_survive([mutants(onnx_seed(), tmp_path)])


def test_tflite(tmp_path):
    pytest.importorskip("ai_edge_litert")
    assert_survive([mutants(bridge.to_tflite(bridge.to_torch(onnx_seed())), tmp_path)])


def test_tensorflow(tmp_path):
    tf = pytest.importorskip("tensorflow")
    with tf.Graph().as_default() as graph:
        x = tf.nn.conv1d(tf.compat.v1.placeholder(tf.float32, [2, 6, 3], "x"), normal(3, 3, 3), 1, "SAME")
        x = tf.transpose(tf.nn.max_pool1d(x, 2, 2, "VALID"), [1, 0, 2])
        sums = tf.scan(lambda total, row: tf.tanh(total @ normal(3, 3) + row), x, np.zeros([2, 3], "f"))
        tf.nn.softmax(tf.gather(sums[:, :1], [2, 0]), name="y")
    seed = tf.compat.v1.graph_util.extract_sub_graph(graph.as_graph_def(), ["y"])
    assert_survive([mutants(seed, tmp_path), *in_several_files(tmp_path, seed)], "tensorflow")


def in_several_files(root, graph_def):
    pytest.importorskip("ai_edge_litert")
    from tests.tf import formats
    from tests.tf.test_checkpoints import small
    from tests.tflite.test_flex import lstm_loop

    checkpoint, pair, layers, graph, flex = folders = [root / name for name in "abcde"]
    for folder in folders:
        folder.mkdir()
    prefix = formats.checkpoint(small, checkpoint)[0]
    (checkpoint / "checkpoint").unlink()
    yield folder_mutants(prefix, meta=formats.v1.MetaGraphDef)
    (pair / "model.json").write_text((model := keras_model()).to_json())
    model.save_weights(pair / "model.weights.h5")
    yield folder_mutants(pair / "model.json")
    yield folder_mutants(formats.write_layers_model(layers, model, quantised="uint8")[0])
    yield folder_mutants(formats.write_graph_model(graph, graph_def, shard_bytes=999))
    (flex / "model").write_bytes(lstm_loop())
    yield folder_mutants(flex / "model")
