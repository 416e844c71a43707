"""What Keras's layers do in training, from their options. The rest raise `Unsupported`."""

from collections.abc import Callable
from numbers import Real
from typing import Any

from bridge._builder.programs.names import Namer
from bridge._builder.programs.program import CellDropout
from bridge._errors import Unsupported
from bridge.frontends.tf.marks import BatchNorm, Dropout

Options = Callable[[str], Any]  # a layer's attributes or its config, with None for what it lacks

DROPOUTS = {"Dropout": 0, "SpatialDropout1D": 1, "SpatialDropout2D": 2, "SpatialDropout3D": 3}  # spatial axes
BATCH_NORMS = ("BatchNormalization", "SyncBatchNormalization")
ATTENTIONS = ("Attention", "AdditiveAttention")
CELLS = ("LSTMCell", "GRUCell")
UNKNOWN = "acts differently in training, in a way that bridge does not reproduce"


def dropout(name: str, kind: str, option: Options) -> Dropout:
    shape = option("noise_shape")
    if axes := [1] * DROPOUTS[kind]:
        shape = [None, None, *axes] if option("data_format") == "channels_first" else [None, *axes, None]
    shape = () if shape is None else shape
    if not isinstance(shape, list | tuple) or not all(size is None or type(size) is int for size in shape):
        raise Unsupported("has a noise_shape that is not a list of sizes")
    return Dropout(name, rate(option("rate")), tuple(shape))


def batch_norm(name: str, option: Options, is_fused: bool) -> BatchNorm:
    """Only Keras 2's fused op corrects the variance that it stores."""
    for key in ("renorm", "virtual_batch_size", "adjustment"):
        if option(key):
            raise Unsupported(f"uses {key}")
    return BatchNorm(name, _number(option("momentum")), unbiased=is_fused)


def cell_dropout(name: str, kernel: str, option: Options, drops_ahead: bool) -> CellDropout:
    """A layer that `drops_ahead` of its loop draws for each step, and once for all gates."""
    on_input, on_state = (rate(option(key) or 0) for key in ("dropout", "recurrent_dropout"))
    per_gate = on_state > 0 or (option("implementation") == 1 and not drops_ahead)
    return CellDropout(name, kernel, on_input, on_state, per_gate, per_step=drops_ahead)


def variables_of(model: Any) -> list[Any]:
    """Keras 2 lists a stand-in for each vocabulary among them."""
    return [x for x in model.variables if hasattr(x, "assign")]


def weight_names(model: Any) -> dict[int, str]:
    """By id. A fused cell is known by its recurrent kernel's folder, which nested models may repeat."""
    names = {id(x): getattr(x, "path", x.name).removesuffix(":0") for x in variables_of(model)}
    namer = Namer()
    for key, name in names.items():
        folder, _, last = name.rpartition("/")
        if last == "recurrent_kernel" and folder:
            names[key] = f"{namer.unique(folder)}/{last}"
    return names


def drops(option: Options) -> bool:
    """Of a cell or an attention layer."""
    return any(option(key) not in (None, 0) for key in ("dropout", "recurrent_dropout"))


def rate(value: Any) -> float:
    if not 0 <= (share := _number(value)) < 1:
        raise Unsupported(f"has a dropout rate of {share}")
    return share


def _number(value: Any) -> float:
    if not isinstance(value, Real):
        raise Unsupported("has a rate or a momentum that is not a fixed number")
    return float(value)
