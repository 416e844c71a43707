"""TensorFlow, imported without its logs and kept off the GPU."""

import contextlib
import logging
import os
import sys
import warnings
from collections.abc import Iterator

from bridge._native_logs import without_native_logs


@contextlib.contextmanager
def _quiet_import() -> Iterator[None]:
    """The level is read once, during the import. Some start-up lines ignore it."""
    chosen = "TF_CPP_MIN_LOG_LEVEL" in os.environ
    if chosen or "tensorflow" in sys.modules:
        yield
        return
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    try:
        with without_native_logs():
            yield
    finally:
        del os.environ["TF_CPP_MIN_LOG_LEVEL"]


with _quiet_import():
    import tensorflow as tf


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Hides what Keras and TensorFlow say, in Python, about old files and tracing."""
    loggers = [tf.get_logger(), logging.getLogger("absl")]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)


def hide_gpus() -> None:
    """TensorFlow reserves a GPU's memory when it makes its first tensor. After that it is too late."""
    with contextlib.suppress(RuntimeError):
        tf.config.set_visible_devices([], "GPU")
