"""Studies built on the public API. Run one with `python -m experiments.NAME`."""
