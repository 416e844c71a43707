"""Calls taken apart into simpler ones, for the back ends that lack them."""
