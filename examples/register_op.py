"""Teach bridge an op that it lacks: the Snake activation, from a vendor's ONNX domain."""

import onnx.parser
import torch

import bridge

MODEL = """<ir_version: 9, opset_import: ["": 18, "acme": 1]>
vocoder (float[batch, 3] x) => (float[batch, 3] y) <float[3] alpha = {0.5, 1.0, 2.0}> {
    y = acme.Snake<gain = 0.5>(x, alpha)
}"""


@bridge.register_op("onnx", "Snake", domain="acme")
def snake(x, alpha, *, gain=1.0):
    return x + gain * torch.sin(x * alpha) ** 2 / alpha


def main() -> None:
    module = bridge.to_torch(onnx.parser.parse_model(MODEL))
    x = torch.randn(4, 3)
    torch.testing.assert_close(module(x), snake(x, torch.tensor([0.5, 1.0, 2.0]), gain=0.5))
    print("parameters:", [name for name, _ in module.named_parameters()])
    print("exported as:", [node.op_type for node in bridge.to_onnx(module).graph.node])


if __name__ == "__main__":
    main()
