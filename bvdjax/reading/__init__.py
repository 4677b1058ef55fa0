"""Reading the members out of trained models, a batch of examples at a time."""
