"""Rewrites of a converted module."""
