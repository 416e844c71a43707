"""The public surface is a promise. It may gain names and defaulted arguments, and lose or change none."""

import inspect
import operator

import pytest
import torch

import bridge

OPTIONS = "inputs=None, outputs=None, shapes=None, signature=None, fuse=True, state='keep', compute='float'"
EXPORT = "module, example_inputs=None, path=None, *, dynamic_shapes=None"
SIGNATURES = {
    "to_torch": f"(model, *, weights=None, {OPTIONS})",
    "inspect": f"(model, *, weights=None, {OPTIONS})",
    "to_onnx": f"({EXPORT}, opset=None)",
    "to_tflite": f"({EXPORT}, lstm='fused', runtime=None)",
    "to_tensorflow": "(module, example_inputs=None, path=None, dynamic_shapes=None)",
    "update_keras": "(model, module, inputs=None)",
    "quantize": "(module, *, compute='float', calibration=None, activations='int8', io='float', "
    "keep_float=(), lstm='fused', dynamic_shapes=None)",
    "compile": "(module, example_inputs=None)",
    "tokenizer": "(module)",
    "accelerate": "(module)",
    "reset_state": "(module)",
    "verify": "(source, converted, inputs=None, *, weights=None, signature=None, atol=None)",
    "use_backend": "(name)",
    "register_op": "(format, name, *, domain='')",
    "onnx_backend.prepare": "(model, device='CPU', **options)",
    "nn.LSTM": "(*args, peephole=False, coupled_gates=False, layer_norm=False, gate_clip=0.0, cell_clip=0.0, "
    "proj_clip=0.0, activations=('sigmoid', 'tanh', 'tanh'), **kwargs)",
    "nn.GRU.forward": "(self, input, hx=None, *, mask=None)",
    "nn.LSTM.forward": "(self, input, hx=None, *, mask=None)",
}
SCHEMAS = {
    "lstm": "x w_ih w_hh bias h0 c0 lengths mask w_ih_scale w_hh_scale peephole w_proj w_proj_scale "
    "proj_bias norm_gain w_ih_zero w_hh_zero x_noise h_noise "
    "reverse gates activations gate_clip cell_clip proj_clip norm_eps repeat_output compute integers",
    "gru": "x w_ih w_hh bias_ih bias_hh h0 lengths mask w_ih_scale w_hh_scale x_noise h_noise "
    "reverse reset_after activations gate_clip repeat_output compute",
    "int8_linear": "x weight scale bias",
}


def test_the_names():
    assert set(bridge.__all__) == {"BridgeError", *(name.partition(".")[0] for name in SIGNATURES)}


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_signature(name):
    parameters = inspect.signature(operator.attrgetter(name)(bridge)).parameters.values()
    bare = inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])
    assert str(bare) == SIGNATURES[name]


@pytest.mark.parametrize("name", SCHEMAS)
def test_an_ops_arguments(name):
    schema = getattr(torch.ops.bridge, name).default._schema
    assert [argument.name for argument in schema.arguments] == SCHEMAS[name].split()
