"""Evaluation: tasks, scoring and result files."""
