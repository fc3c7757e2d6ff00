"""The operations of a pass: `reference` defines them in PyTorch, `triton` is for GPUs and `numba` for CPUs."""
