"""Tasks, their results, and benchmarks."""
