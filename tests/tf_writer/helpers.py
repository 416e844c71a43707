"""Holds an export against its torch module."""

import numpy as np
import tensorflow as tf
import torch

from tests.helpers import assert_same


def run(model, *inputs):
    return [y.numpy() for y in tf.nest.flatten(model(*inputs))]


def graph_of(model):
    return vars(model)["__call__"].get_concrete_function().graph


def op_types(model):
    return [op.type for op in graph_of(model).get_operations()]


def _weights(count, shape):
    return np.random.default_rng(count).uniform(0.5, 1.5, shape)


def check_gradients(model, module, *inputs, atol=2e-5):
    """Of a weighted sum of the float outputs, for the float inputs and for every trainable parameter."""
    parameters = {name: x for name, x in module.named_parameters() if x.requires_grad}
    assert {name for name, x in model.weights.items() if x.trainable} == set(parameters)
    floats = [i for i, x in enumerate(inputs) if x.dtype.kind == "f"]

    tensors = [torch.tensor(x, requires_grad=i in floats) for i, x in enumerate(inputs)]
    ys = torch.utils._pytree.tree_leaves(module(*tensors))
    terms = [(y * torch.tensor(_weights(i, y.shape))).sum() for i, y in enumerate(ys) if y.requires_grad]
    sources = [*(tensors[i] for i in floats), *parameters.values()]
    expected = torch.autograd.grad(sum(terms), sources, materialize_grads=True)

    tensors = list(map(tf.constant, inputs))
    sources = [*(tensors[i] for i in floats), *(model.weights[name] for name in parameters)]
    with tf.GradientTape() as tape:
        tape.watch(sources)
        zs = tf.nest.flatten(model(*tensors))
        pairs = [(i, z) for i, z in enumerate(zs) if z.dtype.is_floating]
        total = sum(tf.reduce_sum(tf.cast(z, tf.float64) * _weights(i, z.shape)) for i, z in pairs)
    actual = tape.gradient(total, sources, unconnected_gradients="zero")
    assert_same([z.numpy() for z in zs], [y.detach().numpy() for y in ys], atol)
    assert_same([tf.convert_to_tensor(g).numpy() for g in actual], [g.numpy() for g in expected], atol, 1e-4)
