"""All that a converted module needs in order to run. Importing it registers bridge's ops with torch."""

from bridge._runtime import gradients, int8, recurrent_ops  # noqa: F401
