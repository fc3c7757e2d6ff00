"""Each operation twice: `reference` in PyTorch, `triton` for GPUs."""
