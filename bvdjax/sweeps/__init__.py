"""Recipes, the sweep over a grid of points, and the folder that stores a run."""
