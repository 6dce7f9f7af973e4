"""The kernels, and the forms in which they keep weights, keys and values."""
