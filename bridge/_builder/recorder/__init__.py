"""Turns a torch call on nodes into a typed node, folded or shared where it can be."""
