"""Hydra entry points. Each imports its work late, so that help and config errors come at once."""
