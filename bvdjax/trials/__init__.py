"""Trained copies of a model: making them, asking them questions, and keeping them."""
