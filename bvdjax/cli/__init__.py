"""The `bvdjax` command: flags in, a stored run and its figures out."""
