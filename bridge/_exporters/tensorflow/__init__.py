"""Writes a program as a `tf.Module` of TensorFlow's own ops, and that as a SavedModel."""

from bridge._exporters.tensorflow.module import Model
from bridge._exporters.tensorflow.saving import save, staged

__all__ = ["Model", "save", "staged"]
