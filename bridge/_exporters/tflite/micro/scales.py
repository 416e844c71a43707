"""Gives each DEQUANTIZE one scale, since TFLite Micro applies the first of several to the whole tensor.

Before: `CONV_2D(x, DEQUANTIZE(filter), bias)`.
After: `MUL(CONV_2D(x, DEQUANTIZE(filter), bias / shares), shares)`, with each scale's share of the largest.
A weight that no such layer reads is itself multiplied.
"""

from dataclasses import replace

import torch

from bridge._exporters.tflite.graph import LAYERS, Graph, Operator, Tensor


def one_scale_per_dequantize(main: Graph) -> None:
    if not any(o.type == "FILL" and o.inputs[0].data is None for o in main.operators):  # Micro refuses that
        for graph in main.with_subgraphs():
            _rewrite(graph)


def _rewrite(graph: Graph) -> None:
    operators, graph.operators = graph.operators, []
    shares: dict[Tensor, tuple[torch.Tensor, int]] = {}
    whole: dict[Tensor, Tensor] = {}

    def restored(x: Tensor) -> Tensor:
        if x in shares and x not in whole:
            factor, axis = shares[x]
            aligned = Tensor.holding(factor.reshape(-1, *[1] * (len(x.shape) - 1 - axis)))
            whole[x] = graph.add(Operator("MUL", [x, aligned], [x.like()])).outputs[0]
        return whole.get(x, x)

    for operator in operators:
        if operator.type == "DEQUANTIZE" and len((weight := operator.inputs[0]).scales) > 1:
            largest = max(weight.scales)
            shares[operator.outputs[0]] = torch.tensor([s / largest for s in weight.scales]), weight.axis
            operator.inputs = [replace(weight, scales=(largest,), axis=0)]
            graph.add(operator)
        elif not _scaled_after(graph, operator, shares):
            operator.inputs = list(map(restored, operator.inputs))
            graph.add(operator)
    graph.outputs = list(map(restored, graph.outputs))


def _scaled_after(graph: Graph, layer: Operator, shares: dict[Tensor, tuple[torch.Tensor, int]]) -> bool:
    """Adds the layer and then its MUL, which leaves the weight constant for runtimes that pack it once."""
    if layer.type not in LAYERS:
        return False
    at_x, at_weight, at_bias, channel_axis = LAYERS[layer.type]
    factor, axis = shares.get(layer.inputs[at_weight], (None, None))
    if factor is None or axis != channel_axis or layer.inputs[at_x] in shares:
        return False
    if at_bias < len(layer.inputs) and (bias := layer.inputs[at_bias]) is not None:
        if bias.data is None or not (shifted := bias.data / factor).isfinite().all():
            return False
        layer.inputs[at_bias] = Tensor.holding(shifted, bias.name)
    activation = {"fusedActivationFunction": layer.options.pop("fusedActivationFunction", 0)}
    results, layer.outputs = layer.outputs, [layer.outputs[0].like()]
    graph.add(Operator("MUL", [*graph.add(layer).outputs, Tensor.holding(factor)], results, activation))
    return True
