"""Decoding: one step for every mode, over one hand-written forward pass."""
