"""Built-in datasets, and users' tables and arrays, split and scaled for training."""
