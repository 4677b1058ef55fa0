"""The product timed beside its baselines. Run `python -m benchmarks.run --help`."""
