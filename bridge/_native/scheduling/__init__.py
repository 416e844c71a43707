"""Turns a program of static sizes into calls of kernels: what is a view, what is fused, and each layout."""
