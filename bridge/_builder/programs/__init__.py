"""Whole programs: rewriting one, writing it out as a module, and reading it back."""
