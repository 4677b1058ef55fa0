"""The paper's networks, and adapters that give any model the same interface."""

# Table 1. Here, so that a recipe can be checked without importing JAX.
PARAMETERIZATIONS = ("standard", "mean_field", "maximal_update")
