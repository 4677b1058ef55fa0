"""Split a neural network's risk into bias + variance - diversity."""
