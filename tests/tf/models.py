"""Builds small TensorFlow models, and holds their conversions against TensorFlow."""

import numpy as np
import pytest
import torch

import bridge
from tests.helpers import assert_same, assert_types_hold, exported_onnx, outputs_of, run_onnx

tf = pytest.importorskip("tensorflow")
v1 = tf.compat.v1


def normal(*shape, seed=0, dtype=np.float32):
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape), dtype)


def ints(values, dtype=np.int32):
    return np.array(values, dtype)


def arrays(results):
    return [np.asarray(x) for x in tf.nest.flatten(results)]


def traced(function, *inputs, dynamic=lambda index, axis: False, autograph=False):
    specs = [
        tf.TensorSpec(
            [None if dynamic(i, axis) else size for axis, size in enumerate(x.shape)], x.dtype, f"x{i}"
        )
        for i, x in enumerate(inputs)
    ]
    return tf.function(lambda *xs: function(*xs), autograph=autograph).get_concrete_function(*specs)


def check_calls(module, expected, *calls, atol=1e-5, onnx=True):
    """Each call is a list of inputs, for which `expected` gives the right outputs."""
    exported = exported_onnx(module) if onnx else None
    for inputs in calls:
        wanted = arrays(expected(*inputs))
        assert_same(outputs_of(module, *inputs), wanted, atol)
        assert_types_hold(module, *inputs)
        if onnx:
            assert_same(run_onnx(exported, *inputs), wanted, atol)
    return module


def tensorflow_gradients(function, inputs, weights=()):
    """Of a fixed random sum of the float results, for each float input and each weight."""
    tensors = list(map(tf.constant, inputs))
    floats = [x for x in tensors if x.dtype.is_floating]
    with tf.GradientTape() as tape:
        tape.watch(floats)
        results = [y for y in tf.nest.flatten(function(*tensors)) if y.dtype.is_floating]
    given = [tf.cast(normal(*y.shape, seed=i), y.dtype) for i, y in enumerate(results)]
    sources = [*floats, *weights]
    found = tape.gradient(results, sources, given) if results and sources else [None] * len(sources)
    return [
        np.asarray(tf.zeros_like(x) if g is None else tf.convert_to_tensor(g))
        for x, g in zip(sources, found, strict=True)
    ]


def torch_gradients(module, inputs, weights=()):
    """As `tensorflow_gradients`."""
    tensors = [torch.tensor(x, requires_grad=x.dtype.kind == "f") for x in inputs]
    results = module(*tensors)
    results = [y for y in ([results] if torch.is_tensor(results) else results) if y.is_floating_point()]
    total = sum((y * torch.tensor(normal(*y.shape, seed=i))).sum() for i, y in enumerate(results))
    sources = [*(x for x in tensors if x.requires_grad), *weights]
    if not (sources and getattr(total, "requires_grad", False)):
        return [torch.zeros_like(x).numpy() for x in sources]
    return [g.numpy() for g in torch.autograd.grad(total, sources, materialize_grads=True)]


def graph_of(build, *, frames=True):
    """A TF1 graph. `build()` makes its placeholders, and returns its outputs, which are named y0, y1..."""
    was_functional = v1.control_flow_v2_enabled()
    (v1.disable_control_flow_v2 if frames else v1.enable_control_flow_v2)()
    try:
        with tf.Graph().as_default() as graph:
            for i, y in enumerate(tf.nest.flatten(build())):
                tf.identity(y, f"y{i}")
    finally:
        (v1.enable_control_flow_v2 if was_functional else v1.disable_control_flow_v2)()
    return graph


def output_names(graph):
    return [node.name for node in graph.get_operations() if node.name[0] == "y" and node.name[1:].isdecimal()]


def session_of(graph):
    """An initialised session, and a function from the placeholders' values to the outputs."""
    config = v1.ConfigProto(inter_op_parallelism_threads=1, intra_op_parallelism_threads=1)
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    session = v1.Session(graph=graph, config=config)
    session.run([variable.initializer for variable in graph.get_collection(v1.GraphKeys.GLOBAL_VARIABLES)])
    fed = [node.outputs[0] for node in graph.get_operations() if node.type == "Placeholder"]
    fetched = [f"{name}:0" for name in output_names(graph)]
    return session, lambda *inputs: session.run(fetched, dict(zip(fed, inputs, strict=True)))


def check_graph(build, *calls, frames=True, onnx=True, atol=1e-5, **options):
    graph = graph_of(build, frames=frames)
    fed = [node.name for node in graph.get_operations() if node.type == "Placeholder"]
    module = bridge.to_torch(graph.as_graph_def(), inputs=fed, outputs=output_names(graph), **options)
    return check_calls(module, session_of(graph)[1], *calls, onnx=onnx, atol=atol)


def floats(*shape, name="x"):
    return v1.placeholder(tf.float32, shape, name)


def randomised(model):
    """Keras starts biases and statistics at values that would hide a mix-up."""
    weights = [normal(*w.shape, seed=i) * 0.5 for i, w in enumerate(model.get_weights())]
    names = [getattr(w, "path", w.name) for w in model.weights]
    model.set_weights(
        [abs(w) + 0.5 if "variance" in name else w for w, name in zip(weights, names, strict=True)]
    )
    return model
