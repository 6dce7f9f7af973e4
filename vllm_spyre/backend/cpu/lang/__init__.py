"""The language in which kernels are written, and how they are compiled and run."""
