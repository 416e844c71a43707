"""`bridge.compile`: a whole model as one native function. docs/compile.md is the guide."""
