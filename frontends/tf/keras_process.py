"""Reads a Keras file in a process of its own.

Loading one starts TensorFlow's runtime, which reserves the memory of each GPU that it sees. Neither that nor
hiding the GPUs from it can be undone.
"""

import os
import pickle
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from bridge._errors import BridgeError
from bridge.frontends.request import Request
from bridge.frontends.tf.model import Model
from bridge.frontends.tf.tensorflow import tf


def load(source: Path | bytes, request: Request) -> Model:
    with tempfile.TemporaryDirectory() as folder:
        (exchange := Path(folder, "exchange")).write_bytes(pickle.dumps((source, request)))
        done = subprocess.run(
            [sys.executable, "-P", "-c", f"import {__name__} as me; me.serve()", exchange],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            capture_output=True,
            check=False,
        )
        if done.returncode:
            raise BridgeError(f"Keras cannot load it: {done.stderr[-600:].decode(errors='replace')!r}")
        result = pickle.loads(exchange.read_bytes())
    if isinstance(result, BridgeError):
        raise result
    return result


def serve() -> None:
    """Replaces the question in the file that the command line names with the answer."""
    from bridge.frontends.tf import sources

    tf.config.set_visible_devices([], "GPU")
    exchange = Path(sys.argv[1])
    try:
        answer: Model | BridgeError = _as_data(sources.load(*pickle.loads(exchange.read_bytes())))
    except BridgeError as error:
        answer = error
    exchange.write_bytes(pickle.dumps(answer))


def _as_data(model: Model) -> Model:
    variables = {node: replace(x, load=partial(torch.clone, x.load())) for node, x in model.variables.items()}
    inference = model.inference and _as_data(model.inference)
    return replace(model, variables=variables, inference=inference, find_gradient=None)
