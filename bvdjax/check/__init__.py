"""`bvdjax check`: tests and timings on the device that is present."""
