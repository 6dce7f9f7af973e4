"""Turns a model into a list of kernel calls, or swaps kernels in for its modules."""
