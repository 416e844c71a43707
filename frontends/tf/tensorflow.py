"""TensorFlow, imported and used without its logs. Nothing here outlasts the call."""

import contextlib
import logging
import warnings
from collections.abc import Iterator

from bridge._native_logs import without_native_logs

with without_native_logs():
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
