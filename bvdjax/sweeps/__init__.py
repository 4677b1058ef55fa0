"""Recipes, the sweep over widths, and the folder that stores a run."""
