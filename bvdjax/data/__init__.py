"""The paper's datasets, users' files, and the rows and labels that each trial gets."""
